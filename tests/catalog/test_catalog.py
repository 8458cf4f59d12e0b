import pytest

from meterbook import InvalidFile, InvalidTerms, Manner, NotFound, Refused, RetroactiveEdit
from scenario import catalog, lines, time, totals, use, write

GOLD = '[plans.gold]\nextends = "basic"\nfee = 31\nprices = [{ meter = "units", price = 2 }]'


def problems(shop, toml):
    with pytest.raises(InvalidTerms) as raised:
        shop.terms(toml)
    return dict(problem.split(": ", 1) for problem in raised.value.problems)


def test_every_mistake_is_reported_at_once_by_its_key(lite):
    found = problems(
        lite,
        """
        [policy]
        grace = 6
        review_above = 0.2
        [meters.units]
        event = "use"
        aggregation = "summ"
        dimension = ["model"]
        [meters.rate]
        event = "use"
        aggregation = "avg"
        formula = "a / 0"
        [plans.basic]
        currency = "DOLLAR"
        fee = -1
        prices = [
          { meter = "unit", price = 1 },
          { meter = "units", where = { model = "x" }, price = "1,5" },
          { meter = "units", model = "volume", tiers = [{ up_to = 5, price = 1 }] },
          { meter = "rate", model = "package", price = 1 },
        ]
        [plans.loop]
        extends = "loop"
        [customers."a.b"]
        timezone = "America/Los Angeles"
        subscriptions = [{ plan = "basik", start = 2026-02-01, end = 2026-01-01 }]
        [sellers]
        """,
    )
    expected = {
        "policy.grace": "not a duration",
        "policy.review_above": "percent sign",
        "meters.units.aggregation": "did you mean 'sum'",
        "meters.units.dimension": "unknown key; did you mean 'dimensions'",
        "meters.rate.formula": "divides by zero",
        "plans.basic.currency": "ISO 4217",
        "plans.basic.fee": "negative",
        "plans.basic.prices[0].meter": "did you mean 'units'",
        "plans.basic.prices[1].where": "no dimension",
        "plans.basic.prices[1].price": "not an exact number",
        "plans.basic.prices[2].tiers[0].up_to": "no bound",
        "plans.basic.prices[3].size": "required",
        "plans.loop.extends": "circle",
        "customers.'a.b'.timezone": "America/Los_Angeles",
        "customers.'a.b'.subscriptions[0].plan": "did you mean 'basic'",
        "customers.'a.b'.subscriptions[0].end": "after start",
        "sellers": "did you mean 'seller'",
    }
    assert found.keys() == expected.keys()
    assert [key for key, words in expected.items() if words not in found[key]] == []
    assert lite.history() == []


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"subscription": "start = 2026-03-01\nbill_from = 2026-04-02"}, "start of a period"),
        (
            {"more": '[[customers.acme.subscriptions]]\nplan = "basic"\nstart = 2026-09-01'},
            "both bill units",
        ),
        (
            {
                "subscription": 'start = 2026-03-01\nchanges = [{ at = 2026-04-01, plan = "eu" }]',
                "more": '[plans.eu]\ncurrency = "EUR"',
            },
            "start another",
        ),
        ({"more": '[plans.b]\nextends = "basic"\nreplaces = "basic"'}, "is required"),
        ({"more": '[numbering]\ncredit_note = { prefix = "INV-" }'}, "different"),
        ({"price": "price = 1, tiers = [{ price = 1 }]"}, "does not use it"),
        ({"price": "price = nan"}, "not an exact number"),
    ],
)
def test_terms_that_cannot_be_billed_are_refused(lite, terms, words):
    (problem,) = problems(lite, catalog(**terms)).values()
    assert words in problem


def test_a_file_that_is_not_toml_names_its_line(lite, tmp_path):
    with pytest.raises(InvalidFile, match=r"bad\.toml.*line 2"):
        lite.apply(write(tmp_path / "bad.toml", "[policy]\ngrace = 6h"))
    lite.apply(write(tmp_path / "windows.toml", "\ufeff" + catalog().replace("\n", "\r\n")))
    assert [customer.id for customer in lite.customers.list()] == ["acme"]


def test_apply_shows_what_changes_and_keeps_each_version(shop):
    assert shop.terms(catalog(plan="fee = 49")).version == 1
    assert shop.terms(catalog(plan="fee = 49")).changes == []
    edit = catalog(plan="fee = 59", customer='tax = "5%"', subscription="start = 2026-04-01")

    assert list(map(str, shop.terms(edit, dry_run=True).changes)) == [
        "~ plans.basic.fee: 49 -> 59",
        '+ customers.acme.tax = "5%"',
        "~ customers.acme.subscriptions[0].start: 2026-03-01 -> 2026-04-01",
    ]

    assert shop.terms(edit).version == 2
    assert [subscription.start for subscription in shop.subscriptions.list()] == [time("04-01")]
    assert "fee = 49" in shop.export_catalog(1)


def test_an_exported_catalog_applies_with_no_change(lite):
    details = (
        'timezone = "Asia/Tokyo"\ntax = "8.5%"\nmetadata = { since = 2020-01-01, score = 0.5 }'
    )
    lite.terms(catalog("price = 0.0000001", customer=details, more=GOLD))
    lite.at("03-10T12:34:56.789").subscriptions.change("acme", "gold")
    lite.subscriptions.add('odd "name"', "gold", align="start", discount="5%")
    assert lite.terms(lite.export_catalog()).changes == []
    assert len(lite.history()) == 3


def test_apply_leaves_alone_what_it_does_not_list(lite):
    lite.terms(catalog(more=GOLD))
    lite.subscriptions.add("signup", "gold")
    lite.terms(catalog(more=GOLD + '\n[customers.signup]\nname = "Signed Up"'))
    assert [
        (subscription.customer, subscription.plan) for subscription in lite.subscriptions.list()
    ] == [
        ("acme", "basic"),
        ("signup", "gold"),
    ]
    assert (
        "needs the plan 'gold'"
        in problems(lite, catalog())["customers.signup.subscriptions[0].plan"]
    )


@pytest.mark.parametrize(
    ("edit", "total"),
    [
        ({"price": "price = 2"}, "20.00"),
        ({"plan": "fee = 5"}, "15.00"),
        ({"meter": 'aggregation = "count"'}, "1.00"),
        ({"subscription": 'start = 2026-03-01\ndiscount = "10%"'}, "9.00"),
        ({"subscription": "start = 2026-03-11"}, "0.00"),
        ({"more": GOLD + '\nreplaces = "basic"\nfrom = 2026-03-05'}, "47.00"),
    ],
)
def test_an_edit_to_elapsed_time_must_be_marked_retroactive(lite, edit, total):
    lite.terms(catalog())
    lite.send(use(10, "03-10"))
    with pytest.raises(RetroactiveEdit, match=r"acme, March 2026 so far: .* would become"):
        lite.at("03-20").terms(catalog(**edit))
    lite.terms(catalog(**edit), retroactive=True)
    assert totals(lite.close_on("04-02")) == [total]


@pytest.mark.parametrize(
    "edit",
    [
        {"more": GOLD + '\nreplaces = "basic"\nfrom = 2026-03-20'},
        {"more": '[meters.calls]\nevent = "use"\naggregation = "count"'},
        {"more": '[customers.b]\nsubscriptions = [{ plan = "basic", start = 2026-01-01 }]'},
        {"subscription": "start = 2026-03-01\nend = 2026-03-20"},
        {"policy": 'grace = "1h"', "customer": 'name = "Acme"'},
    ],
)
def test_other_edits_need_no_mark(lite, edit):
    lite.terms(catalog())
    lite.send(use(10, "03-10"), use(10, "03-10", customer="b"))
    assert lite.at("03-20").terms(catalog(**edit)).version == 2


@pytest.mark.parametrize(
    "edit",
    [
        {"subscription": "start = 2026-02-01"},
        {"subscription": "start = 2026-03-01\nend = 2026-03-20"},
        {"subscription": 'start = 2026-03-01\nalign = "start"'},
        {"customer": 'timezone = "Asia/Tokyo"'},
        {"currency": "EUR"},
        {"plan": 'interval = "week"'},
    ],
)
def test_no_edit_reaches_a_closed_period(lite, edit):
    lite.terms(catalog())
    lite.close_on("04-02")
    with pytest.raises(InvalidTerms):
        lite.terms(catalog(**edit), retroactive=True)


def test_a_new_subscription_cannot_bill_time_that_another_has_invoiced(lite):
    lite.terms(catalog(subscription="start = 2026-03-01\nend = 2026-04-01", more=GOLD))
    lite.close_on("04-02")
    with pytest.raises(InvalidTerms, match="both bill units"):
        lite.subscriptions.add("acme", "gold", start="2026-03-20")


def test_subscriptions_may_overlap_on_different_meters(lite):
    support = """
        [meters.calls]
        event = "use"
        aggregation = "count"
        [plans.support]
        currency = "EUR"
        prices = [{ meter = "calls", price = 3 }]"""
    lite.terms(catalog(more=support))
    lite.subscriptions.add("acme", "support", start="2026-03-01")
    lite.send(use(10, "03-10"))
    assert [
        (invoice.currency, str(invoice.total)) for invoice in lite.close_on("04-02").issued
    ] == [
        ("USD", "10.00"),
        ("EUR", "3.00"),
    ]
    with pytest.raises(Refused, match="several"):
        lite.subscriptions.end("acme")


def test_a_customers_life_by_command(shop):
    shop.terms(catalog(subscription="start = 2027-01-01", more=GOLD))
    shop.customers.add("new", name="New Ltd", timezone="Europe/Berlin")
    shop.at("02-28T23:00").subscriptions.add("new", "basic")
    shop.send(use(5, "03-05", customer="new"))
    shop.subscriptions.change("new", "gold", at="2026-03-11")
    shop.send(use(5, "03-12", customer="new"))
    with pytest.raises(RetroactiveEdit):
        shop.subscriptions.end("new", at="2026-03-11T12:00")
    shop.at("03-20T23:00").subscriptions.end("new", Manner(reason="left"))

    invoice = shop.invoice_on("03-22")

    assert lines(invoice) == [("usage", "5.00"), ("fee", "10.01"), ("usage", "10.00")]  # 743 hours
    kinds = ["customer.add", "subscription.add", "subscription.change", "subscription.end"]
    assert [decision.kind for decision in shop.history()][1:] == kinds
    with pytest.raises(NotFound, match="did you mean 'new'"):
        shop.customers.change("neww", name="x")
    with pytest.raises(Refused, match="exists"):
        shop.customers.add("new", name="Another")


def test_customers_from_a_table_all_or_none(shop, tmp_path):
    shop.terms(catalog())
    header = "Customer;Name;Time Zone;Tax;Plan;Start;Bill From;metadata.crm\r\n"
    good = "007;Bond, J.;Asia/Tokyo;10,0%;basic;15/01/2026;01/03/2026;1.200\r\nb;;;;;;;\r\n"
    with pytest.raises(InvalidTerms, match=r"row 4.*did you mean 'basic'"):
        shop.customers.import_file(
            write(tmp_path / "bad.csv", f"{header}{good}c;;;;basik;2026-01-01;;")
        )
    assert len(shop.customers.list()) == 1

    file = write(tmp_path / "good.csv", header + good)
    shop.customers.import_file(file)

    assert shop.customers.import_file(file).changes == []
    bond = shop.customers.show("007")
    assert (bond.name, bond.tax, bond.metadata) == ("Bond, J.", 10, {"crm": "1.200"})
    assert shop.subscriptions.list("007")[0].bill_from == time("02-28T15:00")


def test_a_minimum_does_not_hide_a_retroactive_price(lite):
    lite.terms(catalog(plan="minimum = 100"))
    lite.send(use(10, "03-10"))
    with pytest.raises(RetroactiveEdit, match=r"10\.00 USD would become 60\.00 USD, for units"):
        lite.at("03-20").terms(catalog("price = 6", plan="minimum = 100"))


def test_any_price_may_be_added_for_unpriced_usage(lite):
    meter, old = (
        'aggregation = "sum"\nvalue = "units"\ndimensions = ["m"]',
        'where = { m = "a" }, price = 1',
    )
    lite.terms(catalog(old, meter=meter))
    lite.send(use(2, "03-10", m="a"), use(3, "03-10", m="b"))
    new = ' }, { meter = "units", model = "graduated", tiers = [{ flat = 9, price = 1 }]'
    lite.at("03-20").terms(catalog(old + new, meter=meter))
    assert totals(lite.close_on("04-02")) == ["14.00"]


def test_a_backdated_end_that_changes_no_charge_needs_no_mark(lite):
    lite.terms(catalog(plan='interval = "week"', subscription="start = 2026-03-02"))
    lite.send(use(10, "03-03"))
    lite.at("03-07").subscriptions.end("acme", at="2026-03-05")
    assert totals(lite.close_on("03-07")) == ["10.00"]


def test_adding_a_subscription_again_keeps_what_is_not_given(lite):
    lite.terms(catalog(subscription='start = 2026-03-10\nalign = "start"'))
    lite.subscriptions.add("acme", "basic", start="2026-03-10", discount="5%")
    assert [
        (subscription.align, subscription.discount) for subscription in lite.subscriptions.list()
    ] == [("start", 5)]


SERVED = catalog(
    subscription="start = 2027-01-01",
    more=GOLD + '\n[default_subscription]\nplan = "gold"\nstart = 2026-01-01\n',
)


def contract(start):
    return (
        SERVED
        + f'[customers.z]\nsubscriptions = [{{ plan = "basic", start = {start}, align = "start" }}]'
    )


@pytest.mark.parametrize("way", ["apply", "command", "table", "ended first"])
def test_the_default_bills_up_to_a_customers_own_subscription_however_it_is_added(
    lite, tmp_path, way
):
    lite.terms(SERVED)
    lite.send(use(10, "03-10", customer="z"))
    lite.at("03-20")
    if way == "command":
        lite.subscriptions.add("z", "basic", align="start")
    elif way == "table":
        lite.customers.import_file(
            write(tmp_path / "c.csv", "customer,plan,start,align\nz,basic,2026-03-20,start")
        )
    else:
        if way == "ended first":
            lite.subscriptions.end("z")
        lite.terms(contract("2026-03-20"))
    issued = lite.close_on("04-21").issued
    assert [(invoice.period_end, str(invoice.total)) for invoice in issued] == [
        (time("03-20"), "39.00"),
        (time("04-20"), "0.00"),
    ]


def test_the_default_goes_on_until_a_postponed_start(lite):
    lite.terms(SERVED)
    lite.send(use(10, "03-10", customer="z"))
    lite.close_on("04-02")
    for start in ("2026-04-15", "2026-04-25"):
        lite.terms(contract(start))
    assert [
        subscription.end for subscription in lite.subscriptions.list("z") if subscription.default
    ] == [time("04-25")]
