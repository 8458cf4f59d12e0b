"""A price model is one new file."""

from pathlib import Path

from new_files import assert_tests_pass_with, example_in_readme, run_with

FOLDER = "catalog/price_models"
CAPPED = example_in_readme(FOLDER)


def test_a_new_file_is_all_that_a_price_model_needs(tmp_path):
    tests = Path(__file__).with_name("with_a_new_price_model.py")
    assert_tests_pass_with(tmp_path, {f"{FOLDER}/capped.py": CAPPED}, tests)


def test_a_half_written_price_model_stops_the_program(tmp_path):
    files = {f"{FOLDER}/capped.py": CAPPED.replace("def charge", "def cost")}
    result = run_with(tmp_path, files, "-c", "from meterbook import Books")
    assert result.returncode == 1
    assert "capped.Capped must define charge" in result.stderr
