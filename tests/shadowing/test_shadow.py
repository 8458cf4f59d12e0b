import json

import pytest

from meterbook import FileOptions, InvalidFile, Refused
from scenario import catalog, time, use, write

PLAIN = "customer,period_start,total\n"
BOLT = '[[customers.bolt.subscriptions]]\nplan = "basic"\nstart = 2026-03-01\n'
BY_MODEL = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'
AT_STRIPE = 'external_ids = { stripe = "cus_1" }'
STRIPE = (
    "id,Amount Due,Currency,Customer,Date (UTC),Description,Number,Finalized At (UTC),"
    "Period Start (UTC),Period End (UTC),Subtotal,Tax,Total,Customer Email,Status\n"
)


@pytest.fixture
def shadow(lite, tmp_path):
    def run(text, name="theirs.csv", **options):
        return lite.shadow(write(tmp_path / name, text), FileOptions(**options))

    return run


def why(found):
    """Each difference, with each cause's amount and events, and anything that is unexplained."""
    return [
        (
            its.customer,
            str(its.difference),
            *((c.reason, str(c.amount), *(event.id for event in c.events)) for c in its.causes),
            *[f"{its.unexplained} unexplained"] * bool(its.unexplained),
        )
        for its in found.differences
    ]


def stripes(number, total, start="03-01", end="04-01", status="paid", customer="cus_1"):
    times = f"2026-{end} 01:00,2026-{start} 00:00,2026-{end} 00:00"
    return (
        f"in_{number},0,usd,{customer},2026-{end} 00:00,Thanks,A-{number},{times},"
        f"{total},0,{total},ap@acme.example,{status}\n"
    )


def march(shop, **terms):
    """100 units come in time, 7 half an hour after the month has ended, and 15 on 3 April."""
    shop.terms(catalog(**terms))
    shop.send(use(60, "03-10", id="a"), use(40, "03-20", id="b"))
    shop.at("04-01T00:30").send(use(7, "03-31", id="soon"))
    shop.at("04-03").send(use(15, "03-30", id="late"))
    return shop


def test_bills_that_agree_change_nothing(shop, tmp_path):
    before = march(shop).history()
    found = shop.shadow(write(tmp_path / "theirs.csv", PLAIN + "acme,2026-03-01,122.00"))
    assert (found.compared, found.agree, found.differences) == (1, 1, [])
    assert (shop.history(), shop.invoices.list()) == (before, [])


@pytest.mark.parametrize(
    ("total", "causes"),
    [
        (100, ("22.00", ("late", "22.00", "late", "soon"))),
        (107, ("15.00", ("late", "15.00", "late"))),
        (202, ("-80.00", ("repeated", "-80.00", "b"))),
        (187, ("-65.00", ("late", "15.00", "late"), ("repeated", "-80.00", "b"))),
        (97, ("25.00", ("late", "22.00", "late", "soon"), "3.00 unexplained")),
        (119, ("3.00", "3.00 unexplained")),
        (125, ("-3.00", "-3.00 unexplained")),
        ("122.01", ("-0.01", ("rounding", "-0.01"))),
    ],
)
def test_late_and_repeated_usage_is_found(shop, tmp_path, total, causes):
    march(shop).send(*[use(40, "03-20", id="b")] * 2)
    found = shop.shadow(write(tmp_path / "theirs.csv", f"{PLAIN}acme,2026-03-01,{total}"))
    assert why(found) == [("acme", *causes)]


def test_causes_are_priced_through_tiers_and_tax(lite, shadow):
    tiers = 'model = "graduated", tiers = [{ up_to = 110, price = 1 }, { price = "0.50" }]'
    march(lite, price=tiers, customer='tax = "10%"')
    assert why(shadow(PLAIN + "acme,2026-03,117.70")) == [
        ("acme", "9.90", ("late", "9.90", "late"))
    ]
    assert why(shadow(PLAIN + "acme,March 2026,116")) == [("acme", "11.60", ("tax", "11.60"))]
    assert why(shadow(PLAIN + "acme,2026-03,100"))[0][2:] == (
        ("late", "17.60", "late", "soon"),
        ("tax", "10.00"),
    )


def test_an_export_has_the_times_at_which_its_events_arrived(lite, shadow, tmp_path):
    lite.terms(catalog())
    rows = ["a,60,2026-03-10,2026-03-10", "b,9,2026-03-30,2026-04-02", "a,60,2026-03-10,2026-03-11"]
    text = "\n".join(["id,units,occurred_at,ingested_at", *rows])
    options = FileOptions(set={"customer": "acme", "type": "use"}, timezone="UTC")
    for _ in range(2):  # our own second import is no repeat to them
        lite.at("04-20").ingest(write(tmp_path / "usage.csv", text), options=options)
    (found,) = shadow(PLAIN + "acme,2026-03-01,120").differences
    late, repeated = found.causes
    assert (late.amount, late.events[0].ingested_at) == (9, time("04-02"))
    assert (repeated.amount, repeated.event_count, repeated.events[0].repeats) == (-60, 1, 1)


def test_a_repeat_that_says_something_else_counts_too(lite, shadow):
    march(lite).send(use(41, "03-20", id="b"))
    assert why(shadow(PLAIN + "acme,2026-03-01,163"))[0][2] == ("repeated", "-41.00", "b")


def test_usage_that_they_have_no_price_for(lite, shadow):
    lite.terms(catalog(meter=BY_MODEL, plan="fee = 49"))
    lite.send(use(60, "03-10", model="old"), use(8, "03-11", id="n", model="new"))
    (found,) = (result := shadow(PLAIN + "acme,2026-03-01,109")).differences
    assert why(result) == [("acme", "8.00", ("unpriced", "8.00", "n"))]
    assert found.causes[0].detail == "They have billed nothing for usage with model: new."
    assert why(shadow(PLAIN + "acme,2026-03-01,68")) == [("acme", "49.00", ("fee", "49.00"))]


def test_usage_that_we_have_no_price_for(lite, shadow):
    lite.terms(catalog('price = 1, where = { model = "old" }', meter=BY_MODEL))
    lite.send(use(60, "03-10", model="old"), use(8, "03-11", id="n", model="new"))
    lite.at("04-03")
    (found,) = (result := shadow(PLAIN + "acme,2026-03-01,80")).differences
    assert why(result) == [("acme", "-20.00", ("unpriced", "-20.00", "n"))]
    assert "8 of units with model: new. They seem to charge 2.5 each" in found.causes[0].detail
    assert (found.state, found.note[:36]) == ("estimate", "Our close is blocked: unpriced usage")


def test_events_that_no_meter_reads(lite, shadow):
    march(lite).send(use(None, "03-05", id="text", type="sms"))
    assert why(shadow(PLAIN + "acme,2026-03-01,125"))[0][2] == ("unpriced", "-3.00", "text")


@pytest.mark.parametrize(
    ("theirs", "differences"),
    [
        ({"03": 100, "04": 65}, []),  # they billed it in April too
        ({"03": 115, "04": 50}, []),
        ({"04": 65}, []),
        ({"04": 50}, []),
        ({"03": 100, "04": 50}, [("March 2026", "15.00")]),
        ({"03": 100}, [("March 2026", "15.00")]),
    ],
)
@pytest.mark.parametrize("april_is_issued", [True, False])
def test_late_usage_may_be_on_either_invoice(lite, shadow, theirs, differences, april_is_issued):
    lite.terms(catalog())
    lite.send(use(100, "03-10"))
    lite.close_on("04-02")
    lite.at("04-10").send(use(15, "03-30", id="late"), use(50, "04-10"))
    lite.close_on("05-02") if april_is_issued else lite.at("05-02")
    found = shadow(PLAIN + "".join(f"acme,2026-{k}-01,{total}\n" for k, total in theirs.items()))
    assert [(its.period, str(its.difference)) for its in found.differences] == differences
    assert why(found) == [("acme", "15.00", ("late", "15.00", "late"))] * len(differences)


def test_late_usage_that_is_held_for_review_still_counts(lite, shadow):
    lite.terms(catalog())
    lite.send(use(100, "03-10"))
    lite.close_on("04-02")
    lite.at("04-03").send(use(90, "03-30", id="late"))
    assert lite.close_on("04-04").held
    assert why(shadow(PLAIN + "acme,2026-03-01,100"))[0][2] == ("late", "90.00", "late")


def test_a_month_that_is_still_the_other_billers_is_estimated(lite, shadow):
    march(lite, subscription="start = 2026-01-01\nbill_from = 2026-05-01", plan="fee = 10")
    (found,) = shadow(PLAIN + "acme,2026-03-01,117").differences
    assert (found.state, found.ours, found.causes[0].amount) == ("estimate", 132, 15)


def test_a_reissue_counts_once_and_a_void_not_at_all(lite, shadow):
    march(lite).close_on("04-04")
    lite.terms(catalog(customer='name = "Acme"'))
    lite.reissue("INV-000001", "a new name")
    assert shadow(PLAIN + "acme,2026-03-01,122").agree == 1
    lite.void("INV-000002", "a gift")
    assert shadow(PLAIN + "acme,2026-03-01,122").differences[0].ours == 0


def test_bills_that_only_one_side_has_are_listed_by_size(lite, shadow):
    march(lite, more=BOLT).send(use(500, "03-10", customer="bolt"), use(5, "04-02"))
    found = shadow(PLAIN + "acme,2026-03-01,107\nacne,2026-03-01,30")
    sides = [(its.customer, its.ours, its.theirs) for its in found.differences]
    assert sides == [("bolt", 500, None), ("acne", None, 30), ("acme", 122, 107)]
    assert "did you mean 'acme'" in found.differences[1].note
    dollars = found.totals[0]
    assert (dollars.underbilled, dollars.overbilled) == (515, 30)
    assert dollars.by_cause == {"only_ours": 500, "only_theirs": -30, "late": 15}


def test_a_childs_events_explain_their_parents_bill(lite, shadow):
    march(lite, more='[customers.kid]\nparent = "acme"')
    lite.at("04-04").send(use(3, "03-12", id="kids", customer="kid"))
    assert why(shadow(PLAIN + "acme,2026-03-01,122"))[0][2] == ("late", "3.00", "kids")


def test_several_months_and_customers_each_have_their_own_cause(lite, shadow):
    march(lite, more=BOLT).send(use(5, "03-10", customer="bolt"), use(30, "04-02", id="twice"))
    lite.at("04-29").send(use(30, "04-02", id="twice"))
    lite.at("05-02")
    found = shadow(PLAIN + "acme,2026-03-01,107\nacme,2026-04-01,60\nbolt,2026-03-01,5")
    assert why(found) == [
        ("acme", "-30.00", ("repeated", "-30.00", "twice")),
        ("acme", "15.00", ("late", "15.00", "late")),
    ]


def test_stripes_export(lite, shadow):
    terms = {"plan": 'fee = 49\nfee_timing = "advance"', "customer": AT_STRIPE}
    march(lite.at("03-01"), **terms)
    rows = [
        stripes(1, "49.00", end="03-01"),
        stripes(2, "999.00", status="void"),
        *[stripes(3, "156.00")] * 2,
        stripes(4, "1.00", "04-01", "05-01", status="draft"),
    ]
    for text in (STRIPE + "".join(rows), STRIPE + rows[2]):
        (found,) = (result := shadow(text)).differences
        assert why(result) == [("acme", "15.00", ("late", "15.00", "late"))]
        assert (found.their_invoices, found.theirs) == (["A-3"], 156)
        assert found.causes[0].detail.endswith("arrived after 2026-04-01 01:00:00Z.")


def test_stripes_first_invoice_is_our_fee_in_advance(lite, shadow):
    lite.at("03-01").terms(catalog(plan='fee = 49\nfee_timing = "advance"', customer=AT_STRIPE))
    assert lite.invoice_on("03-01T01:00").total == 49
    lite.send(use(10, "03-10"))
    lite.close_on("04-02")
    both = stripes(1, "49.00", end="03-01") + stripes(2, "59.00")
    assert [shadow(STRIPE + rows).differences for rows in (both, stripes(2, "59.00"))] == [[], []]
    assert why(shadow(STRIPE + stripes(1, "40.00", end="03-01")))[0][1] == "9.00"


@pytest.mark.parametrize("bill_from", ["", "bill_from = 2026-04-01", "bill_from = 2026-06-01"])
def test_fees_in_advance_are_on_the_invoice_before_their_period(lite, shadow, bill_from):
    own = f"start = 2026-03-01\nend = 2026-05-01\n{bill_from}"
    terms = {"plan": 'fee = 100\nfee_timing = "advance"', "subscription": own}
    lite.at("03-01").terms(catalog(meter=BY_MODEL, customer=AT_STRIPE, **terms))
    lite.close_on("03-01T01:00")
    lite.send(use(30, "03-10", model="a"), use(70, "03-10", id="b", model="b"))
    lite.close_on("04-02")
    lite.send(use(5, "04-10"))
    lite.at("05-02")
    rows = [stripes(1, 100, end="03-01"), stripes(2, 200), stripes(3, 5, "04-01", "05-01")]
    assert shadow(STRIPE + "".join(rows)).differences == []
    assert shadow(PLAIN + "acme,2026-03,200\nacme,2026-04,105").differences == []
    assert why(shadow(PLAIN + "acme,2026-03,130")) == [
        ("acme", "70.00", ("unpriced", "70.00", "b"))
    ]
    assert shadow(PLAIN + "acme,2026-03,100").differences[0].difference == 100


def test_an_estimate_takes_their_word_for_prepaid_credit(lite, shadow):
    march(lite, subscription="start = 2026-03-01\nbill_from = 2026-05-01")
    text = "customer,period_start,line,amount\nacme,2026-03,units,107\nacme,2026-03,Credit used,-50"
    assert why(shadow(text)) == [("acme", "15.00", ("late", "15.00", "late"))]


def test_history_that_was_loaded_afterwards_is_not_late(lite, shadow):
    lite.terms(catalog())
    lite.at("04-20").send(use(60, "03-10"), use(40, "03-11"))
    text = "customer,period_start,total,issued_at\nacme,2026-03,80,2026-04-01T01:00:00Z"
    assert why(shadow(text)) == [("acme", "20.00", "20.00 unexplained")]


def test_lines_are_paired_by_price_and_with_tax(lite, shadow):
    prices = 'price = 1, where = { model = "old" } }, { meter = "units", price = 2'
    lite.terms(catalog(prices, meter=BY_MODEL, customer='tax = "10%"'))
    lite.send(use(60, "03-10", model="old"), use(10, "03-11", model="new"))
    rows = ["Units old,60", "Units new,30", "Sales tax,9"]
    text = "customer,period_start,line,amount" + "".join(f"\nacme,2026-03,{row}" for row in rows)
    (found,) = shadow(text).differences
    assert sorted((line.ours, line.theirs) for line in found.lines) == [(8, 9), (20, 30), (60, 60)]


def test_one_customer_can_be_compared_by_any_id(lite, tmp_path):
    march(lite, customer=AT_STRIPE, more=BOLT)
    file = write(tmp_path / "theirs.csv", PLAIN + "acme,2026-03,122\nzed,2026-03,1")
    assert lite.shadow(file, customers=["cus_1"]).compared == 1
    with pytest.raises(Refused, match="has no invoice for bolt"):
        lite.shadow(file, customers=["bolt"])


def test_stripes_customers_are_also_known_by_email(lite, shadow):
    march(lite, customer='email = "AP@acme.example"')
    sum_row = 'Total,,,,,,,,,,,,"122,00",,'
    assert shadow(STRIPE + stripes(1, '"122,00"', customer="cus_9") + sum_row).agree == 1


def test_a_list_from_stripes_api(lite, shadow):
    march(lite, customer=AT_STRIPE, currency="JPY")
    line = {"description": "107 \u00d7 Units (at \u00a51 / month)", "quantity": 107, "amount": 107}
    invoice = {"object": "invoice", "id": "in_1", "customer": "cus_1", "currency": "jpy"}
    invoice |= {"total": 107, "status": "paid", "lines": {"object": "list", "data": [line]}}
    invoice |= {"period_start": 1772323200, "period_end": 1775001600}
    text = json.dumps({"object": "list", "data": [invoice], "has_more": False}, indent=2)
    (found,) = shadow(text, "invoices.json").differences
    assert (found.causes[0].amount, [(n.line, n.ours, n.theirs) for n in found.lines]) == (
        15,
        [("units", 122, 107)],
    )


@pytest.mark.parametrize(
    "text",
    [
        "customer,period_start,total,meter,quantity,amount\n"
        "acme,2026-03-01,156,units,107,107\nacme,2026-03-01,156,fee,,49",
        "customer,period_start,total,meter,quantity,amount\n"
        "acme,2026-03-01,156,,,\nacme,2026-03-01,,units,107,107\nacme,2026-03-01,,fee,,49",
        "customer,period_start,line,quantity,amount\n"
        "acme,2026-03-01,units,107,107\nacme,2026-03-01,fee,,49\nacme,2026-03-01,Total,,156",
        "customer;period_start;description;quantity;amount\n"
        "acme;01.03.2026;Units;107;107,00 $\nacme;01.03.2026;Monthly fee;;49,00 $\nTotal;;;;156,00",
        '{"customer": "acme", "period_start": "2026-03-01T00:00:00Z", "total": "156.00", "lines":'
        ' [{"meter": "units", "quantity": 107, "amount": 107}, {"meter": "fee", "amount": 49}]}',
    ],
)
def test_their_lines_are_set_beside_ours(lite, shadow, text):
    march(lite, plan="fee = 49")
    (found,) = shadow(text, "theirs").differences
    lines = [(n.line, n.our_quantity, n.their_quantity, n.ours, n.theirs) for n in found.lines]
    assert (found.theirs, lines) == (
        156,
        [("fee", None, None, 49, 49), ("units", 122, 107, 122, 107)],
    )


def test_lines_that_offset_one_another_differ(lite, shadow):
    march(lite, plan="fee = 49")
    text = "customer,period_start,meter,amount\nacme,2026-03-01,units,121\nacme,2026-03-01,fee,50"
    assert why(shadow(text)) == [("acme", "0.00")]


def test_a_date_is_on_the_customers_clock(lite, shadow):
    march(lite, customer='timezone = "America/New_York"')
    assert shadow(PLAIN + "acme,2026-03-01,122").agree == 1
    (found,) = shadow(PLAIN + "acme,2026-03-01T00:00:00Z,130").differences
    assert (found.period, found.note) == ("March 2026", "Their period starts 5h earlier than ours.")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (PLAIN, "has no invoice"),
        ("customer,month,total\nacme,2026-03,1", "name it with --map period_start=COLUMN"),
        (PLAIN + "acme,2026-03-01,\nacme,2026-04-01,5", "row 2: has no total"),
        (PLAIN + ",2026-03-01,5", "row 2: has no customer"),
        (PLAIN + "acme,soon,5", "row 2: period_start: 'soon' is not a date"),
        (PLAIN + "acme,03/01/2026,5", "--date-order"),
        (PLAIN + "acme,2026-03-01,1.200", "--decimal"),
        (PLAIN + "acme,2026-03-01,1,200.00", "row 2: has 4 cells"),
        (f"invoice,{PLAIN}7,acme,2026-03-01,5\n7,acme,2026-03-01,6", "row 3: gives the invoice"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(lite, shadow, text, problem):
    with pytest.raises(InvalidFile, match=problem):
        shadow(text)


def test_the_command_exits_with_1_if_any_differ(lite, cli):
    march(lite)
    cli.at("04-03").env["METERBOOK_BOOKS"] = lite.location
    same, other = (write(f"{n}.csv", f"{PLAIN}acme,2026-03-01,{n}") for n in (122, 107))
    assert cli(f"shadow {same}").stdout == "Compared 1 bill: all agree.\n"
    assert "+15.00 late: They have missed 1 event" in cli(f"shadow {other}", 1).stdout
    assert (
        cli.json(f"shadow {other}", 1)["differences"][0]["causes"][0]["events"][0]["id"] == "late"
    )
    header, row = cli(f"shadow {other} --csv", 1).stdout.splitlines()
    assert header.startswith("customer,period_start,currency,ours,theirs,difference,late,repeated")
    assert row.startswith("acme,2026-03-01T00:00:00Z,USD,122.00,107.00,15.00,15.00,,,0.00,")
