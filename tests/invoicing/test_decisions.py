"""A person gets what they were shown, and the history says what they did."""

import pytest

from meterbook import Refused
from scenario import catalog, totals, use

BY_MODEL = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'


def march(shop, **terms):
    shop.terms(catalog(**terms))
    shop.send(use(100, "03-10", model="known"))
    return shop.invoice_on("04-02")


@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_a_backfill_that_has_grown_is_not_decided(shop, decision):
    march(shop)
    shop.send(use(1, "03-11"), backfill="old")
    assert shop.backfills.show("old").totals == {"USD": 1}
    shop.send(use(5_000, "03-12"), backfill="old")
    shop.acting_as("someone else").backfills.show("old")
    with pytest.raises(Refused, match=r"2 events, worth 5001\.00 USD"):
        getattr(shop.backfills, decision)("old", "checked")
    assert shop.backfills.show("old").held
    getattr(shop.backfills, decision)("old", "checked")
    assert [backfill.state != "staged" for backfill in shop.backfills.list()] == [True]


def test_a_backfill_whose_price_has_changed_is_not_approved(lite):
    lite.terms(catalog('price = "0.003"'))
    lite.send(use(1_001, "03-11"), backfill="old")
    assert not lite.backfills.show("old").held
    lite.terms(catalog("price = 3"))
    with pytest.raises(Refused, match="has changed"):
        lite.backfills.approve("old", "checked")
    lite.terms(catalog('price = "0.003"'))
    lite.send(use(1, "03-12"))  # it moves only the rounding
    assert lite.backfills.approve("old", "checked").accepted == 1


def test_the_api_approves_only_the_backfill_that_it_showed(site):
    site.send(use(1, "03-11"), params={"backfill": "old"})
    site.read.get("/v1/backfills/old")
    site.send(use(5_000, "03-12"), params={"backfill": "old"})

    def approve(**more):
        asked = {"reason": "checked", **more}
        return site.approve.post("/v1/backfills/old/approve", json=asked).status_code

    assert approve() == 422
    site.read.get("/v1/backfills/old")
    assert (approve(staged=1), approve(staged=2)) == (422, 200)


def test_a_preview_shows_what_has_no_price_or_cannot_be_read(shop):
    march(shop, price='where = { model = "known" }, price = 1', meter=BY_MODEL)
    staged = [use(2, "03-11", model="known"), use(7, "03-11", model="new"), use("x", "03-11")]
    shop.send(*staged, backfill="old")
    assert [(it.reason, it.amount, it.events) for it in shop.backfills.show("old").worth] == [
        *[("backfill", 2, 3), ("unpriced", None, 1), ("unreadable", None, 1)]
    ]


def test_a_waiver_records_what_it_gave_up(shop):
    march(shop)
    shop.send(use(30, "03-11"))
    shop.reviews.approve(shop.close().held[0].id, reason="real")
    shop.send(use(21, "03-12"))
    (review,) = shop.close().held
    (waived,) = shop.reviews.waive(review.id, reason="too late")
    assert (review.amount, review.approved, waived.amount) == (51, 30, 21)
    assert shop.history()[-1].summary.endswith(
        "21.00 USD for acme, March 2026; 30.00 USD is still due"
    )
    assert (totals(shop.close_on("05-02")), shop.not_billed()) == (
        ["30.00"],
        [("waived", "21.00", 1)],
    )


def test_a_waiver_leaves_an_approved_backfill(shop):
    march(shop)
    shop.send(use(40, "03-11"))
    shop.send(use(15, "03-12"), backfill="old")
    shop.backfills.approve("old", "found")
    shop.send(use(2, "03-13"))
    assert shop.reviews.waive(shop.close().held[0].id, reason="too late")[0].amount == 42
    assert totals(shop.close_on("05-02")) == ["15.00"]
    shop.send(use(50, "03-12"), backfill="more")
    shop.backfills.approve("more", "found")
    with pytest.raises(Refused, match="approved backfill"):
        shop.reviews.waive(shop.close().held[0].id, reason="too late")
    assert shop.reconcile().diffs == []


@pytest.mark.parametrize("more", [use(1, "03-10", ""), use(2, "03-10", "a")])
def test_dismissing_applies_to_what_was_listed(shop, more):
    shop.send(use(1, "03-10", "a"), use(1, "03-10", ""))
    shop.events.rejected()
    shop.send(more)
    with pytest.raises(Refused, match="were shown"):
        shop.events.dismiss("dealt with")
    shop.events.conflicts()
    assert sum(shop.events.dismiss("dealt with").values()) == 2


def test_a_repricing_is_confirmed_only_as_it_was_shown(lite):
    number = march(lite).number
    lite.terms(catalog("price = 2"))
    assert lite.reprice(number).due == 100
    lite.terms(catalog("price = 20"))
    with pytest.raises(Refused, match=r"1900\.00 USD due, and 100\.00 was shown"):
        lite.reprice(number, confirm=True, reason="agreed")
