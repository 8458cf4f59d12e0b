"""A part of the log that is in the stream's archive: one batch, or a group of them."""

from msgspec import Struct

from meterbook.events.store.scope import Scope


class BatchRange(Struct, frozen=True, kw_only=True):
    level: int = 0  # 0 is a batch, and each higher level groups the one below
    after: int  # the last seq of the batch before it, so that a missing one shows
    first_seq: int
    last_seq: int
    first_at: int
    last_at: int
    types: tuple[str, ...]
    import_ids: tuple[int, ...]
    outline: str  # its checksum

    def is_inside(self, scope: Scope) -> bool:
        return scope.after < self.first_seq and self.last_seq <= scope.through

    def may_have(self, scope: Scope, start: int, end: int) -> bool:
        """Any event of the scope's seqs and types, between two times."""
        return (
            scope.after < self.last_seq
            and self.first_seq <= scope.through
            and start <= self.last_at
            and self.first_at < end
            and (scope.types is None or not set(self.types).isdisjoint(scope.types))
        )
