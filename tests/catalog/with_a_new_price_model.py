"""test_price_models.py runs these against a copy of Meterbook that has the model `capped`."""

import pytest

from meterbook import InvalidTerms
from scenario import catalog, lines, use

CAPPED = 'model = "capped", price = 3, per = 2, cap = 50'


def test_it_bills_late_usage_up_to_the_cap_and_verifies(lite, tmp_path):
    lite.terms(catalog(CAPPED))
    lite.send(use(30, "03-10"))
    march = lite.invoice_on("04-02")
    assert (lines(march), march.lines[0].model) == ([("usage", "45.00")], "capped")
    lite.render(march.number, page := tmp_path / "march.html")
    assert "3.00 per 2" in page.read_text()
    lite.send(use(10, "03-11"), use(100, "04-10"))
    assert lines(lite.invoice_on("05-02")) == [("usage", "50.00"), ("usage", "5.00", "Mar")]
    verification = lite.verify()
    assert (verification.checked, list(verification.mismatches)) == (2, [])


def test_a_line_is_billed_afresh_when_a_key_of_its_own_is_repriced(lite):
    lite.terms(catalog(CAPPED))
    lite.send(use(100, "03-10"))
    march = lite.invoice_on("04-02")
    lite.terms(catalog(CAPPED.replace("50", "60")))
    lite.reprice(march.number, confirm=True, reason="agreed")
    assert lines(lite.invoice_on("05-02")) == [
        ("usage", "-50.00", "Mar"),
        ("usage", "60.00", "Mar"),
    ]


@pytest.mark.parametrize(
    ("price", "problem"),
    [
        ('model = "capped", price = 3', "cap: is required by the capped model"),
        ('model = "capped", price = 3, cap = -1', "cap: must not be negative"),
        (f"{CAPPED}, size = 5", "size: the capped model does not use it"),
        ("price = 3, cap = 50", "cap: unknown key"),
    ],
)
def test_its_keys_are_checked(lite, price, problem):
    with pytest.raises(InvalidTerms, match=problem):
        lite.terms(catalog(price))
