"""The console and the portal, in real Chromium and by plain requests."""

import re
from collections import deque
from html import unescape
from zipfile import ZipFile

import pytest
from playwright.sync_api import expect
from sqlalchemy import update

import browsing
import demo_books
from meterbook.access.passes import sign_in_link
from meterbook.api import app
from meterbook.console import portal
from meterbook.console import site as pages
from meterbook.console.staff import customers, events, invoices, lateness, reports, reviews
from meterbook.events.store.view import View
from meterbook.monitoring import figures
from meterbook.monitoring.leases import Leases
from meterbook.server.routine import LANES
from meterbook.storage import schema
from scenario import Shop, catalog, drop_guard, first_on, lines, use

HOSTILE = '"><img src=x onerror=alert(1)>/../{{7*7}}&é'
OTHER = (
    '[customers.rival]\nname = "Rival"\nsubscriptions = [{ plan = "basic", start = 2026-03-01 }]'
)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport=browsing.WIDE) as context:
        yield context.new_page()


def with_two_held(site):
    """INV-000001 is acme's 100.00 and INV-000002 is rival's 777.00. Each then has late usage."""
    shop = site.shop
    shop.terms(catalog(more=OTHER))
    shop.send(use(100, "03-10", "own", cost="s3cret"), use(777, "03-10", "theirs", "rival"))
    shop.close_on("04-02")
    shop.send(use(50, "03-30", "straggler"), use(500, "03-30", customer="rival"), source="api")
    site.at("04-02").shop.close()


def signed_in(site, scope):
    client = site.with_key(None)
    answer = client.post("/console/sign-in", data={"key": site.key(scope)})
    assert answer.status_code == 303
    return client, re.search(r'name="csrf" value="(\w+)"', client.get("/console/invoices").text)[1]


def tab_to(page, words):
    for _ in range(40):
        page.keyboard.press("Tab")
        focused = page.evaluate(
            "(document.activeElement.labels?.[0] ?? document.activeElement).innerText"
        )
        if words in focused:
            return
    pytest.fail(f"the keyboard cannot reach {words}")


def test_approve_by_keyboard_and_follow_the_adjustment_to_its_events(site, page):
    with_two_held(site)
    browsing.sign_in(page, site.url, site.shop.keys.create("controller", "approve").key)
    tab_to(page, "50.00 USD for acme")
    page.keyboard.press("Enter")
    expect(page.get_by_role("row", name="units 100")).to_contain_text(
        re.compile(r"100\.00\s*150\.00")
    )
    expect(page.get_by_role("link", name="straggler")).to_be_visible()
    tab_to(page, "Reason")
    page.keyboard.type("confirmed")
    page.keyboard.press("Enter")  # which alone decides nothing
    tab_to(page, "Approve")
    assert len(site.shop.reviews.list()) == 2
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Approved 1 review")
    last = site.shop.history()[-1]
    assert (last.kind, last.actor, last.reason) == ("review.approve", "controller", "confirmed")

    site.at("05-02").shop.sources.heartbeat("api")
    browsing.sign_in(page, site.url, site.key("approve"))  # a session does not last a month
    page.get_by_role("button", name="Close now").click()
    assert lines(site.shop.invoices.show("INV-000003")) == [("usage", "50.00", "Mar")]
    page.get_by_role("link", name="Invoices").click()
    page.get_by_label("Number or customer").fill("ACME")
    page.get_by_label("Kind").select_option("With adjustments")
    page.get_by_role("button", name="Search").click()
    page.get_by_role("link", name="INV-").click()
    page.get_by_role("link", name="INV-000001").click()  # the period that it corrects
    page.get_by_role("link", name="INV-000003").click()  # and back
    page.get_by_role("link", name="Verify").click()
    expect(page.get_by_role("status")).to_contain_text("Verified")
    page.get_by_role("link", name="units").last.click()
    page.get_by_role("link", name="straggler").click()
    expect(page.locator(".verdict")).to_have_text("Billed on INV-000003, as an adjustment.")


def test_many_are_waived_at_once_and_a_planted_difference_is_seen(site, page):
    with_two_held(site)
    browsing.sign_in(page, site.url, site.key("approve"))
    page.get_by_role("link", name="Reviews").click()
    page.get_by_role("link", name="Tick all").click()
    page.get_by_label("Reason").fill("our fault")
    page.get_by_role("button", name="Waive").click()
    expect(page.get_by_role("status")).to_contain_text("Waived 2 reviews")
    drop_guard(site.shop, "entries")
    with site.shop.log.database.write() as tx:
        tx.execute(update(schema.entries).where(schema.entries.c.id == 1), {"amount": "91.00"})
    page.get_by_role("link", name="Reconciliation").click()
    page.get_by_role("button", name="Reconcile now").click()
    found = page.get_by_role("row", name="INV-000001, receivable")
    expect(found).to_contain_text(re.compile(r"91\.00\s*100\.00\s*review 3 is open"))


def test_a_read_key_cannot_approve(site, page):
    with_two_held(site)
    browsing.sign_in(page, site.url, site.key("read"))
    page.goto(f"{site.url}/console/reviews/1")
    expect(page.get_by_text("Deciding needs a key")).to_be_visible()
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    form = {"csrf": page.locator("[name=csrf]").first.input_value(), "review": "1"}
    answer = page.request.post(
        f"{site.url}/console/reviews", form={**form, "decision": "approve", "reason": "x"}
    )
    assert (answer.status, "needs the scope approve" in answer.text()) == (403, True)
    assert len(site.shop.reviews.list()) == 2


def test_a_portal_link_reaches_its_own_customer_and_no_other(site, page):
    with_two_held(site)
    link = site.approve.post("/v1/portal-links", json={"customer": "acme"}).json()
    home = site.url + link["path"]
    page.goto(home)
    expect(page.get_by_text("billed as an adjustment")).to_be_visible()
    page.get_by_role("link", name="INV-").click()
    with page.expect_download() as evidence:
        page.get_by_role("link", name="Evidence").click()
    with ZipFile(evidence.value.path()) as bundle:
        assert b"own" in bundle.read("events.csv")
    page.get_by_role("link", name="units").click()
    expect(page.get_by_role("row", name="own")).to_contain_text("100")
    assert "s3cret" not in page.content()
    nothing = page.request.get(f"{home}/invoices/INV-999999").text()
    for rest in ("", "/lines/1", "/pdf", "/evidence"):
        answer = page.goto(f"{home}/invoices/INV-000002{rest}")
        assert (answer.status, answer.text()) == (404, nothing)
    assert page.goto(f"{home}?before=INV-000002").status == 404
    assert not re.search("(?i)rival|777", page.goto(f"{home}?customer=rival").text())
    page.goto(f"{site.url}/console/invoices")
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    assert site.with_key(link["path"].split("/")[-1]).get("/v1/invoices").status_code == 401


def test_a_portal_link_expires_and_can_be_revoked(any_site, cli):
    site, stranger = any_site, any_site.with_key(None)
    cli.at("03-20").env["METERBOOK_BOOKS"] = site.shop.location
    brief, long = (
        cli.json(f"portal link acme --url {site.url} {more}")["url"]
        for more in ("--expires-in 1h", "")
    )
    assert [stranger.get(one).status_code for one in (brief, long, long + "x")] == [200, 200, 404]
    site.at("03-20T01:00")
    assert [stranger.get(one).status_code for one in (brief, long)] == [404, 200]
    cli("portal revoke 2")
    assert (stranger.get(long).status_code, len(cli.json("portal list"))) == (404, 1)


def test_every_page_needs_a_session_and_every_form_its_token_and_scope(site):
    routes = [
        (method, re.sub(r"\{.*?\}", "1", route.path))
        for route in app.build(site.service, pages.routes()).routes
        for method in route.methods - {"OPTIONS"}
        if route.path.startswith("/console") and "sign-in" not in route.path
    ]
    (reader, own), (approver, _) = signed_in(site, "read"), signed_in(site, "approve")
    assert len(routes) > 20
    for method, path in routes:
        assert site.admin.request(method, path).headers["location"].startswith("/console/sign-in")
        if method == "POST":
            for form in ({}, {"csrf": own}):  # none, and another session's
                assert approver.post(path, data=form).status_code == 403, path
            elsewhere = {"Sec-Fetch-Site": "cross-site"}
            assert reader.post(path, data={"csrf": own}, headers=elsewhere).status_code == 403
            if not path.endswith(("sign-out", "figures")):
                assert reader.post(path, data={"csrf": own}).status_code == 403, path


def test_sessions(site):
    client, key = site.with_key(None), site.shop.keys.create("support", "read").key
    for wrong, status in ((site.key("ingest"), 403), ("", 401)):
        assert client.post("/console/sign-in", data={"key": wrong}).status_code == status
    behind_a_proxy = {"Origin": "https://billing.example.com"}
    answer = site.with_key(None).post("/console/sign-in", data={"key": key}, headers=behind_a_proxy)
    assert {"Secure", "HttpOnly", "SameSite=lax"} <= set(answer.headers["set-cookie"].split("; "))
    link = sign_in_link(site.shop.log, "support", site.url)
    assert [client.get(link).status_code for _ in range(2)] == [303, 401]
    assert (
        "default-src 'none'" in client.get("/console/invoices").headers["content-security-policy"]
    )
    site.shop.keys.revoke("support")
    assert client.get("/console/invoices").status_code == 303
    client, token = signed_in(site, "read")
    copied = dict(client.cookies)
    client.post("/console/sign-out", data={"csrf": token})
    client.cookies = copied
    assert client.get("/console/invoices").status_code == 303


def test_a_backfill_that_has_grown_since_it_was_shown_is_not_approved(site):
    site.send(use(1, "03-10"), params={"backfill": "logs"})
    client, token = signed_in(site, "approve")
    form = {"csrf": token, "name": "logs", "decision": "approve", "reason": "seen"}
    site.send(use(900, "03-10"), params={"backfill": "logs"})
    assert "look at it again" in client.post("/console/backfill", data={**form, "staged": 1}).text
    assert client.post("/console/backfill", data={**form, "staged": 2}).status_code == 303
    assert len(site.shop.events.list()) == 2


def test_a_remedy_names_the_field_of_the_form(site):
    client, token = signed_in(site, "approve")
    site.send(use(1, "03-10"), {})
    assert ">Unseen <select" in client.get("/console/events").text
    site.send(use(1, "03-10"), {})
    form = {"csrf": token, "reason": "mended", "unseen": "false"}
    assert "or add “Unseen”" in client.post("/console/events/dismiss", data=form).text
    assert client.post("/console/events/dismiss", data=form | {"unseen": "true"}).status_code == 303
    assert site.shop.events.rejected() == []


def kind_of(address):
    return re.sub(r"\d+|=[^&]*", "", address)


@first_on("sqlite")
def test_hostile_text_stays_text_on_every_page_that_links_reach(any_site, page):
    site, shop = any_site, any_site.shop
    meter = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["note"]'
    shop.terms(catalog(meter=meter, more='[numbering]\ninvoice = { prefix = "26/" }'))
    shop.customers.add(HOSTILE, name=HOSTILE, address=HOSTILE, note=HOSTILE, po_number=HOSTILE)
    shop.subscriptions.add(HOSTILE, "basic", start="2026-03-01")

    def event(units, name):
        return use(units, "03-10", HOSTILE + name, HOSTILE, note=HOSTILE + name)

    shop.send(
        event(1, "a"), event(2, "b"), event(3, "a"), {**event(1, ""), "id": ""}, source=HOSTILE
    )
    shop.at("04-02").close("2026-04-01", force=True, reason=HOSTILE)
    shop.send(event(50, "late"), use(1, "03-10", type=HOSTILE))
    shop.send(event(5, "staged"), backfill=HOSTILE)
    site.at("04-03").shop.close()
    shop.alerts()
    browsing.sign_in(page, site.url, shop.keys.create(HOSTILE, "approve").key)
    page.set_viewport_size(browsing.PHONE)
    asked, seen = [], set()
    page.on("request", lambda one: asked.append(one.url))
    waiting = deque(["/console", shop.portal.create(HOSTILE).path])
    while waiting:
        if kind_of(address := waiting.popleft()) in seen:
            continue
        seen.add(kind_of(address))
        if address.endswith(("pdf", "evidence")):
            assert page.request.get(site.url + address).body()[:2] in (b"%P", b"PK")
            continue
        answer = page.goto(site.url + address)
        assert (answer.status, page.locator("img[src=x]").count()) == (200, 0), address
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, address
        links = re.findall(r'<a [^>]*href="(/[^"]*)"', answer.text())
        waiting += sorted(map(unescape, links), key=lambda one: not re.search("onerror|01", one))
    assert len(seen) >= 23
    assert all(one.startswith(site.url) for one in asked)


@pytest.mark.long
def test_on_large_books_no_page_scans_the_log(tmp_path, monkeypatch):
    demo_books.make(location := str(tmp_path / "demo.db"))
    monkeypatch.setitem(figures.SMALL, "events", 0)
    with Shop(location) as shop:
        shop.now = now = demo_books.NOW
        assert reports._overview(shop)["outlook"] is None
        for task in (one for lane in LANES for one in lane if one.name in figures.NAMES):
            Leases(shop.log.database, "").succeeded(task.name, task.every, now, now, task(shop))
        versions, scopes = View.versions, []

        def watched(view, scope, columns):
            if view.database is shop.log.database:
                scopes.append(scope)
            return versions(view, scope, columns)

        monkeypatch.setattr(View, "versions", watched)
        assert reports._overview(shop)["spend"].value[0].customers == 6
        assert lateness._lateness(shop, lateness.Filter(), range(50))["report"].value.events > 900
        assert reports._revenue(shop).kept
        assert events._lists(shop, range(10), None, "")["unbilled"].value
        assert scopes == []
        reviews._listed(shop, range(50), None)
        shop.held(1, range(50))
        customers._everything(shop, "acme")
        portal._account(shop, "acme", None, 50)
        invoices.line_of(shop, "INV-000004", 9, 0)
        assert shop.verify("INV-000004", whole_log=False).mismatches == []
        assert [one.billed[0].number for one in shop.trace("evt-160")] == ["INV-000004"]
    assert {len(scope.times) for scope in scopes} == {1}


def test_a_grant_a_credit_and_a_reissue_from_the_customers_page(site, browser):
    site.shop.send(use(100, "03-10"))
    site.at("04-02").shop.close_on("04-02")
    site.shop.customers.change("acme", name="Acme Ltd")
    page = browser.new_page()
    browsing.sign_in(page, site.url, site.key("approve"))
    page.goto(f"{site.url}/console/customer?id=acme")
    for opener, kind, amount in [("Add a grant", "free", "40"), ("Add a charge or", "credit", "3")]:
        form = page.locator("details", has_text=opener)
        form.locator("summary").click()
        form.get_by_label("Kind").select_option(kind)
        form.get_by_label("Amount").fill(amount)
        form.get_by_label("Reason").fill("goodwill")
        form.get_by_role("button").click()
    expect(page.locator("#money")).to_contain_text("40.00 USD")
    expect(page.get_by_role("row", name="waits for the next invoice")).to_contain_text("-3.00 USD")
    page.get_by_role("link", name="INV-000001").click()
    page.get_by_text("Reissue it with").click()
    page.get_by_label("Reason").fill("wrong name")
    page.get_by_role("button", name="Reissue").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Invoice INV-000002")
    page.get_by_text("Credit it").click()
    page.get_by_label("Amount").fill("4")
    page.get_by_label("Why, for the customer").fill("a discount that we forgot")
    page.get_by_role("button", name="Issue the credit note").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Credit note CN-000002")
    assert site.shop.invoices.show("CN-000002").total == -4
    page.goto(site.url + site.shop.portal.create("acme").path)
    expect(page.locator("section", has_text="Prepaid money")).to_contain_text("40.00 USD")
    page.close()


def test_a_sealed_period_is_not_said_to_have_been_recomputed(site):
    retention = "[retention]\nmonths = 1\ndelete = true"
    site.shop.terms(catalog(policy="max_age_periods = 0", more=retention))
    site.shop.send(use(100, "03-10"))
    site.at("05-02").shop.close_on("05-02")
    site.shop.prune()
    client, _ = signed_in(site, "read")
    assert "Verified in part" in client.get("/console/invoices/INV-000001?verify=1").text
    assert "has deleted its events" in client.get("/console/invoices/INV-000001/lines/1").text
