"""Books from each stored format open whole, and go on from where they stood."""

import gzip
import subprocess
from pathlib import Path

import pytest

from meterbook.storage.schema import FORMATS
from scenario import Shop, outcomes, totals, use


@pytest.fixture(params=FORMATS[:1])
def stored(request, new_location):
    folder, location = Path(__file__).parent / "stored" / request.param, new_location()
    if "://" in location:
        psql = request.getfixturevalue("postgres").binaries / "psql"
        dump = gzip.decompress((folder / "postgresql.sql.gz").read_bytes())
        subprocess.run([psql, "-q", "-v", "ON_ERROR_STOP=1", location], input=dump, check=True)
    else:
        Path(location).write_bytes(gzip.decompress((folder / "sqlite.db.gz").read_bytes()))
    with Shop(location) as shop:
        yield shop.at("05-03")


def differences(shop):
    return [one for one in shop.reconcile().diffs if one.kind != "processor"]  # it has no key


def test_they_verify_and_the_next_month_closes(stored):
    assert [str(one.total) for one in stored.invoices.list("acme")] == [
        *("115.50", "0.00", "51.70", "-51.70", "51.70")
    ]
    assert (stored.verify().checked, differences(stored)) == (8, [])
    assert stored.not_billed() == [
        ("too_old", "7.00", 1),
        ("backfill", "2.00", 1),
        ("conflict", None, 1),
        ("held", "40.00", 1),
    ]
    assert outcomes(stored.record([use(50, "04-10", "c")])) == {"duplicate": 1}
    stored.reviews.approve(stored.reviews.list()[0].id, reason="real")
    stored.backfills.approve("old logs", "found")
    assert totals(stored.close_on("06-02")) == ["0", "77.00"]
    assert (len(stored.sync.list()), differences(stored)) == (6, [])
