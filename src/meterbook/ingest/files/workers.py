"""Validates a long JSON Lines file on several cores."""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial

from meterbook.core.runtime.threads import CORES, in_order
from meterbook.core.runtime.worker import Workers
from meterbook.events.event import Chunk
from meterbook.ingest.files.json_rows import Block, validated_lines
from meterbook.ingest.validation import Validator

WORTH_STARTING = 32 << 20  # bytes of file


def validated(blocks: Iterable[Block], validator: Validator) -> Iterator[Chunk]:
    """As `validated_lines` for each block in turn. The validator must not be counting rows."""
    fresh = pickle.dumps(validator)

    def ask(block: Block) -> tuple[Chunk, Validator]:
        with workers.lend() as worker:
            return worker.call(partial(_validated_by_a_copy, block, fresh))

    with closing(Workers(CORES)) as workers, closing(in_order(ask, blocks)) as answers:
        for chunk, theirs in answers:
            validator.learn_from(theirs)
            yield chunk


def _validated_by_a_copy(block: Block, fresh: bytes) -> tuple[Chunk, Validator]:
    return validated_lines(block, validator := pickle.loads(fresh)), validator
