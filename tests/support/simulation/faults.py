"""Books whose commits crash, find the disk full, or are overtaken: in one thread, by the seed."""

from collections import Counter
from contextlib import contextmanager

from meterbook import Unavailable
from scenario import Shop

_FAULTS = {None: 80, "crash before": 7, "crash after": 7, "full disk": 6}


class Crash(BaseException):
    pass


class FaultyBooks:
    def __init__(self, location, chance):
        self.shop, self._chance, self.seen = Shop(location), chance, Counter()
        self._rival, self._armed, self._commits, self._faults = None, False, 0, _FAULTS
        database = self.shop.log.database
        write = database.write
        database.write, database.give_way = lambda: self._faulty(write), lambda: None

    def attempt(self, work, rival=None, faults=True):
        """Whether anything was committed, and whether its caller heard so.

        `rival` runs, with no faults, between the work's first reading and its first write.
        """
        self._rival, self._armed, self._commits = rival, True, 0
        self._faults = _FAULTS if faults else {None: 1}
        try:
            work(self.shop)
        except Crash:
            self.shop.disconnect()  # with all that its connections remembered
        except Unavailable as error:
            if "full" not in str(error):
                raise
        else:
            return True, True
        finally:
            self._rival, self._armed = None, False
        return self._commits > 0, False

    @contextmanager
    def _faulty(self, write):
        if not self._armed:
            with write() as tx:
                yield tx
            return
        if rival := self._rival:
            self._rival, self._armed = None, False
            rival()
            self._armed = True
            self.seen["race"] += 1
        (fault,) = self._chance.choices([*self._faults], self._faults.values())
        with write() as tx:
            yield tx
            self.seen[fault] += 1
            if fault == "crash before":
                raise Crash
            if fault == "full disk":
                _fill_the_disk(tx)
        self._commits += 1
        if fault == "crash after":
            raise Crash


def _fill_the_disk(tx):
    """The database's own error, with all the transaction's work done."""
    if tx.dialect.name == "postgresql":
        tx.exec_driver_sql("DO $$ BEGIN RAISE disk_full; END $$")
    pages = tx.exec_driver_sql("PRAGMA page_count").scalar()
    tx.exec_driver_sql(f"PRAGMA max_page_count = {pages}")
    try:
        tx.exec_driver_sql(f"INSERT INTO segment_files VALUES (-1, zeroblob({pages * 8192}))")
    finally:
        tx.exec_driver_sql("PRAGMA max_page_count = 1000000000")
