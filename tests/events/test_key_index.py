"""Random ids pass through a small index on SQLite, and are still stored once."""

from random import Random
from uuid import UUID

import pyarrow as pa
import pytest
from sqlalchemy import func, select

from meterbook import Unavailable
from meterbook.events.store import key_index
from meterbook.storage import schema
from scenario import catalog, totals, use


def sizes(books):
    with books.log.database.read() as tx:
        tables = schema.event_keys, schema.recent_keys
        return [tx.scalar(select(func.count()).select_from(table)) for table in tables]


@pytest.fixture
def batches(lite):
    lite.terms(catalog())
    random = Random(1)
    ids = [str(UUID(int=random.getrandbits(128))) for _ in range(9_000)]
    ids[::7] = [f"é{name[:20]}" for name in ids[::7]]
    sent = [[use(1, "03-10", name) for name in ids[at : at + 200]] for at in range(0, 9_000, 200)]
    for batch in sent:
        assert lite.send(*batch) == {"accepted": 200}
    return sent


def test_a_repeat_is_found_wherever_its_key_is(lite, batches, monkeypatch):
    large, recent = sizes(lite)
    assert (large + recent, 0 < recent < 2_000) == (9_000, True)
    for batch in batches:
        assert lite.send(*batch) == {"duplicate": 200}
    for event in batches[-1][:20]:
        assert lite.send(event | {"data": {"units": 2}}) == {"conflict": 1}
        assert len(lite.trace(event["id"])) == 1
    monkeypatch.setattr(key_index, "_KEPT_BY_COMPACTION", 0)
    monkeypatch.setattr(key_index, "_MOVED_AT_ONCE", 100)
    lite.compact()
    assert (sum(sizes(lite)), sizes(lite)[1] <= 100) == (9_000, True)
    assert totals(lite.close_on("04-02")) == ["9000.00"]


@pytest.mark.parametrize("count", [1, 50, 400])
@pytest.mark.parametrize("table", [schema.event_keys, schema.recent_keys], ids=["large", "recent"])
def test_the_database_refuses_a_key_that_either_table_has(lite, batches, table, count):
    with lite.log.database.read() as tx:
        taken = tx.scalar(select(table.c.key))
    keys = sorted([taken, *(b"\x01" + Random(n).randbytes(20) for n in range(count - 1))])
    claims = pa.table({"key": keys, "seq": [1] * count, "fingerprint": [1] * count})
    with pytest.raises(Unavailable, match="constraint failed"), lite.log.database.write() as tx:
        key_index.claim(tx, claims)
