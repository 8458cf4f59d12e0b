import pytest

from meterbook import FileOptions, InvalidFile, InvalidTerms
from scenario import catalog, time, totals, use, write

TWO = catalog(
    customer='external_ids = { stripe = "cus_1" }\ntimezone = "Europe/Berlin"',
    more='[[customers.bolt.subscriptions]]\nplan = "basic"\nstart = 2026-03-01',
)


@pytest.fixture
def imported(lite, tmp_path):
    lite.terms(TWO)

    def run(text, origin="carried_over", name="grants.csv", **how):
        return lite.at("03-01").import_grants(
            write(tmp_path / name, text), "r", origin=origin, **how
        )

    return run


def left(shop):
    return [(its.customer, str(its.left)) for its in shop.balances()]


def test_opening_balances_pay_for_usage_and_have_no_invoice(shop, tmp_path):
    shop.terms(TWO)
    text = 'Customer,Name,Balance,Expires\ncus_1,Acme,"$1,200.50",2026-07-01\n'
    text += "bolt,Bolt,30,\nbolt,Bolt,0,\nTotal,,1230.50,"
    done = shop.at("03-01").import_grants(
        write(tmp_path / "a.csv", text), "r", origin="carried_over"
    )
    assert ([*map(str, done.totals.values())], done.empty, shop.invoices.list()) == (
        ["1230.50"],
        1,
        [],
    )
    assert done.added[0].expires == time("06-30T22:00")
    shop.send(use(100, "03-10"), use(100, "03-10", customer="bolt"))
    assert totals(shop.close_on("04-02")) == ["0.00", "70.00"]
    assert shop.reconcile().diffs == []


def test_a_row_is_imported_once_however_it_is_spelled(imported, lite):
    assert len(imported("customer,amount\nacme,10\nacme,20", dry_run=True).added) == 2
    assert left(lite) == []
    imported("customer,amount\nacme,10\nacme,20")
    again = imported("amount;customer\n10,00;cus_1\n5,50;bolt\n20,00;acme")
    assert (again.repeats, left(lite)) == (
        2,
        [("acme", "10.00"), ("acme", "20.00"), ("bolt", "5.50")],
    )


def test_a_newer_export_does_not_double_a_balance(imported, lite):
    imported("customer,amount\nacme,100")
    for newer in ("customer,amount\nacme,80", "customer,amount,id\nacme,100,credgr_1"):
        with pytest.raises(InvalidTerms, match="row 2: acme has already carried over grant 1"):
            imported(newer)
    imported("customer,amount,id,created\nbolt,5,credgr_2,today")
    imported("customer,amount,id\nbolt,5,credgr_3")
    with pytest.raises(InvalidTerms, match="its reference was imported with other terms"):
        imported("customer,amount,id\nbolt,6,credgr_2")
    assert left(lite) == [("acme", "100.00"), ("bolt", "5.00"), ("bolt", "5.00")]


def test_a_fee_that_the_other_biller_has_taken_is_carried_over(lite, tmp_path):
    terms = {"plan": 'fee = 100\nfee_timing = "advance"', "customer": 'tax = "10%"'}
    lite.at("05-02").terms(
        catalog(subscription="start = 2026-01-01\nbill_from = 2026-05-01", **terms)
    )
    lite.import_grants(
        write(tmp_path / "a.csv", "customer,amount\nacme,100"), "r", origin="carried_over"
    )
    assert totals(lite.close_on("05-02")) == ["0.00"]
    lite.send(use(500, "05-10"))
    assert totals(lite.close_on("06-02")) == ["660.00"]


def test_rows_may_say_where_they_come_from(imported, lite):
    text = "customer,amount,free,carried_over,meter\nacme,1,true,,units\nacme,2,No,Yes,\nbolt,3,,,"
    with pytest.raises(InvalidTerms, match="row 4: say whether it was paid for elsewhere"):
        imported(text, origin=None)
    added = imported(text, origin="sold").added
    assert [(its.free, its.carried_over, its.invoice) for its in added] == [
        (True, False, None),
        (False, True, None),
        (False, False, "INV-000001"),
    ]
    assert added[0].scope.meters == ("units",)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("acne,5,", "row 3: there is no customer 'acne'; did you mean 'acme'"),
        ("bolt,-5,", "row 3: the amount is negative"),
        ("bolt,five,", "row 3: amount: 'five' is not an amount"),
        ("bolt,1.200,", "could have decimals or thousands"),
        ("bolt,5,2026-01-01", "row 3: it would cover no period"),
        ("bolt,5 kr,", "row 3: its sign is not that of USD"),
        ("acme,10.00,", "row 3: an earlier row of acme has the same"),
        ("bolt,5 EUR,", "row 3: bolt has no subscription in EUR"),
        (",10,", "row 3: a customer is required"),
        ("bolt,,", "row 3: has no amount"),
    ],
)
def test_one_bad_row_stops_them_all(imported, lite, row, problem):
    with pytest.raises((InvalidTerms, InvalidFile), match=problem):
        imported(f"customer,amount,expires\nacme,10,\n{row}")
    assert left(lite) == []


def test_a_column_that_may_be_a_limit_is_not_passed_over(imported):
    with pytest.raises(InvalidFile, match="unknown column 'expirs'; did you mean 'expires'"):
        imported(text := "customer,amount,expirs\nacme,10,2026-07-01")
    assert imported(text, options=FileOptions(map={"expires": "expirs"})).added[0].expires


def test_the_command(lite, cli):
    lite.terms(TWO)
    cli.at("03-01").env["METERBOOK_BOOKS"] = lite.location
    write("grants.jsonl", [{"customer": "acme", "amount": 12.5}])
    line = "prepaid import grants.jsonl --free"
    assert cli(line).stdout == "Added 1 grant, of 12.50 USD.\n"
    assert cli(line).stdout == "Added 0 grants. Already imported: 1 row.\n"
