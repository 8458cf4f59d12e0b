import pytest

from meterbook.payments.remittance import RemittanceReader, Series


def sure(text, *series):
    reader = RemittanceReader(series or [Series("INV-", 6, 500)])
    found = (its for its in reader.mentions(text, 2026) if its.is_sure and not its.may_be_cut)
    return [serial for its in found for _, serial in its.readings]


@pytest.mark.parametrize(
    "text",
    [
        *("INV-000042", "inv 000042", "INV-42", "Inv42", "INV. No. 42", "inv#0042 thanks"),
        *(
            "EREF+INV-000042+x",
            "/ROC/INV\u2011000042/",
            "INV-0000 42",
            "IN V-000042",
            "INV 000 042",
        ),
        *("Invoice 000042", "Rechnung Nr. 000042", "RechnungINV-000042", "facture nº 000042"),
        *("INV-000042 100.00", "INV-42 2026-04-10", "INV-000042,100.00", "paid INV-42."),
    ],
)
def test_a_number_however_it_is_written(text):
    assert sure(text) == [42]


@pytest.mark.parametrize(
    "text",
    [
        *("42", "000042", "order 000042", "XINV-000042", "INV-000042A", "INV-2026-42", "CN-000042"),
        *("INV 12.03.2026", "inv 42,50", "inv 12 March", "INV 2026", "invoice 42", "INVEST 42"),
        *("invoice 03/2026", "INV-000042-7", "inv 42%", "INV-00004", "DE42INV000042X"),
    ],
)
def test_what_is_not_surely_a_number(text):
    assert sure(text) == []


def test_several_numbers():
    assert sure("INV-7,INV-000003, 000009 & 000010; inv 1") == [7, 3, 9, 10, 1]
    assert sure("INV-7/INV-8") == [7, 8]
    assert sure("INV-0000421") == [421]


def test_other_series():
    by_year, digits = Series("2026-", 4, 90), Series("", 5, 10_090)
    assert sure("x 2026-0042, 2026/0043", by_year) == [42, 43]
    assert sure("Rechnung 2026-42", by_year) == [42]
    assert sure("2026-04-10 20260042 10.04.2026 0042 2026-04", by_year) == []
    assert sure("invoice no 10042", digits) == sure("10042", digits) == [10_042]
    assert sure("10042 Berlin", digits) == []
    assert sure("inv 2026 0042", Series("INV-", 6, 9), Series("INV-2026-", 4, 90)) == [42]
