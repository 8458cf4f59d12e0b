"""What the console takes its own address to be, with a proxy in front and without."""

import re

import pytest

TLS = {"X-Forwarded-Proto": "https"}


@pytest.mark.parametrize(
    ("headers", "origin"),
    [
        ({"Host": "localhost:8080"}, "http://localhost:8080"),
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, "http://localhost:8080"),
        ({"Host": "localhost:8080", "Origin": "http://["}, "http://localhost:8080"),
        ({"Host": "localhost:8443", **TLS}, "https://localhost:8443"),
        ({"Origin": "https://billing.example.com"}, "https://billing.example.com"),
        ({"Host": "billing.example.com"}, "https://billing.example.com"),
        ({"Host": "billing.example.com", "Origin": "null"}, "https://billing.example.com"),
    ],
)
def test_links_and_the_cookie_suit_the_browsers_address(site, headers, origin):
    client = site.with_key(None)
    answer = client.post("/console/sign-in", data={"key": site.key("approve")}, headers=headers)
    assert answer.status_code == 303
    cookie, *attributes = answer.headers["set-cookie"].split("; ")
    assert ("Secure" in attributes) == origin.startswith("https")

    client.headers.update(headers | {"Cookie": cookie})
    token = re.search(r'"csrf" value="(\w+)"', client.get("/console/invoices").text)[1]
    page = client.post("/console/portal-links", data={"customer": "acme", "csrf": token}).text
    assert re.search(r'readonly value="(.*?)/portal/', page)[1] == origin
