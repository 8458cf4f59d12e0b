"""A change of terms reaches as far as it says, and no further."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from meterbook import InvalidTerms, Manner, Refused, RetroactiveEdit
from scenario import catalog, lines, time, totals, use, write

APRIL = "start = 2026-04-01"
PLANS = "".join(
    f'[plans.{n}]\nextends = "basic"\nfee = {f}\n' for n, f in [("mid", 60), ("top", 90)]
)
RAMP = f"""{APRIL}
    end = 2027-01-01
    changes = [{{ at = 2026-07-01, plan = "mid" }}, {{ at = 2026-10-01, plan = "top" }}]"""
ANYWAY = Manner(retroactive=True)


def to_come(edited):
    return [f"{one.at:%b} {one.what}" for one in edited.scheduled]


@pytest.mark.parametrize("by", ["command", "catalog"])
def test_a_discount_from_may_leaves_april_alone(shop, by):
    shop.terms(catalog(subscription=APRIL))
    shop.at("04-02")
    if by == "command":
        shop.subscriptions.change("acme", discount="50%", at="2026-05-01")
    else:
        dated = f'{APRIL}\nchanges = [{{ at = 2026-05-01, discount = "50%" }}]'
        shop.terms(catalog(subscription=dated))
    assert shop.terms(shop.export_catalog()).changes == []
    shop.send(use(100, "04-10"), use(100, "05-10"))
    assert totals(shop.close_on("06-02")) == ["100.00", "50.00"]


def test_a_discount_with_no_time_holds_from_now(lite):
    lite.terms(catalog(plan="fee = 30", subscription=f'{APRIL}\ndiscount = "10%"'))
    lite.send(use(100, "04-10"))
    lite.at("04-21").subscriptions.change("acme", discount="50%")
    lite.send(use(40, "04-25"))
    assert lines(lite.invoice_on("05-02")) == [
        *[("fee", "20.00"), ("usage", "100.00"), ("fee", "10.00"), ("usage", "40.00")],
        *[("discount", "-12.00"), ("discount", "-25.00")],
    ]
    lite.subscriptions.change("acme", discount="", at="period-end")
    assert totals(lite.close_on("07-02")) == ["15.00", "30.00"]
    assert lite.reconcile().diffs == []


def test_a_retroactive_discount_with_no_time_holds_from_the_start(lite):
    lite.terms(catalog(subscription=APRIL))
    lite.send(use(100, "04-10"))
    lite.at("04-21").subscriptions.change("acme", manner=ANYWAY, discount="50%")
    assert totals(lite.close_on("05-02")) == ["50.00"]


def test_a_dated_discount_reaches_a_fee_that_was_billed_ahead(lite):
    lite.terms(catalog(plan='fee = 30\nfee_timing = "advance"', subscription=APRIL))
    assert totals(lite.close_on("04-01")) == ["30.00"]
    lite.subscriptions.change("acme", discount="50%", at="2026-04-21")
    assert (totals(lite.close_on("04-20")), totals(lite.close_on("04-21"))) == ([], ["-5.00"])
    assert totals(lite.close_on("05-02")) == ["15.00"]


@pytest.mark.parametrize("at", [None, "2026-05-01"])
def test_a_change_of_plan_asks_what_becomes_of_a_ramp(shop, at):
    shop.terms(catalog(subscription=RAMP, more=PLANS))
    shop.at("04-02")
    with pytest.raises(Refused, match=r"mid at 2026-07-01.*top at 2026-10-01.*--later"):
        shop.subscriptions.change("acme", "top", at=at)
    kept = shop.subscriptions.change("acme", "top", Manner(dry_run=True), at=at, later="keep")
    assert to_come(kept)[-3:] == [
        "Jul top changes to mid",
        "Oct mid changes to top",
        "Jan top ends",
    ]
    dropped = shop.subscriptions.change("acme", "top", at=at, later="drop")
    assert to_come(dropped) == [*["May basic changes to top"] * bool(at), "Jan top ends"]


def test_a_step_is_replaced_and_a_discount_leaves_the_plans(lite):
    lite.terms(catalog(subscription=RAMP, more=PLANS))
    change = lite.at("04-02").subscriptions.change
    assert to_come(change("acme", "basic", at="2026-07-01")) == [
        *["Oct basic changes to top", "Jan top ends"]
    ]
    assert to_come(change("acme", discount="5%", at="2026-10-01")) == [
        *["Oct basic changes to top", "Oct the discount on top becomes 5%", "Jan top ends"]
    ]
    with pytest.raises(Refused, match="5% at 2026-10-01"):
        change("acme", discount="9%")
    with pytest.raises(Refused, match="would do nothing"):
        change("acme", "mid", at="2027-01-01")
    with pytest.raises(Refused, match="another discount"):
        lite.subscriptions.add("acme", "basic", discount="9%", end="2027-01-01")


def test_period_end_is_on_the_customers_clock_and_never_extends(lite):
    lite.terms(catalog(customer='timezone = "Asia/Tokyo"', subscription=APRIL, more=PLANS))
    held = lite.at("04-10").subscriptions
    assert held.end("acme", at="period-end").scheduled[0].at == time("04-30T15:00")
    assert held.add("acme", "mid", start="period-end").scheduled[1].at == time("04-30T15:00")
    assert held.add("bolt", "mid", end="period-end").scheduled[0].at == time("05-01")
    held.end("acme", at="2026-04-20")
    assert held.end("acme", at="period-end").changes == []


@pytest.mark.parametrize("by", ["command", "catalog"])
def test_ending_at_the_start_takes_it_away_and_credits_the_fee(shop, by):
    advance = 'fee = 90\nfee_timing = "advance"'
    shop.terms(catalog(plan=advance, subscription=APRIL))
    assert totals(shop.close_on("04-01")) == ["90.00"]
    if by == "command":
        shop.subscriptions.end("acme", at="2026-04-01")
    else:
        shop.terms(catalog(plan=advance, subscription=f"{APRIL}\nend = 2026-04-01"))
    assert (totals(shop.close_on("04-02")), shop.subscriptions.list()) == (["-90.00"], [])
    shop.subscriptions.add("bolt", "basic")
    assert [subscription.id for subscription in shop.subscriptions.list()] == [2]
    assert shop.reconcile().diffs == []


def test_no_path_invoices_ten_years_without_being_told(shop, tmp_path):
    shop.at("04-02").terms(toml := catalog())
    old = '[customers.bolt]\nsubscriptions = [{ plan = "basic", start = 2016-04-01 }]'
    assert shop.terms(toml + old, dry_run=True).changes  # the books have no document yet
    shop.send(use(1, "2016-04-05", customer="stranger"))
    shop.subscriptions.add("core", "basic", start="2026-04-01")
    shop.close_on("04-02")
    table = write(tmp_path / "c.csv", "customer,plan,start\nbolt,basic,2016-04-01\n")
    for backdate in (
        lambda: shop.subscriptions.add("bolt", "basic", start="2016-04-01"),
        lambda: shop.subscriptions.add("bolt", "basic", start="2016-04-01", bill_from="2017-01-01"),
        lambda: shop.terms(f'{toml}[default_subscription]\nplan = "basic"\nstart = 2017-01-01'),
        lambda: shop.customers.import_file(table),
        lambda: shop.terms(toml + old),
        lambda: shop.terms(toml + old.replace("bolt", "core"), overwrite=True),
        lambda: shop.terms(f'{toml}[default_subscription]\nplan = "basic"\nstart = 2016-01-01'),
    ):
        with pytest.raises(RetroactiveEdit, match="periods that have ended"):
            backdate()
    shop.subscriptions.add("bolt", "basic", start="2016-04-01", bill_from="2026-04-01")
    assert shop.close().issued == []


def test_a_series_may_not_reach_a_number_that_is_used(shop):
    shop.terms(catalog(more='[numbering]\ninvoice = { prefix = "A1", digits = 2 }'))
    assert shop.invoice_on("04-02").number == "A101"
    with pytest.raises(InvalidTerms, match="would come to the number A101"):
        shop.terms(catalog(more='[numbering]\ninvoice = { prefix = "A", digits = 2 }'))
    shop.terms(catalog(more='[numbering]\ninvoice = { prefix = "A", digits = 2, first = 102 }'))
    assert shop.invoice_on("05-02").number == "A102"


def test_an_external_id_is_never_another_customers_own(shop):
    with pytest.raises(InvalidTerms, match="another customer's own id"):
        shop.terms(catalog(customer='external_ids = { crm = "bolt" }', more="[customers.bolt]"))
    shop.terms(catalog(customer='external_ids = { crm = "42" }'))
    with pytest.raises(InvalidTerms, match="is an external id of acme"):
        shop.subscriptions.add("42", "basic")
    with pytest.raises(InvalidTerms, match="another customer's own id"):
        shop.customers.add("bolt", external_ids=["acme"])


def test_the_commands_take_the_new_options(cli):
    cli.at("04-02")("init --sandbox")
    cli(f"apply {write('billing.toml', catalog(subscription=RAMP, more=PLANS))}")
    assert "--later keep" in cli("subscriptions change acme --plan top", 2).stderr
    said = cli("subscriptions change acme --plan top --discount 5% --at period-end --later keep")
    assert "Scheduled: 2026-05-01T00:00:00Z: basic changes to top" in said.stdout
    assert "2027-01-01T00:00:00Z: top ends" in cli("subscriptions list").stdout
    (listed,) = cli.json("subscriptions list")
    assert Decimal(listed["changes"][0]["discount"]) == 5
    cli("prepaid add --customer acme --amount 5 --free --reason r --description words", 2)
    cli("reconcile --runs --threshold 5", 2)
    cli.at("05-02")("sources heartbeat api")
    cli("close --reason 'month end'")
    assert cli.json("history")[-1]["reason"] == "month end"


def test_lost_update(shop):
    shop.terms(catalog())
    shop.at("03-02")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda units: shop.record([use(units, "03-01")]), ["0.20", "0.30", "0.40"]))
    assert totals(shop.close("2026-04-01", dry_run=True)) == ["0.90"]


def test_apply_does_not_take_back_what_a_command_changed(lite):
    lite.terms(toml := catalog(customer='po_number = "1"'))
    lite.customers.change("acme", hold=True)
    lite.subscriptions.end("acme", at="2026-08-01")
    with pytest.raises(Refused, match=r"acme.hold, which is now true\n.*\.end, which is now"):
        lite.terms(toml.replace('"1"', '"2"'))
    lite.terms(lite.export_catalog().replace('"1"', '"2"'))
    assert {change.key for change in lite.terms(toml).changes} == {
        "customers.acme.po_number",
        "customers.acme.hold",
        "customers.acme.subscriptions[0].end",
    }
    lite.customers.add("bolt", tax="20%")
    with pytest.raises(Refused, match=r"bolt\.tax"):
        lite.terms(toml := f'{toml}\n[customers.bolt]\nname = "Bolt"')
    lite.terms(toml, overwrite=True)
    assert lite.customers.show("bolt").tax is None


def test_an_import_does_not_bill_history_unasked(lite, tmp_path):
    lite.at("07-10").terms(catalog())
    table = write(
        tmp_path / "a.csv", "customer,plan,start\nold,basic,2025-01-01\nnew,basic,2026-07-01\n"
    )
    with pytest.raises(RetroactiveEdit, match=r"have ended, for old\. Give each a bill_from"):
        lite.customers.import_file(table)
    assert len(lite.customers.import_file(table, Manner(retroactive=True)).changes) == 2
