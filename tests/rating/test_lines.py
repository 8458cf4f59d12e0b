import pytest

from meterbook.rating.lines import LineRef


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("usage.0.2", LineRef("usage", slice=0, price_place=2)),
        ("fee.1", LineRef("fee", slice=1)),
        ("cap.0", LineRef("cap", slice=0)),
        ("discount", LineRef.of_discount(0)),
        ("discount.2", LineRef.of_discount(2)),
        ("minimum", LineRef("minimum")),
        ("manual.17", LineRef("manual", number=17)),
        ("tax.0", LineRef("tax", number=0)),
    ],
)
def test_a_ref_keeps_its_stored_text(text, reference):
    assert (LineRef.from_text(text), reference.text) == (reference, text)
