"""A few simulated years and a little fuzzing. `make simulate` runs more."""

import subprocess
import sys
from itertools import count
from pathlib import Path

from scenario import first_on
from simulation.company import Company


@first_on("sqlite", "new_location")
def test_a_simulated_year_misbills_nothing(new_location, tmp_path, request):
    company = Company(2 if "sqlite" in request.node.name else 3, new_location, tmp_path)
    money = company.run()
    assert money["meterbook"] == 0 < min(money["by the clock"], money["with repeats"])
    assert company.seen.keys() >= {"crash before", "crash after", "full disk", "race", "duplicate"}


def test_a_seed_replays_exactly(tmp_path):
    names, histories = count(), []
    for _ in range(2):
        company = Company(7, lambda: str(tmp_path / f"{next(names)}.db"), tmp_path)
        with company.shop:
            company.open()
            for _ in range(8):
                company.step()
            histories.append((company.seen, company.shop.invoices.list()))
    assert histories[0][1]
    assert histories[0] == histories[1]


def test_parsers_answer_or_refuse_and_never_crash_or_hang():
    subprocess.run([sys.executable, Path(__file__).with_name("fuzzing.py"), "2000"], check=True)
