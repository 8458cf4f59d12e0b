"""An aggregation is one new file."""

from pathlib import Path

import pytest

from meterbook import Damaged
from meterbook.catalog.model import Meter
from meterbook.core import codec
from new_files import assert_tests_pass_with, example_in_readme, run_with

FOLDER = "metering/aggregations"
SPREAD = example_in_readme(FOLDER)


@pytest.mark.long
def test_a_new_file_is_all_that_an_aggregation_needs(tmp_path):
    files = {f"{FOLDER}/spread.py": SPREAD}
    assert_tests_pass_with(tmp_path, files, Path(__file__).with_name("with_new_aggregation.py"))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (SPREAD.replace("def merge", "def marge"), "spread.Spread must define merge"),
        (SPREAD.replace("is_level = True", ""), "spread.Spread must define is_level"),
        (SPREAD.replace("(Aggregation)", ""), "spread must define one subclass of Aggregation"),
    ],
    ids=["method", "attribute", "base"],
)
def test_a_half_written_aggregation_stops_the_program(tmp_path, text, problem):
    result = run_with(tmp_path, {f"{FOLDER}/spread.py": text}, "-c", "from meterbook import Books")
    assert result.returncode == 1
    assert problem in result.stderr


def test_stored_terms_whose_aggregation_has_no_file_are_not_read():
    with pytest.raises(Damaged, match="spread"):
        codec.decode('{"event":"use","aggregation":"spread"}', Meter)


def test_sql_that_gives_a_float_is_refused():
    with pytest.raises(TypeError, match="float"):
        Meter("use", "sum").aggregator.partial_of([0.1])
