"""The server behind nginx, with the configuration that we ship."""

import csv
import gzip
import io
import json
import re
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from zipfile import ZipFile

import httpx
import pytest
from pypdf import PdfReader

import browsing
import served
from certificates import Certificate
from meterbook.api.uploads import LARGEST_BODY
from scenario import ROOT, catalog, use

HOST = "billing.localhost"  # Chromium finds it on loopback, but to Meterbook it is a public name

# What a machine's own nginx.conf gives. As in Compose, requests do not come from 127.0.0.1, which
# is the only address whose X-Forwarded-Proto uvicorn believes.
AROUND = """
daemon off;
master_process off;
pid nginx.pid;
error_log errors.log;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path unused;
    scgi_temp_path unused;
    uwsgi_temp_path unused;
    proxy_bind %s;
    include meterbook.conf;
}
"""


class ToLoopback(httpx.HTTPTransport):
    def handle_request(self, request):
        assert (request.url.scheme, request.url.host) == ("https", HOST)
        url = request.url.copy_with(host="127.0.0.1")
        moved = httpx.Request(request.method, url, headers=request.headers, stream=request.stream)
        moved.extensions = request.extensions
        return super().handle_request(moved)


class Proxy:
    def __init__(self, port, certificate, folder, stack):
        self.url, self.folder, self._stack = f"https://{HOST}:{port}", folder, stack
        self._trust = ssl.create_default_context(cafile=certificate.public)

    def client(self, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        transport = ToLoopback(verify=self._trust)
        client = httpx.Client(base_url=self.url, headers=headers, timeout=60, transport=transport)
        return self._stack.enter_context(client)

    def signed_in(self, key):
        client = self.client()
        assert client.post("/console/sign-in", data={"key": key}).status_code == 303
        return client, re.search(r'"csrf" value="(\w+)"', client.get("/console/invoices").text)[1]


@pytest.fixture(scope="module")
def certificate(program, tmp_path_factory):
    program("openssl")
    return Certificate(tmp_path_factory.mktemp("tls"), "proxy")


@pytest.fixture
def in_front_of(program, certificate, tmp_path):
    nginx = program("nginx")

    @contextmanager
    def running(server, source="127.0.0.2"):
        try:
            socket.create_server((source, 0)).close()
        except OSError:
            pytest.skip(f"this machine does not have the address {source}")
        (folder := tmp_path / "nginx").mkdir()
        config, port = (ROOT / "deploy/nginx/meterbook.conf").read_text(), served.free_port()
        for shipped, ours in {
            "listen 443": f"listen 127.0.0.1:{port}",
            "127.0.0.1:8080": server.removeprefix("http://"),
            "billing.example.com": HOST,
            "/etc/ssl/certs/meterbook.crt": certificate.public,
            "/etc/ssl/private/meterbook.key": certificate.key,
            "/var/log/nginx": folder,
        }.items():
            assert config.count(shipped) == 1, shipped
            config = config.replace(shipped, str(ours))
        (folder / "meterbook.conf").write_text(config)
        (folder / "nginx.conf").write_text(AROUND % source)
        with ExitStack() as stack:
            command = [nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.terminate)
            served.eventually(lambda: process.poll() or (folder / "nginx.pid").exists())
            assert process.poll() is None
            yield Proxy(port, certificate, folder, stack)

    return running


@pytest.fixture
def proxy(in_front_of, site):
    with in_front_of(site.url) as running:
        yield running


def invoiced(site, *events):
    site.shop.send(*events)
    invoice = site.shop.invoice_on("04-02")
    site.at("04-02")
    return invoice.number


def attributes(answer):
    return set(answer.headers["set-cookie"].split("; ")[1:])


@pytest.mark.parametrize("source", ["127.0.0.1", "127.0.0.2"])
def test_each_way_to_sign_in_gives_a_cookie_that_only_tls_carries(in_front_of, site, source):
    key = site.shop.keys.create("support", "read").key
    with in_front_of(site.url, source) as proxy:
        form = {"url": "/console/sign-in", "data": {"key": key}}
        for answer in (
            proxy.client().post(**form),
            proxy.client().post(**form, headers={"Origin": proxy.url}),
            proxy.client().get(site.shop.sign_in_link("support", proxy.url)),
        ):
            assert attributes(answer) == {"Secure", "HttpOnly", "SameSite=lax", "Path=/console"}
            assert answer.headers["location"] == "/console"
            assert answer.headers["strict-transport-security"] == "max-age=31536000"


def test_redirects_stay_on_the_public_address(proxy):
    answer = proxy.client().get("/", follow_redirects=True)
    assert [str(step.url) for step in (*answer.history, answer)] == [
        f"{proxy.url}{path}" for path in ("/", "/console", "/console/sign-in")
    ]


def test_forms_are_taken_only_from_the_consoles_own_pages(proxy, site):
    client, token = proxy.signed_in(key := site.key("approve"))
    own = {"Origin": proxy.url, "Sec-Fetch-Site": "same-origin"}
    other = {"Origin": "https://shop.example.com", "Sec-Fetch-Site": "same-site"}
    form = {"customer": "acme", "csrf": token}

    assert client.post("/console/sign-in", data={"key": key}, headers=other).status_code == 403
    assert [
        client.post("/console/portal-links", data=data, headers=headers).status_code
        for data, headers in [(form, other), (form | {"csrf": "old"}, own), (form, own)]
    ] == [403, 403, 200]
    assert len(site.shop.portal.list()) == 1


# A browser sends "null" if a proxy adds `Referrer-Policy: no-referrer`.
@pytest.mark.parametrize("origin", ["{url}", "null", None])
def test_a_portal_link_has_the_public_address(proxy, site, origin):
    client, token = proxy.signed_in(site.key("approve"))
    headers = {"Origin": origin.format(url=proxy.url)} if origin else {}
    form = {"customer": "acme", "csrf": token}
    page = client.post("/console/portal-links", data=form, headers=headers).text
    link = re.search(r'readonly value="(.*?)"', page)[1]
    assert link.partition("/portal/")[0] == proxy.url
    assert proxy.client().get(link).status_code == 200


def test_downloads_come_whole(proxy, site):
    # Ids that do not compress, so that the bundle is more than nginx holds in memory.
    names = [sha256(b"%d" % n).hexdigest() for n in range(5_000)]
    number = invoiced(site, *(use(1, "03-10", name) for name in names))
    key = site.key("read")
    pdf = site.read.get(f"/v1/invoices/{number}/pdf").content
    assert "5,000.00" in PdfReader(io.BytesIO(pdf)).pages[0].extract_text()

    for client, home in [
        (proxy.client(key), "/v1"),
        (proxy.signed_in(key)[0], "/console"),
        (proxy.client(), site.shop.portal.create("acme").path),
    ]:
        answers = [client.get(f"{home}/invoices/{number}/{kind}") for kind in ("pdf", "evidence")]
        assert [(a.headers["content-type"], a.headers["content-disposition"]) for a in answers] == [
            ("application/pdf", f'attachment; filename="{number}.pdf"'),
            ("application/zip", f'attachment; filename="{number}.zip"'),
        ]
        assert answers[0].content == pdf
        assert len(answers[1].content) > 128 << 10
        with ZipFile(io.BytesIO(answers[1].content)) as bundle:
            rows = csv.DictReader(io.StringIO(bundle.read("events.csv").decode()))
            assert sorted(row["id"] for row in rows) == sorted(names)


def test_the_proxy_takes_every_body_that_the_server_takes(proxy, site):
    client = proxy.client(site.key("ingest", "api"))
    client.headers["Content-Type"] = "application/json"
    body = json.dumps([use(1, "03-10") for _ in range(1_000)]).encode().rjust(LARGEST_BODY)
    packed = {"content": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}}

    assert served.counted(client.post("/v1/events", content=body)) == {"accepted": 1_000}
    assert served.counted(client.post("/v1/events", **packed)) == {"duplicate": 1_000}
    assert served.counted(client.post("/v1/events", content=iter([body]))) == {"duplicate": 1_000}
    assert client.post("/v1/events", content=body + b" ").status_code == 413


def test_an_id_keeps_its_slash(proxy, site):
    site.shop.terms(catalog(more='[customers."eu/bolt"]'))
    answer = proxy.client(site.key("read")).get("/v1/customers/eu%2Fbolt")
    assert (answer.status_code, answer.json()["id"]) == (200, "eu/bolt")


def test_no_link_reaches_the_proxys_logs_even_while_the_server_is_down(in_front_of):
    with in_front_of(f"http://127.0.0.1:{served.free_port()}") as proxy:
        client = proxy.client()
        for path in ("/portal/SECRET", "/console/sign-in?link=SECRET", "/healthz"):
            assert client.get(path).status_code == 502
    requests, errors = ((proxy.folder / log).read_text() for log in ("meterbook.log", "errors.log"))
    assert (len(requests.splitlines()), "GET /healthz" in errors) == (3, True)
    assert "SECRET" not in requests + errors


def test_a_browser_signs_in_makes_a_link_and_downloads(proxy, site, browser):
    number = invoiced(site, use(7, "03-10"))
    with browser.new_context(ignore_https_errors=True) as context:
        browsing.sign_in(page := context.new_page(), proxy.url, site.key("approve"))
        assert [
            (cookie["domain"], cookie["secure"], cookie["httpOnly"], cookie["sameSite"])
            for cookie in context.cookies()
        ] == [(HOST, True, True, "Lax")]

        page.goto(f"{proxy.url}/console/customer?id=acme")
        page.locator('form[action="/console/portal-links"] button').click()
        link = page.get_by_label("Copy it now").input_value()
        assert link.partition("/portal/")[0] == proxy.url

        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url(f"{proxy.url}/console/sign-in")
        assert context.cookies() == []

        requests = []
        page.on("request", lambda request: requests.append(request))
        page.goto(link)
        page.get_by_role("link", name=number).click()
        with page.expect_download() as pdf:
            page.get_by_role("link", name="PDF").click()
        assert pdf.value.path().read_bytes() == site.read.get(f"/v1/invoices/{number}/pdf").content
        # nginx logs the referrer with each error, whatever the address.
        referrers = {request.headers.get("referer") for request in requests}
        assert referrers - {None} == {f"{proxy.url}/"}
