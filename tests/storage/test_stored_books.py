"""Books from each stored format open whole, and go on from where they stood."""

import gzip
import subprocess
import tarfile
import tomllib
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import pytest
import tomli_w
from sqlalchemy import text

from meterbook import Damaged, InvalidTerms, verify_bundle
from meterbook.events.store import segment_files
from meterbook.storage.database import Database
from meterbook.storage.schema import FORMATS
from scenario import ROOT, Shop, drop_guard, lines, outcomes, paid, totals, use

STORED = ROOT / "tests/stored"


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
    return [
        difference for difference in shop.reconcile().diffs if difference.kind != "processor"
    ]  # it has no key


def test_they_verify_and_the_next_month_closes(stored):
    assert [str(invoice.total) for invoice in stored.invoices.list("acme")] == [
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
    return {invoice.customer: str(invoice.total) for invoice in closing.issued}


def test_documents_and_bundles_keep_the_rules_that_they_were_issued_under(upgraded):
    assert (upgraded.verify().checked, differences(upgraded)) == (11, [])
    assert verify_bundle(STORED / "0001/old_rules/evidence.zip").mismatches == []


def test_earlier_documents_are_open_and_can_be_corrected(upgraded):
    def in_all():
        return sum(Fraction(its.open) for its in upgraded.receivables())

    assert in_all() == paid(upgraded) > 0
    assert upgraded.at("12-01").payments.announce_overdue() == 0
    invoices = [its for its in upgraded.invoices.list() if its.purpose == "period"]
    for invoice in invoices:
        upgraded.customers.change(invoice.customer, tax="5%")
    standing = [
        upgraded.reissue(its.number, "tax", retax=True).replacement
        for its in invoices
        if its.total > 0
    ]
    assert {str(tax.percent) for its in standing for tax in its.taxes} == {"5"}
    for invoice in standing:
        assert Fraction(upgraded.void(invoice.number, "a mistake").cancellation.total) == -Fraction(
            invoice.total
        )
    assert (in_all(), differences(upgraded)) == (paid(upgraded), [])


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
    assert [month.deferred for month in upgraded.revenue()][:2] == [348, 320]


def test_the_upgrade_keeps_ids_apart_and_knows_every_external_id(upgraded):
    upgraded.subscriptions.add("refunded", "basic")
    assert [subscription.id for subscription in upgraded.subscriptions.list("refunded")][-1] == 10
    upgraded.send(use(3, "04-27", customer="0042"))
    assert by_customer(upgraded.preview("refunded")) == {"refunded": "3.60"}


def test_a_period_that_was_changed_before_the_upgrade_is_not_vouched_for(old_location):
    with closing(Database(old_location)) as database, database.connect() as tx, tx.begin():
        old, new = '"price":"1"', '"price":"1.10"'
        change = "UPDATE periods SET body = replace(body, :old, :new) WHERE customer = 'negative'"
        tx.execute(text(change), {"old": old, "new": new})
    with Shop(old_location) as shop:
        assert ["the period from" in mismatch.where for mismatch in shop.verify().mismatches] == [
            True
        ]


@pytest.fixture
def with_archive(request, new_location, tmp_path, monkeypatch):
    """The location of books that kept their `use` events in Flink's archive."""
    folder = STORED / "0001/with_archive"
    location = put_back(request, folder, new_location())
    name = "postgresql" if "://" in location else "sqlite"
    with tarfile.open(folder / f"{name}-archive.tar.gz") as files:
        files.extractall(tmp_path, filter="data")
    monkeypatch.setenv("METERBOOK_ARCHIVE", str(tmp_path / "archive"))
    return location


@pytest.mark.parametrize("segment_rows", [50_000, 7])
def test_books_with_an_archive_verify_and_go_on_without_it(
    with_archive, tmp_path, monkeypatch, segment_rows
):
    monkeypatch.setattr(segment_files, "SEGMENT_ROWS", segment_rows)
    with Shop(with_archive) as shop:
        (tmp_path / "archive").rename(tmp_path / "gone")
        assert (shop.at("05-04").verify().checked, differences(shop)) == (4, [])
        assert shop.status().events == 313
        assert shop.not_billed() == [("conflict", None, 1), ("pending", "6.00", 1)]
        assert [str(period.spend) for period in shop.usage()] == ["0.00", "300.00"]
        assert shop.terms(shop.export_catalog()).changes == []
        shop.compact()
        acme, cafe = shop.close_on("06-02").issued
        assert (lines(acme), cafe.total) == ([("usage", "6.00", "Apr")], 300)
        assert differences(shop) == []


def test_archived_events_keep_their_ids_their_data_and_their_imports(with_archive):
    uuid = "0b8f3c1e-6a52-4d7b-9c40-2f1e8d5a7b63"
    again = [
        use("2.50", "03-11", uuid, note='tab\t "quote" 模型'),
        use(4, "03-12", "a-very-long-id-" * 4),
        use(4, "03-12", "alias"),
        use(4, "03-12", "a third id", request_id="r1"),
        use(32, "03-16", "found"),
        use(1, "05-01", "bulk0", "café"),
    ]
    with Shop(with_archive) as shop:
        assert shop.at("05-04").send(*again) == {"duplicate": 6}
        assert shop.send(use(6, "03-31", "late"), use(1, "05-03")) == {"conflict": 1, "accepted": 1}
        (event,) = shop.events.list(id="mistake")
        assert (event.import_id, event.source, event.standing) == (3, "api", False)
        assert shop.events.void_import(1, "look", dry_run=True).also_delivered_by[:2] == (2, 5)
        shop.events.void("café", "use", "bulk7", "wrong")
        assert by_customer(shop.close_on("06-02")) == {"acme": "7.00", "café": "299.00"}


@pytest.mark.parametrize("kind", ["events", "aliases", "repeats"])
def test_an_archive_that_is_not_whole_leaves_the_books_unchanged(with_archive, tmp_path, kind):
    file = max(tmp_path.glob(f"archive/{kind}/*/*"), key=lambda path: path.stat().st_size)
    content = file.read_bytes()
    file.write_bytes(content.replace(b"\t", b"0\t", 1))
    with pytest.raises(Damaged, match="is not as it was archived"):
        Shop(with_archive)
    file.unlink()
    with pytest.raises(Damaged, match=r"cannot be read.*set METERBOOK_ARCHIVE"):
        Shop(with_archive)
    file.write_bytes(content)
    with Shop(with_archive) as shop:
        assert (shop.verify().mismatches, shop.at("05-04").status().events) == ([], 313)


def test_verify_sees_a_change_to_a_batch_that_came_from_the_archive(with_archive):
    with Shop(with_archive) as shop:
        drop_guard(shop, "batches")
        with shop.log.database.write() as tx:
            tx.execute(text("UPDATE batches SET at = at + 1 WHERE events = 301"))
        assert [mismatch.problem for mismatch in shop.verify().mismatches] == [
            "its record was changed"
        ]
