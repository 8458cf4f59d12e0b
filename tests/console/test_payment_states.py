"""Paid and unpaid states, on the real server. INV-000001 is acme's 100.00, issued on 2 April."""

import re
from html import unescape

import pytest
from playwright.sync_api import expect

import browsing
from meterbook.invoicing.documents import sync_queue
from meterbook.payments.recording import Notice, Recorder
from scenario import catalog, use

ONE = "INV-000001"
PAY = "Pay this invoice"


def words(html):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", html)).split()).replace(" .", ".")


class Pages:
    """What staff and one customer see, each time with a fresh session and link."""

    def __init__(self, site, customer="acme"):
        self.site, self.customer = site, customer

    def console(self, path):
        client = self.site.with_key(None)
        client.post("/console/sign-in", data={"key": self.site.key("approve")})
        return client.get(f"/console{path}").raise_for_status().text

    def portal(self, path=""):
        home = self.site.shop.portal.create(self.customer).path
        return self.site.with_key(None).get(home + path).raise_for_status().text

    def listed(self, number=ONE):
        """Its cell, which all three lists must agree on."""
        row = rf'<tr>\s*<td[^>]*><div><a[^>]*>{number}</a>.*?data-label="Payment">(.*?)</td>'
        lists = self.console("/invoices"), self.console("/customer?id=acme"), self.portal()
        (cell,) = {words(re.search(row, html, re.DOTALL)[1]) for html in lists}
        return cell

    def notice(self, number=ONE):
        """On its page, which says the same to both."""
        pages = self.console(f"/invoices/{number}"), self.portal(f"/invoices/{number}")
        found = (re.search(r'id="payment">(.*?)</p>', html, re.DOTALL) for html in pages)
        (said,) = {words(its[1]).replace("the customer", "you") for its in found}
        return said


def billed(site, **terms):
    site.shop.terms(catalog(**terms), retroactive=True, reason="test")
    site.shop.send(use(100, "03-10"))
    site.shop.close_on("04-02")
    site.at("04-10")
    return site.shop, Pages(site)


def open_at_stripe(shop, number=ONE):
    sync = sync_queue.InvoiceSync(
        number=number,
        customer="acme",
        processor="stripe",
        state="open",
        queued_at=shop.now,
        url="https://pay.example/1",
    )
    with shop.log.database.write() as tx:
        sync_queue.save(tx, [sync])


def test_from_unpaid_to_paid_and_in_credit(any_site):
    shop, pages = billed(any_site)
    assert pages.listed() == "unpaid"
    assert pages.notice() == "Unpaid. 100.00 USD is open, and due on 2 May 2026."
    shop.payments.add(ONE, "40", "TX-<i>1")
    assert pages.listed() == "part paid 60.00 USD open"
    any_site.at("05-05")
    shop.payments.fail(ONE, "TX-2", reason="suspected fraud")
    assert pages.listed() == "part paid overdue a payment failed 60.00 USD open"
    assert pages.notice() == (
        "Part paid. 40.00 USD has been paid. 60.00 USD is open, and 3 days overdue."
        " A payment failed on 5 May 2026."
    )
    assert not re.search("TX-|fraud", pages.portal(f"/invoices/{ONE}") + pages.portal())
    staff = pages.console(f"/invoices/{ONE}")
    assert "<i>" not in staff
    assert (
        "1 10 April 2026 payment TX-<i>1 40.00 USD 2 5 May 2026 failed payment TX-2 suspected fraud"
    ) in words(staff)
    shop.payments.add(ONE, "60", "TX-3")
    assert (pages.listed(), pages.notice()) == (
        "paid",
        "Paid. The last payment came on 5 May 2026.",
    )
    shop.payments.add(ONE, "5", "TX-4")
    assert pages.listed() == "in credit 5.00 USD to be returned"
    assert pages.notice() == "In credit. 105.00 USD has been paid. 5.00 USD is owed to you."


def test_a_void_invoice_says_so_and_cannot_be_corrected(site):
    shop, pages = billed(site)
    assert re.search("Reissue it.*Credit it", words(pages.console(f"/invoices/{ONE}")))
    shop.payments.add(ONE, "30", "TX-1")
    shop.void(ONE, "our secret blunder")
    assert pages.listed() == "void 30.00 USD to be returned"
    assert pages.listed("CN-000001") == ""
    shop.payments.refund(ONE, None, "TX-2")
    assert (pages.listed(), pages.notice()) == ("void", "Void. It was cancelled by CN-000001.")
    for number in (ONE, "CN-000001"):
        assert not re.search("Reissue it|Credit it", pages.console(f"/invoices/{number}"))
        assert "blunder" not in pages.portal(f"/invoices/{number}")


def test_replaced_credited_and_written_off(site):
    shop, pages = billed(site)
    shop.payments.add(ONE, "30", "TX-1")
    for name, number in (("Acme Ltd", ONE), ("Acme plc", "INV-000002")):
        shop.customers.change("acme", name=name)
        shop.reissue(number, "name")
    assert [pages.listed(f"INV-00000{n}") for n in (1, 2, 3)] == [
        *("replaced", "replaced"),
        "part paid 70.00 USD open",
    ]
    old = words(pages.portal(f"/invoices/{ONE}"))
    assert ("Replaced." in old, "is open" in old) == (True, False)
    assert "TX-1" in pages.console("/invoices/INV-000003")
    shop.one_offs.credit(None, "20", "sorry", invoice="INV-000003")
    shop.write_off("INV-000003", "they are broke")
    assert pages.listed("INV-000003") == "written off"
    assert pages.notice("INV-000003") == (
        "Written off. 30.00 USD has been paid. 20.00 USD has been credited."
        " 50.00 USD has been written off."
    )
    assert pages.notice("CN-000004").startswith("This counts with INV-000003")
    assert "broke" not in pages.portal("/invoices/CN-000004") + pages.portal()


def test_a_credit_note_of_its_own_is_owed_until_it_is_applied(site):
    shop, pages = billed(site)
    shop.one_offs.credit("acme", "25", "goodwill", now=True)
    assert pages.notice("CN-000001") == "In credit. 25.00 USD is owed to you."
    shop.payments.apply("CN-000001", ONE)
    assert (pages.listed("CN-000001"), pages.listed()) == ("settled", "unpaid 75.00 USD open")
    assert "-25.00 USD" in words(pages.console("/invoices/CN-000001")).partition("credit to")[2]
    assert "credit from CN-000001" in words(pages.console(f"/invoices/{ONE}"))


def reissue(shop):
    shop.customers.change("acme", name="Acme Ltd")
    shop.reissue(ONE, "name")


@pytest.mark.parametrize(
    "settle",
    [
        lambda shop: shop.payments.add(ONE, "100", "TX-1"),
        lambda shop: shop.payments.add(ONE, "1", "TX-1"),  # Stripe's page would ask for all of it
        lambda shop: shop.void(ONE, "mistake"),
        lambda shop: shop.write_off(ONE, "gone"),
        lambda shop: shop.one_offs.credit(None, None, "sorry", invoice=ONE),
        reissue,
    ],
    ids=["paid", "part paid", "void", "written off", "credited", "replaced"],
)
def test_the_portal_offers_to_pay_only_what_is_owed(site, settle):
    shop, pages = billed(site)
    assert PAY not in pages.portal(f"/invoices/{ONE}")
    open_at_stripe(shop)
    with shop.log.database.write() as tx:
        Recorder(shop.log, tx).fail(Notice(ONE, "pi_1", processor="stripe"))
    assert PAY in pages.portal(f"/invoices/{ONE}")
    settle(shop)
    assert PAY not in pages.portal(f"/invoices/{ONE}")


def test_a_child_sees_nothing_of_their_parents_payments(site):
    shop = site.shop
    shop.terms(catalog(more='[customers.eu]\nparent = "acme"'), retroactive=True, reason="test")
    shop.send(use(100, "03-21", customer="eu"))
    shop.close_on("04-02")
    shop.prepaid.add("eu", "50", "a pack", when_paid=True)
    open_at_stripe(shop)
    site.at("05-20").shop.payments.fail(ONE, "TX-1")
    child = Pages(site, "eu")
    seen = words(child.portal() + child.portal(f"/invoices/{ONE}"))
    assert ONE in seen
    assert "not yet usable" in seen
    assert not re.search(f"(?i)unpaid|overdue|failed|is open|is paid|TX-1|{PAY}", seen)
    parent = Pages(site)
    for html in (parent.portal(), parent.console("/customer?id=acme")):
        assert "usable once its invoice is paid" in html


@pytest.mark.parametrize(("included", "said"), [("true", "with tax"), ("false", "before tax")])
def test_pages_say_whether_amounts_include_tax(site, included, said):
    _, pages = billed(site, plan=f"prices_include_tax = {included}", customer='tax = "19%"')
    for html in (
        pages.portal(),
        pages.console("/customer?id=acme"),
        pages.console(f"/invoices/{ONE}"),
    ):
        assert set(re.findall("(?:with|before) tax", html)) == {said}
    assert "before tax" not in pages.console("") + pages.console("/revenue")


@pytest.mark.parametrize(("choice", "total"), [("Retax", "100.00"), ("Keep tax", "119.00")])
def test_a_reissue_takes_the_present_tax_or_keeps_the_old(site, browser, choice, total):
    shop, _ = billed(site, customer='tax = "19%"')
    shop.payments.add(ONE, "100", "TX-1")
    shop.customers.change("acme", tax="0%", note="No tax is due")
    with browser.new_context(viewport=browsing.PHONE) as context:
        browsing.sign_in(page := context.new_page(), site.url, site.key("approve"))
        for ticked in (False, True):
            page.goto(f"{site.url}/console/invoices/{ONE}")
            page.get_by_text("Reissue it with").click()
            assert page.evaluate("document.documentElement.scrollWidth") <= 375
            page.get_by_label("Reason").fill("wrong tax")
            page.get_by_label(choice).set_checked(ticked)
            page.get_by_role("button", name="Reissue").click()
            if not ticked:
                expect(page.locator("main")).to_contain_text(f"add “{choice}”")
        expect(page.locator("#payment")).to_contain_text("Paid." if choice == "Retax" else "19.00")
    assert str(shop.invoices.show("INV-000002").total) == total
