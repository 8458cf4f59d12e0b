"""A name that the default subscription bills turns out to be another customer's external id."""

from fractions import Fraction

import pytest

from scenario import catalog, use, write


def terms(fee="fee = 10"):
    return catalog(plan=fee, more='[default_subscription]\nplan = "basic"\nstart = 2026-03-01')


def billed(closing):
    return [(invoice.customer, str(invoice.total)) for invoice in closing.issued]


def link(shop):
    shop.customers.change("acme", external_ids={"stripe": "cus_1"})


@pytest.mark.parametrize(
    ("before_link", "april"),
    [([], [("acme", "12.00")]), ([4], [("acme", "12.00"), ("cus_1", "14.00")])],
)
def test_the_old_name_pays_no_fee_after_its_last_event(shop, before_link, april):
    shop.terms(terms())
    shop.send(use(1, "03-10", customer="cus_1"))
    assert billed(shop.close_on("04-02")) == [("acme", "10.00"), ("cus_1", "11.00")]
    for units in before_link:
        shop.send(use(units, "04-05", customer="cus_1"))
    link(shop.at("04-10"))
    shop.send(use(2, "04-20", customer="cus_1"))
    assert billed(shop.close_on("05-02")) == april
    assert billed(shop.close_on("06-02")) == [("acme", "10.00")]
    assert (shop.not_billed(), shop.reconcile().diffs) == ([], [])


def test_a_link_before_the_first_invoice_ends_it_too(lite):
    lite.terms(terms())
    lite.send(use(1, "03-10", customer="cus_1"))
    link(lite)
    assert billed(lite.close_on("05-02")) == [
        *[("acme", "10.00"), ("cus_1", "11.00")],
        ("acme", "10.00"),
    ]


def test_events_that_are_moved_leave_the_old_name_no_fee(lite, tmp_path):
    lite.terms(terms())
    file = write(tmp_path / "march.jsonl", [use(1, "03-10", "e", customer="cus_1")])
    first = lite.at("03-20").ingest(file)
    link(lite)
    lite.events.void_import(first.import_id, "it is Acme's")
    lite.ingest(file, correct=True, reason="it is Acme's")
    assert billed(lite.close_on("04-02")) == [("acme", "11.00")]


def test_a_fee_that_was_billed_ahead_is_given_back(lite):
    lite.terms(terms('fee = 10\nfee_timing = "advance"'))
    lite.send(use(1, "03-10", customer="cus_1"))
    lite.close_on("03-20")
    lite.close_on("04-02")
    link(lite.at("04-10"))
    lite.close_on("07-02")
    assert sum(Fraction(invoice.total) for invoice in lite.invoices.list("cus_1")) == 11
