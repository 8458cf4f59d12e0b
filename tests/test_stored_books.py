"""Books from each stored format open whole, and go on from where they stood."""

import gzip
import subprocess
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
import tomli_w
from sqlalchemy import text

from meterbook import InvalidTerms, verify_bundle
from meterbook.storage.database import Database
from meterbook.storage.schema import FORMATS
from scenario import Shop, outcomes, totals, use

STORED = Path(__file__).parent / "stored"


def put_back(request, folder, location):
    if "://" in location:
        psql = request.getfixturevalue("postgres").binaries / "psql"
        dump = gzip.decompress((folder / "postgresql.sql.gz").read_bytes())
        subprocess.run([psql, "-q", "-v", "ON_ERROR_STOP=1", location], input=dump, check=True)
    else:
        Path(location).write_bytes(gzip.decompress((folder / "sqlite.db.gz").read_bytes()))
    return location


@pytest.fixture(params=FORMATS)
def stored(request, new_location):
    with Shop(put_back(request, STORED / request.param, new_location())) as shop:
        yield shop.at("05-03")


@pytest.fixture
def old_location(request, new_location):
    return put_back(request, STORED / "0001/old_rules", new_location())


@pytest.fixture
def upgraded(old_location):
    with Shop(old_location) as shop:
        yield shop.at("04-26")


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
    stored.at("06-02").sources.heartbeat("gateway")
    assert totals(stored.close_on("06-02")) == ["0", "77.00"]
    assert (len(stored.sync.list()), differences(stored)) == (6, [])


def by_customer(closing):
    return {one.customer: str(one.total) for one in closing.issued}


def test_documents_and_bundles_keep_the_rules_that_they_were_issued_under(upgraded):
    assert (upgraded.verify().checked, differences(upgraded)) == (11, [])
    assert verify_bundle(STORED / "0001/old_rules/evidence.zip").mismatches == []


def test_status_lists_what_the_upgrade_changed_until_the_old_rule_is_back(upgraded):
    assert [*map(str, upgraded.status().changed_by_upgrade)] == [
        "flat, April 2026: was 9.00 USD, and is now 0.00 USD",
        "joiner, April 2026: was 150.00 USD, and is now 200.00 USD",
        "negative, April 2026: was -5.00 USD, and is now blocked by unreadable usage",
    ]
    tables = tomllib.loads(upgraded.export_catalog())
    with pytest.raises(InvalidTerms, match=r"(?s)looks like a comparison.*no usage can reach"):
        upgraded.terms(tomli_w.dumps(tables))
    tables["meters"]["units"] |= {"allow_negative": True, "unless": {"size": [{"label": ">5"}]}}
    tables["plans"]["basic"]["prices"].pop()
    tables["plans"]["bundle"]["prorate_included"] = False
    upgraded.terms(tomli_w.dumps(tables), retroactive=True)
    assert [one.customer for one in upgraded.status().changed_by_upgrade] == ["flat"]


def test_late_usage_follows_its_own_periods_rules_and_a_grant_keeps_its_cover(upgraded):
    upgraded.events.void("negative", "use", "n3", "wrong")
    upgraded.send(use(-2, "03-12", customer="negative"), use(1_100, "03-31", customer="early"))
    upgraded.send(use(1, "03-12", customer="flat"))
    assert by_customer(upgraded.close_on("05-02")) == {
        "early": "310.00",  # April's fee, and 100 beyond March's whole allowance
        "flat": "1.00",
        "granted": "0.00",
        "joiner": "200.00",
        "negative": "-2.00",
    }
    assert (differences(upgraded), upgraded.status().changed_by_upgrade) == ([], [])
    assert [one.deferred for one in upgraded.revenue()][:2] == [348, 320]


def test_the_upgrade_keeps_ids_apart_and_knows_every_external_id(upgraded):
    upgraded.subscriptions.add("refunded", "basic")
    assert [one.id for one in upgraded.subscriptions.list("refunded")][-1] == 10
    upgraded.send(use(3, "04-27", customer="0042"))
    assert by_customer(upgraded.preview("refunded")) == {"refunded": "3.60"}


def test_a_period_that_was_changed_before_the_upgrade_is_not_vouched_for(old_location):
    with closing(Database(old_location)) as database, database.write() as tx:
        old, new = '"price":"1"', '"price":"1.10"'
        change = "UPDATE periods SET body = replace(body, :old, :new) WHERE customer = 'negative'"
        tx.execute(text(change), {"old": old, "new": new})
    with Shop(old_location) as shop:
        assert ["the period from" in one.where for one in shop.verify().mismatches] == [True]
