"""A German seller with a French customer, for tests of documents in other languages."""

import html
import re

from meterbook.invoicing.documents.rendering.document_files import as_html
from scenario import ANY_SIZE, catalog, use

SELLER = """
    name = "Zähler GmbH"
    address = ["Weg 1", "50667 Köln"]
    country = "DE"
    tax_id = "DE136695976"
    email = "rechnung@zaehler.example"
    iban = "DE89 3704 0044 0532 0130 00"
    payment_terms = "30d"
"""
BUYER = """
    name = "Acme SARL"
    address = ["2 rue Haute", "75002 Paris"]
    country = "FR"
    tax_id = "FR40303265045"
    po_number = "PO-9"
"""
RATES = """
    [tax_rates.vat]
    description = "USt."
    rate = "19%"
    categories = { books = "7%", teaching = "school", abroad = "outside_scope" }
    [tax_rates.zero]
    rate = "0%"
    [tax_rates.school]
    exemption = "exempt"
    note = "Steuerfrei nach § 4 Nr. 21 UStG."
    [tax_rates.gst]
    description = "GST"
    rate = "5%"
    [tax_rates.qst]
    description = "QST"
    rate = "9.975%"
"""
TIERS = 'model = "graduated", tiers = [{ up_to = 10, price = 2 }, { price = "0.5", flat = 3 }]'


def terms(price="price = 1", *, tax="vat", locale=None, seller=SELLER, buyer=BUYER, **rest):
    buyer += f'\ntax = "{tax}"' * bool(tax) + f'\nlocale = "{locale}"' * bool(locale)
    more = f"{rest.pop('more', '')}\n[seller]\n{seller}\n{RATES}"
    return catalog(
        price, customer=buyer, more=more, **{"currency": "EUR", "policy": ANY_SIZE, **rest}
    )


def march(shop, price="price = 1", units=1_234, **how):
    shop.terms(terms(price, **how))
    shop.send(use(units, "03-10"))
    return shop.invoice_on("04-02")


def text_of(invoice):
    """As the HTML file shows it, with every kind of space made a plain one."""
    body = as_html(invoice, {}).decode().partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", body)).split())


def eventful_quarter(shop, **how):
    """Fees in advance, a discount, a minimum, credit, late usage, and each kind of correction."""
    plan = 'fee = 49\nminimum = 500\nfee_timing = "advance"\n' + how.pop("plan", "")
    subscription = 'start = 2026-03-05\ndiscount = "12.5%"'
    shop.at("03-05").terms(terms(TIERS, plan=plan, subscription=subscription, **how))
    shop.close_on("03-05T12:00")
    shop.prepaid.add("acme", 100, "sold", expires="2027-01-01")
    shop.prepaid.add("acme", 3, "given", free=True)
    shop.send(use(2_011, "03-10"))
    first = shop.invoice_on("04-02")
    shop.send(use(7, "03-11"), use(3, "04-11"))
    shop.one_offs.charge("acme", 11, "Porto")
    second = shop.invoice_on("05-02")
    shop.one_offs.credit(None, 7, "Kulanz", invoice=second.number)
    shop.void(second.number, "a mistake")
    shop.write_off(first.number, "insolvent")
    shop.payments.add(first.number, 50, "after all")
    third = shop.invoice_on("06-02")
    shop.customers.change("acme", name="Acme SAS")
    shop.reissue(third.number, "a new name")
    unused = shop.prepaid.add("acme", 20, "sold again")
    shop.prepaid.revoke(unused.id, "not wanted")
    return shop.invoices.list()
