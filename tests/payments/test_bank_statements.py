"""Importing a bank's statement. INV-000001 to INV-000003 are acme's 100, 200 and 1,234.56."""

import re
import threading
from decimal import Decimal
from pathlib import Path

import pytest
from openpyxl import Workbook

from meterbook import FileOptions, InvalidFile, Refused
from meterbook.payments import importing
from scenario import Shop, catalog, time, told, write

PLAIN = "invoice,amount,reference\n"
BANK = "Date,Description,Amount,Transaction ID\n"
NO_IDS = "Date,Description,Amount\n"
LABELS = "Date,Description,Reference,Amount\n"
OTHER = '[customers.rival]\nsubscriptions = [{ plan = "basic", start = 2026-03-01 }]'


def with_invoices(shop, currency="EUR", more=""):
    shop.terms(catalog(currency=currency, more=OTHER + "\n" + more))
    for amount in ("100", "200", "1234.56"):
        shop.at("03-05").one_offs.charge("acme", amount, "work", now=True)
    return shop.at("04-30T12:00")


@pytest.fixture
def books(lite, cli):
    cli.at("04-30T12:00").env["METERBOOK_BOOKS"] = lite.location
    return with_invoices(lite)


def load(books, text, dry_run=False, **options):
    path = write("statement.csv", text)
    return books.payments.import_file(path, FileOptions(**options), dry_run=dry_run)


def outcomes(result):
    return [row.outcome.replace("needs_a_", "") for row in result.rows]


def cash(books):
    return [(int(its.invoice[-3:]), str(its.amount)) for its in books.payments.list()]


def test_a_plain_file_is_recorded_once_and_as_add_would(shop, cli):
    books = with_invoices(shop)
    text = "invoice,amount,reference,date,currency\nINV-000001,100,TX-1,2026-04-10,EUR\n"
    text += "2,50.5,TX-1,,\ninv-3,1300,TX-2,2026-04-11,eur\n"
    planned = load(books, text, dry_run=True)
    assert cash(books) == []
    done = load(books, text)
    assert (done.rows, done.totals) == (planned.rows, {"EUR": Decimal("1450.50")})
    assert cash(books) == [(1, "100.00"), (2, "50.50"), (3, "1300.00")]
    assert books.payments.list()[0].paid_at == time("04-10")
    assert [str(its.open) for its in books.receivables()] == ["149.50", "-65.44"]
    head = books.history()[-1]
    assert outcomes(load(books, text)) == ["repeat"] * 3
    assert books.payments.add("INV-000002", "50.50", "TX-1").is_repeat
    assert books.history()[-1] == head
    assert books.verify().mismatches == []
    assert not books.reconcile().diffs


STATEMENTS = {
    "german": """"Kontonummer:";"DE02120300000000202051 / Girokonto";
"Kontostand vom 30.04.2026:";"9.876,54 EUR";

Buchungstag;Wertstellung;Auftraggeber;Verwendungszweck;Saldo;Waehrung;Betrag;Währung;
10.04.26;11.04.26;Acme;"SVWZ+Rechnung inv 000003 vom 05.03.2026";9.000,00;EUR;1.234,56;EUR;
12.04.26;12.04.26;Vermieter;Miete;8.100,00;EUR;-900,00;EUR;
Kontostand;30.04.2026;;;8.100,00;EUR
""",
    "indicator": """Buchungstag;Verwendungszweck;Umsatz (EUR);Soll/Haben
10.04.2026;INV-3;1.234,56;H
12.04.2026;Miete;900,00;S
""",
    "suffix": "Datum;Verwendungszweck;Betrag\n10.04.2026;INV3;1.234,56 H\n12.04.2026;x;9,00 S\n",
    "french": """Compte courant;Devise : EUR
Date opération;Libellé;Débit euros;Crédit euros
10/04/2026;VIR SEPA ACME facture n° 000003;;1\u202f234,56 €
22/04/2026;PRLV EDF;45,10;
;Total;45,10;1 234,56
""",
    "spanish": """Fecha operación\tFecha valor\tConcepto\tImporte\tDivisa\tSaldo
10/04/2026\t10/04/2026\tTRANSF. FRA. INV/000003\t1.234,56\tEUR\t2.000,00
13/04/2026\t13/04/2026\tRECIBO LUZ\t\u221260,00\tEUR\t1.940,00
""",
    "american": """Account,Type,Date,Currency
12345,Checking,04/30/2026,EUR

Posting Date,Description,Amount,Balance
04/01/2026,Beginning balance as of 04/01/2026,,"1,000.00"
04/10/2026,"ACH ACME, INC. Inv #3","€1,234.56","2,234.56",
04/13/2026,Rent,(€900.00),"1,334.56",
""",
    "unsigned": "Date,Type,Memo,Amount\n10 Apr 2026,Credit,INV-3,1234.56\n11 Apr 2026,Debit,x,9\n",
    "in and out": """Date,Details,Paid out,Paid in,Status
2026-04-10,INV-0000 03,0.00,"1,234.56",Completed
2026-04-12,Rent,-900.00,-,Completed
""",
}


@pytest.mark.parametrize("text", STATEMENTS.values(), ids=STATEMENTS)
def test_banks_statements(books, text):
    assert outcomes(load(books, text)) == ["recorded", "skipped"]
    assert (cash(books), books.payments.list()[0].paid_at) == ([(3, "1234.56")], time("04-10"))
    assert outcomes(load(books, text)) == ["repeat", "skipped"]


def test_a_spreadsheet_is_known_again_as_its_csv(books):
    book = Workbook()
    book.active.append(["April"])
    book.active.append(["Date", "Description", "Amount"])
    book.active.append([time("04-10").date(), "inv  3", 1234.5600000000002])
    book.save("april.xlsx")
    assert outcomes(books.payments.import_file("april.xlsx")) == ["recorded"]
    assert outcomes(load(books, NO_IDS + '4/10/2026,INV 3,"1,234.56"', date_order="mdy")) == [
        "repeat"
    ]


def test_options_name_the_columns(books, cli):
    Path("nl.csv").write_text("Dag;Één;Twee;Som;Nr\n03/04/2026;café;INV-3;1.200;77\n", "cp1252")
    named = "--map date=Dag --map text=Één+Twee --map amount=Som --map reference=Nr"
    line = f"payments import nl.csv {named}"
    for option in ("--encoding cp1252", "--decimal ,", "--date-order dmy"):
        assert option in cli(line, 2).stderr
        line += f" {option}"
    assert "1,200.00 of INV-000003 (34.56 open)" in cli(line).stdout
    assert [(its.reference, its.paid_at) for its in books.payments.list()] == [
        ("77", time("04-03"))
    ]
    cli("payments import - --header date,amount,text", stdin="2026-04-10,100.00,INV-1\n")
    assert cash(books)[-1] == (1, "100.00")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "INV-1,5,a\nINV-3,1.200,b", "row 3: amount: '1.200' could have decimals"),
        (PLAIN + 'INV-1,5.50,a\nINV-2,"5,50",b', "is not written like"),
        (BANK + "03/04/2026,INV-1,5,a", "day or the month first"),
        ("Text,Amount,Betrag\nINV-1,5,6", "could each be the amount"),
        ("Date,Text,Worth\n2026-04-10,INV-1,5", "--map amount=COLUMN"),
        ("2026-04-10,INV-1,5", "--header"),
        (BANK + "2026-04-10,INV-1,5,a\nAmount,Date,Text,Name\n", "another header"),
        (BANK + '2026-04-10,INV-1,5,a\n2026-04-10,"INV-2,5,b\n2026-04-10,INV-3,5,c', "a quote"),
        ("", "is empty"),
    ],
)
def test_an_ambiguous_file_records_nothing(books, text, message):
    with pytest.raises(InvalidFile, match=message):
        load(books, text)
    assert cash(books) == []


def test_a_statement_must_say_its_currency_where_the_books_have_several(books):
    books.one_offs.charge("rival", "10", "work", now=True, currency="USD")
    text = BANK + "2026-04-10,INV-1,100,a\n2026-04-10,INV-4,10,b"
    with pytest.raises(InvalidFile, match="EUR or USD"):
        load(books, text)
    with pytest.raises(Refused, match="not a currency"):
        load(books, text, set={"currency": "EURO$"})
    assert outcomes(load(books, text, set={"currency": "EUR"})) == ["recorded", "person"]
    books.payments.add("INV-000004", "10.80", "b")  # what the euros were worth
    assert outcomes(load(books, text, set={"currency": "EUR"})) == ["repeat", "repeat"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("2026-04-10,thanks,200,a", "the amount equals what is open of INV-000002 (acme)"),
        ("2026-04-10,Solde,7,", "it names no invoice"),
        ("2026-04-10,invoice 2,7,a", "it may mean INV-000002"),
        ("2026-04-10,INV-1 INV-99,100,a", "there is no invoice 'INV-99'"),
        ("2026-04-10,INV-1,$100,a", "but INV-000001 is in EUR"),
        ("2026-04-10,INV-1,100 GBP,a", "it is in GBP"),
        ("2026-04-10,INV-1,10.0051,a", "more decimal places"),
        ("2026-04-10,INV-1,1O0,a", "is not an amount"),
        ("2026-04-10,INV-1,-5 CR,a", "is not an amount"),
        ("2026-04-10,INV-1,1,200.00,a", "has 5 cells"),
        ("2026-04-10;INV-1;100;a", "names INV-000001"),
        ("2026-04-10,INV-1,100,1.23457E+15", "has rounded"),
        ("2026-06-10,INV-1,100,a", "in the future"),
        ("2026-04-31,INV-1,100,a", "is not a date"),
        ("2026-04-10,INV-1,-100,a", "money went out"),
        ("2026-04-10,INV-1,,a", "has no amount"),
        ("2026-04-10,INV-1 to INV-3,300,a", "a range"),
        ("2026-04-10,INV-000001/2,300,a", "may also be for INV-000002"),
        (",INV-1,100,", "neither a reference nor a date"),
    ],
)
def test_a_row_in_doubt_is_listed_and_the_others_are_recorded(books, cli, row, reason):
    write("s.csv", f"{BANK}{row}\n2026-04-11,INV-3,1.00,z\n")
    unclear, _ = cli.json("payments import s.csv", 1)["rows"]
    assert (unclear["row"], unclear["outcome"]) == (2, "needs_a_person")
    assert reason in unclear["reason"]
    assert reason in cli("payments import s.csv", 1).stdout
    assert cash(books) == [(3, "1.00")]


def test_a_return_that_has_only_the_id_of_its_payment_needs_a_person(books):
    load(books, BANK + "2026-04-10,INV-1,100,a")
    text = BANK + "2026-04-10,our fee,-0.35,a\n2026-04-14,returned,-100,a"
    result = load(books, text)
    assert outcomes(result) == ["skipped", "person"]
    assert "payments fail --invoice INV-000001 --reference a" in result.rows[1].reason
    books.payments.fail("INV-000001", "a")
    assert outcomes(load(books, text)) == ["skipped", "skipped"]


def test_a_row_is_divided_in_order_and_stays_so(books):
    books.payments.add("INV-000002", "150", "cheque")
    text = BANK + '2026-04-10,"inv 2, INV-000001 and 000003",170,TX-1\n'
    load(books, text)
    assert cash(books)[1:] == [(2, "50.00"), (1, "100.00"), (3, "20.00")]
    books.payments.reverse(1, "bounced")
    books.payments.reverse(3, "not ours")
    books.payments.add("INV-000003", None, "rest")
    before = cash(books)
    assert (outcomes(load(books, text)), cash(books)) == (["repeat"], before)


def test_a_surplus_goes_to_the_last_invoice_unless_it_could_be_anothers(books):
    books.one_offs.charge("rival", "10", "work", now=True)
    text = BANK + "2026-04-10,INV-3 INV-4,2000,a\n2026-04-10,INV-1 INV-2 INV-1,310,b"
    assert outcomes(load(books, text)) == ["person", "recorded"]
    assert cash(books) == [(1, "100.00"), (2, "210.00")]


def test_reissued_void_and_written_off_invoices(books):
    books.customers.change("acme", name="Acme Ltd")
    books.reissue("INV-000001", "name")
    books.void("INV-000002", "mistake")
    books.write_off("INV-000003", "gone")
    text = BANK + "2026-04-10,INV-1 (now INV-4) less CN-1,100,a\n2026-04-10,INV-2,200,b\n"
    text += "2026-04-10,INV-3,1000,c\n2026-04-11,INV-3,234.56,d\n"
    planned = load(books, text, dry_run=True)
    assert load(books, text).rows == planned.rows
    assert outcomes(planned) == ["recorded", "person", "recorded", "recorded"]
    assert cash(books) == [(4, "100.00"), (3, "1000.00"), (3, "234.56")]
    assert books.invoices.related("INV-000003").receivable.state == "paid"
    assert books.receivables() == []
    assert not books.reconcile().diffs


def test_identical_rows_both_count_and_an_overlap_does_not(books):
    twin, later = "2026-04-10,INV-2,50\n", "2026-04-11,INV-2,50\n"
    assert outcomes(load(books, NO_IDS + twin)) == ["recorded"]
    assert outcomes(load(books, NO_IDS + twin * 2)) == ["repeat", "recorded"]
    assert outcomes(load(books, NO_IDS + later)) == ["recorded"]
    assert outcomes(load(books, NO_IDS + later + twin * 2)) == ["repeat"] * 3
    assert outcomes(load(books, NO_IDS + later + NO_IDS + later)) == ["repeat", "person"]
    with_ids = BANK + "".join(f"2026-04-12,INV-1,100,{key}\n" for key in "aba")
    assert outcomes(load(books, with_ids)) == ["recorded", "recorded", "repeat"]


def test_another_export_of_the_same_transfer_is_not_counted_twice(books):
    load(books, NO_IDS + "2026-04-10,INV-1 INV-2,150\n")
    assert outcomes(load(books, NO_IDS + "2026-04-10,ACME INV-1 INV-2,150\n")) == ["person"]
    assert outcomes(load(books, BANK + "2026-04-10,INV-1 INV-2,150,TX-1\n")) == ["person"]
    load(books, BANK + "2026-04-12,INV-3,5,00077\n")
    assert outcomes(load(books, BANK + "2026-04-12,INV-3,5,77\n")) == ["repeat"]


def test_what_a_person_typed_is_not_recorded_again(books):
    books.payments.add("INV-000001", "100", "TX-1")
    books.payments.add("INV-000002", "20", "TX-2")
    books.payments.add("INV-000003", "30", "by phone")
    text = BANK + "2026-04-10,INV-1 INV-2,100,TX-1\n2026-04-10,no idea,20,TX-2\n"
    assert outcomes(load(books, text)) == ["repeat", "repeat"]
    assert outcomes(load(books, BANK + "2026-04-10,INV-3,20,TX-2")) == ["repeat"]
    assert outcomes(load(books, BANK + "2026-04-10,INV-2,25,TX-2")) == ["person"]
    assert outcomes(load(books, LABELS + "2026-04-10,INV-1,TX-1,100")) == ["repeat"]
    assert outcomes(load(books, NO_IDS + "2026-04-10,INV-3,30")) == ["person"]
    assert len(cash(books)) == 3


def test_a_listed_row_is_settled_under_its_reference(books):
    text = NO_IDS + "2026-04-10,thanks,70\n2026-04-11,INV-2,200\n2026-04-12,Refund INV-2,-15\n"
    text += "2026-04-13,INV-1,100\n2026-04-29,Returned INV-1,-100\n"
    unknown, _, refund, paid, _ = (first := load(books, text)).rows
    assert first.needs_a_person == 3
    books.payments.add("INV-000003", "70", unknown.reference)
    books.payments.refund("INV-000002", "15", refund.reference)
    books.payments.fail("INV-000001", paid.reference)
    assert outcomes(load(books, text)) == ["repeat"] * 5


def test_a_reference_that_a_payer_uses_again_loses_no_payment(books):
    assert outcomes(load(books, LABELS + "2026-04-10,INV-1,C-1001,50")) == ["recorded"]
    assert outcomes(load(books, LABELS + "2026-04-11,INV-2,C-1001,50")) == ["recorded"]
    assert outcomes(load(books, LABELS + "2026-04-12,INV-1,C-1001,50")) == ["person"]
    assert outcomes(load(books, LABELS + "2026-04-13,hello,C-1001,100")) == ["person"]
    assert outcomes(load(books, LABELS + "2026-04-14,Acme,INV-3,50\n" * 2)) == ["recorded"] * 2
    text = "invoice,amount,reference,date\nINV-3,5,wire,2026-04-01\nINV-3,5,wire,2026-04-02\n"
    assert outcomes(load(books, text)) == ["recorded", "person"]


@pytest.mark.parametrize("prefix", ["26/", "", "2026", "R", "A.B#"])
def test_a_number_in_any_series_is_found_as_it_was_issued(lite, cli, prefix):
    series = f'[numbering]\ninvoice = {{ prefix = "{prefix}", digits = 1, first = 1 }}\n'
    books = with_invoices(lite, more=series + f'credit_note = {{ prefix = "CN-{prefix}" }}')
    for _ in range(7):  # so that 1 could be 10 cut short
        books.one_offs.charge("acme", "1", "work", now=True)
    books.one_offs.credit("acme", "5", "goodwill", now=True)
    assert outcomes(load(books, f"{PLAIN}{prefix}1,50,balance")) == ["recorded"]
    load(books, f"{BANK}2026-04-10,Invoice {prefix}2 less CN-{prefix}000001,250,a")
    assert [(its.invoice, str(its.amount)) for its in books.payments.list()] == [
        (f"{prefix}1", "50.00"),
        (f"{prefix}2", "250.00"),
    ]


def test_only_what_the_bank_has_booked_counts(books):
    text = "Date,Text,Amount,State\n,INV-1,100,PENDING\n2026-04-10,INV-2,200,Declined\n"
    assert outcomes(load(books, text)) == ["skipped", "skipped"]


def test_a_statement_from_before_a_catch_up_is_not_counted_again(books):
    books.payments.catch_up("2026-04-15", "paid before we kept track")
    assert outcomes(load(books, BANK + "2026-04-10,INV-1,100,a")) == ["person"]


def test_an_import_announces_a_paid_invoice_once(books):
    books.webhooks.add("http://127.0.0.1:1/hooks")
    load(books, PLAIN + "INV-1,60,a\nINV-1,40,b\nINV-2,1,c")
    assert [data["number"] for topic, data in told(books) if topic == "invoice.paid"] == [
        "INV-000001"
    ]


def test_two_imports_at_once_record_each_row_once(shop, cli, monkeypatch):
    monkeypatch.setattr(importing, "_ROWS_AT_ONCE", 3)
    books = with_invoices(shop)
    path = write("s.csv", NO_IDS + "2026-04-10,INV-1 INV-2,7\n" * 30)
    with Shop(books.location) as other:
        thread = threading.Thread(target=other.at("04-30").payments.import_file, args=[path])
        thread.start()
        result = books.payments.import_file(path)
        thread.join()
    assert result.recorded + result.repeats == 30
    assert [str(its.open) for its in books.receivables()] == ["90.00", "1234.56"]


@pytest.mark.parametrize(
    ("headers", "cells"),
    [
        ("Payment currency", "{}"),
        ("Account currency", "{}"),
        ("Kontowährung", "{}"),
        ("Munt", "{}"),
        ("Balance", "5.00 {}"),
        ("Currency,Account currency", "EUR,{}"),
        ("Orig currency,Orig amount,Payment currency,Fee currency", "GBP,18.00,{},GBP"),
    ],
)
def test_a_currency_under_any_header_must_be_the_invoices(books, headers, cells):
    text = f"Date,Description,{headers},Amount\n2026-04-15,INV-1,{cells.format('USD')},21.00\n"
    (row,) = load(books, text).rows
    assert (row.outcome, "USD" in row.reason, cash(books)) == ("needs_a_person", True, [])
    books.payments.add("INV-000001", "19.40", row.reference)
    assert outcomes(load(books, text)) == ["repeat"]
    load(books, text.replace("USD", "EUR").replace("INV-1", "INV-2"))
    assert cash(books) == [(1, "19.40"), (2, "21.00")]


def test_other_places_that_name_a_currency(books):
    row = "2026-04-15,INV-1,21.00"
    for text, options in [
        (f"Account currency:,USD\n\n{NO_IDS}{row}", {}),
        (f"Date,Description,Amount,Payment currency\n{row},US Dollar", {}),
        (f"Date,Description,Net USD received\n{row}", {"map": {"amount": "Net USD received"}}),
    ]:
        assert outcomes(load(books, text, **options)) == ["person"]
    text = f"Date,Description,Amount,Sent currency,Account currency\n{row},USD,EUR"
    load(books, text, map={"currency": "Account currency"})
    assert cash(books) == [(1, "21.00")]


def commands(cli, text):
    write("s.csv", text)
    return re.findall(r"run `meterbook (.+?)`", cli("payments import s.csv", 1).stdout)


def test_a_return_names_the_command_that_takes_the_payment_back(books, cli):
    text = BANK + "2026-04-10,INV-1,100.00,in 1\n2026-04-14,Return INV-1,-103.00,out-1\n"
    fail, refund = commands(cli, text)
    assert fail == "payments fail --invoice INV-000001 --reference 'in 1' --date 2026-04-14"
    assert "refund --invoice INV-000001 --reference out-1 --amount 103" in refund
    cli(fail)
    assert cash(books) == [(1, "100.00"), (1, "-100.00")]
    assert commands(cli, text) == []
    assert "nothing more to record" in load(books, text).rows[1].reason


def test_a_return_names_each_invoice_of_its_payment_and_a_refund_its_own_reference(books, cli):
    load(books, BANK + "2026-04-10,INV-1 INV-2,300.00,a\n2026-04-10,INV-3,1234.56,b\n")
    text = BANK + "2026-04-14,INV-1 INV-2,-300.00,c\n2026-04-14,INV-3,-1000.50,d\n"
    both, one = (re.findall(r"`meterbook (.+?)`", its.reason) for its in load(books, text).rows)
    for command in (*both[:2], one[1]):
        cli(command)
    assert cash(books)[3:] == [(1, "-100.00"), (2, "-200.00"), (3, "-1000.50")]
