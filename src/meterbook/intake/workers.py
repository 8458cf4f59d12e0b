"""Validates a long JSON Lines file on several cores.

These are plain subprocesses: multiprocessing would import the caller's main module again, and its
workers can outlive a parent that is killed. One of these ends as soon as its input does.
"""

import gc
import os
import pickle
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from queue import SimpleQueue
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from meterbook.errors import Unavailable
from meterbook.event import Chunk
from meterbook.intake.json_rows import Block, validated_lines
from meterbook.intake.validation import Validator
from meterbook.threads import CORES, in_order

WORTH_STARTING = 32 << 20  # bytes of file

_Answer = tuple[Chunk, Validator]


def validated(blocks: Iterable[Block], validator: Validator) -> Iterator[Chunk]:
    """As `validated_lines` for each block in turn. The validator must not be counting rows."""
    idle: SimpleQueue[Any] = SimpleQueue()
    fresh = pickle.dumps(validator)

    def ask(block: Block) -> _Answer:
        worker = idle.get()
        try:
            pickle.dump((fresh, block), worker.stdin)
            worker.stdin.flush()
            answer: _Answer = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            raise Unavailable("a process that was helping to read the file has died") from error
        finally:
            idle.put(worker)
        return answer

    command = [sys.executable, "-P", "-m", __name__]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:
        for _ in range(CORES):
            worker = Popen(
                command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=env, pipesize=1 << 20
            )
            idle.put(stack.enter_context(worker))
        for chunk, theirs in stack.enter_context(closing(in_order(ask, blocks))):
            validator.learn_from(theirs)
            yield chunk


def _serve() -> None:
    gc.set_threshold(100_000)  # a block makes many objects at once, and next to no cycles
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        fresh, block = pickle.load(sys.stdin.buffer)
        validator = pickle.loads(fresh)
        pickle.dump((validated_lines(block, validator), validator), sys.stdout.buffer, protocol=5)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
