"""What reading a workbook may take. A file of a few bytes can describe gigabytes of cells."""

import sys
from contextlib import suppress

from msgspec import Struct

from meterbook.core.errors import InvalidFile

MIB = 1 << 20
CELLS = 100_000_000  # rows times columns; calamine has the same limit
BATCH_ROWS = 5_000  # as many as are validated at once
BATCH_BYTES = 64 * MIB
_GROWTH = 100  # real workbooks unpack to between 5 and 30 times their size


class Limits(Struct, frozen=True):
    name: str
    size: int

    @property
    def unpacked(self) -> int:
        return max(128 * MIB, _GROWTH * self.size)

    @property
    def memory(self) -> int:
        return min(max(1024 * MIB, _GROWTH * self.size), 4096 * MIB)

    @property
    def seconds(self) -> int:
        return max(60, 30 * self.size // MIB)

    def refusal(self, cause: str) -> InvalidFile:
        return InvalidFile(f"{self.name}: {cause}; save the sheet as CSV")

    def check_unpacked(self, size: int) -> None:
        if size > self.unpacked:
            raise self.refusal(
                f"unpacks to more than {self.unpacked // MIB:,} MiB,"
                " the limit for a workbook of its size"
            )

    def too_many_cells(self) -> InvalidFile:
        return self.refusal(f"has more than {CELLS:,} cells, counting the empty ones among them")

    def exhausted(self) -> InvalidFile:
        return self.refusal(
            f"takes more than {self.memory // MIB:,} MiB of memory or {self.seconds:,} seconds"
            " to read, perhaps because of a cell far from the others"
        )

    def bind_this_process(self) -> None:
        if sys.platform == "win32":
            return
        import resource

        for kind, most in (
            (resource.RLIMIT_AS, self.memory),
            (resource.RLIMIT_CPU, self.seconds),
            (resource.RLIMIT_CORE, 0),
        ):
            present, _ = resource.getrlimit(kind)
            if present == resource.RLIM_INFINITY or present > most:
                with suppress(ValueError):  # macOS may not take a limit on memory
                    resource.setrlimit(kind, (most, most))
