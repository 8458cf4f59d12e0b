"""Reads the server's answer to a batch of events."""

from contextlib import suppress
from typing import Literal

import httpx

_OUTCOMES = ("accepted", "duplicate", "conflict", "rejected")
_LONGEST_RETRY_AFTER_SECONDS = 300


class NotTaken(Exception):
    def __init__(self, response: httpx.Response) -> None:
        super().__init__(f"the server answered {response.status_code}: {response.text[:300]}")
        asked = response.headers.get("retry-after", "")
        seconds = int(asked) if asked.isdecimal() else 0
        self.wait_seconds = min(seconds, _LONGEST_RETRY_AFTER_SECONDS)


def problems_in(
    response: httpx.Response, events: list[bytes]
) -> list[tuple[Literal["conflict", "rejected"], str, bytes]]:
    """Only an answer that accounts for every event counts: a proxy's own 200 does not."""
    with suppress(ValueError, LookupError, TypeError):
        receipt, by_index = response.json(), dict(enumerate(events))
        counted = sum(receipt[outcome] for outcome in _OUTCOMES)
        if response.status_code in (200, 422) and counted == len(events):
            return [
                (problem["outcome"], problem["reason"], by_index[problem["index"]])
                for problem in receipt["problems"]
            ]
    raise NotTaken(response)
