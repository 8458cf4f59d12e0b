"""Whether a server can write to its books."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor

from meterbook.core.errors import Unavailable
from meterbook.storage.database import Database

_LONGEST_SECONDS = 10


class Readiness:
    """Anyone may ask, so those who ask at once share one probe."""

    def __init__(self, database: Database) -> None:
        self._database, self._thread = database, ThreadPoolExecutor(1, "readiness")
        self._probe: Future[None] | None = None

    async def check(self) -> None:
        if self._probe is None or self._probe.done():
            self._probe = self._thread.submit(self._database.prove_writable)
        try:
            async with asyncio.timeout(_LONGEST_SECONDS):
                await asyncio.shield(asyncio.wrap_future(self._probe))
        except TimeoutError:
            raise Unavailable(f"the database gave no answer in {_LONGEST_SECONDS} s") from None
