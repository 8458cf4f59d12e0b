"""The rules of identity: whether an event is new, a duplicate, a conflict or a correction."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace

from meterbook.core import codec
from meterbook.events.deduplication.versions import Moment, Version, Versions
from meterbook.events.event import canonical_form, fingerprint_of, is_attribute_name

_AMBIGUOUS = "this correction could replace several events; void those that are wrong first"
_SEALED = "this correction reaches into time whose events the retention period has deleted"


class Counts(Struct):
    accepted: int = 0
    duplicate: int = 0
    conflict: int = 0
    corrected: int = 0
    rejected: int = 0
    # Duplicates of voided events, which stay void.
    still_voided: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Delivered(Struct, gc=False):
    """One event of a batch. `seq` is its place in the log, should it be stored."""

    seq: int
    customer: str
    type: str
    occurred_at: int
    id: str
    data: str
    row: int
    key: bytes
    request_key: bytes | None
    fingerprint: int
    by_content: bool
    stamped: bool
    import_id: int
    ingested_at: int
    extensions: str | None = None

    @property
    def keys(self) -> tuple[bytes, ...]:
        return (self.key, self.request_key) if self.request_key else (self.key,)

    @property
    def moment(self) -> Moment:
        return self.customer, self.type, self.occurred_at

    def says(self, occurred_at: int, data: str, without: Collection[str] = ()) -> bool:
        same_data = self.data == data or canonical_form(self.data, without) == canonical_form(
            data, without
        )
        return (self.stamped or self.occurred_at == occurred_at) and same_data

    def extensions_beside(self, data: str) -> set[str]:
        """A CloudEvent's extensions, and what could have been another delivery's in its data."""
        others = codec.decode_exact(data).keys() - codec.decode_exact(self.data).keys()
        return {*(self.extensions or "").split(), *filter(is_attribute_name, others)}


# The seq and fingerprint of the first version of the event that owns a key.
Claim = tuple[int, int]
# Whether the file being imported has a row with this customer, type, time and data, or with the
# content that this id was made from.
Carried = Callable[[str, str, int, str, str], bool]


class Mode(Struct, frozen=True):
    correction: bool = False
    backfill: bool = False
    carried: Carried | None = None
    grows: bool = False  # the file is read again each time that rows are added to it
    # The times of all the archived events that the batch may repeat, where those are known.
    rivals_at: Collection[int] | None = None
    indexed_through: int = 0  # the cut up to which their keys have been indexed already


class Deduplicator:
    """Decides, in delivery order, on the events of a batch that may not be new."""

    def __init__(
        self,
        claims: dict[bytes, Claim],
        versions: Versions,
        mode: Mode,
        metered: Callable[[str], set[str]],
    ) -> None:
        """`metered` gives the fields that meters read in events of a type."""
        self._claims, self._versions, self._mode, self._metered = claims, versions, mode, metered
        self._moments: dict[Moment, list[int]] = {}
        self.new_claims: dict[bytes, Claim] = {}
        self.accepted: list[Delivered] = []
        self.duplicates: list[tuple[Delivered, int]] = []
        self.conflicts: list[tuple[Delivered, Version]] = []
        self.corrections: list[tuple[Delivered, Version]] = []
        self.rejected: list[tuple[Delivered, str]] = []  # each with the reason

    def decide(self, events: Sequence[Delivered]) -> None:
        self._prefetch(events)
        for event in events:
            claim = self._claims.get(event.key)
            if (
                claim
                and claim[1] == event.fingerprint
                and not (event.request_key or self._mode.correction)
            ):
                self.duplicates.append((event, claim[0]))  # by far the commonest repeat
            elif owners := self._owners(event) if claim or event.request_key else ():
                self._repeat(event, owners)
            elif event.by_content and (rivals := self._rivals(event)):
                self._revised_row(event, rivals)
            else:
                self._accept(event)

    def counts(self, delivered: dict[int, int]) -> dict[int, Counts]:
        """The outcomes by import, given how many events each delivered, judged or not."""
        others = {
            "duplicate": [event for event, _ in self.duplicates],
            "conflict": [event for event, _ in self.conflicts],
            "corrected": [event for event, _ in self.corrections],
            "rejected": [event for event, _ in self.rejected],
        }
        tallies = {
            name: Counter(event.import_id for event in events) for name, events in others.items()
        }
        still_voided = Counter(event.import_id for event in self._duplicates_of_voided())
        return {
            import_id: Counts(
                accepted=size - sum(tally[import_id] for tally in tallies.values()),
                still_voided=still_voided[import_id],
                **{name: tally[import_id] for name, tally in tallies.items()},
            )
            for import_id, size in delivered.items()
        }

    def _duplicates_of_voided(self) -> list[Delivered]:
        if not self.duplicates:
            return []
        suspects = self._versions.maybe_voided({origin for _, origin in self.duplicates})
        repeated = [(event, origin) for event, origin in self.duplicates if origin in suspects]
        self._versions.load(suspects, {event.customer for event, _ in repeated})
        return [
            event for event, origin in repeated if self._versions.get(origin, event.customer).voided
        ]

    def _owners(self, event: Delivered) -> list[Claim]:
        return sorted({self._claims[key] for key in event.keys if key in self._claims})

    def _prefetch(self, events: Sequence[Delivered]) -> None:
        to_read = [
            (event.customer, claim[0])
            for event in events
            for claim in map(self._claims.get, event.keys)
            if claim and (self._mode.correction or claim[1] != event.fingerprint)
        ]
        self._versions.load(
            [origin for _, origin in to_read], {customer for customer, _ in to_read}
        )
        if rows := [
            event for event in events if event.by_content and event.key not in self._claims
        ]:
            imports = {row.import_id for row in rows}
            own = imports.pop() if len(imports) == 1 else None
            self._moments = self._versions.at({row.moment for row in rows}, own)

    def _accept(self, event: Delivered) -> None:
        at, data, backfill = event.occurred_at, event.data, self._mode.backfill
        first = at, data, event.ingested_at
        self._versions.put(Version(event.seq, at, data, event.import_id, backfill, False, *first))
        self._claim(event, (event.seq, event.fingerprint))
        self._moments.setdefault(event.moment, []).append(event.seq)
        self.accepted.append(event)

    def _repeat(self, event: Delivered, owners: Sequence[Claim]) -> None:
        if self._mode.correction:
            versions = [self._versions.get(origin, event.customer) for origin, _ in owners]
            if all(
                not version.voided and event.says(version.occurred_at, version.data)
                for version in versions
            ):
                self.duplicates.append((event, owners[0][0]))
            elif not self._correct(event, versions):
                return
        elif same := next((owner for owner in owners if self._is_duplicate(event, owner)), None):
            self.duplicates.append((event, same[0]))
        else:
            self.conflicts.append((event, self._versions.get(owners[0][0], event.customer)))
        self._claim(event, owners[0])

    def _is_duplicate(self, event: Delivered, claim: Claim) -> bool:
        if event.fingerprint == claim[1]:
            return True
        stored = self._versions.get(claim[0], event.customer)
        if stored.is_deleted:  # its time is all that is left to go by
            return event.occurred_at < self._versions.deletion(event.customer).before
        versions = {(stored.occurred_at, stored.data), (stored.first_at, stored.first_data)}
        if any(event.says(at, data) for at, data in versions):
            return True
        # Brokers and proxies add extensions, and change them with each delivery.
        return event.extensions is not None and any(
            event.says(at, data, event.extensions_beside(data) - self._metered(event.type))
            for at, data in versions
        )

    def _rivals(self, row: Delivered) -> list[Version]:
        """Other imports' events that a row with no id of its own may be a revision of."""
        origins = self._moments.get(row.moment, ())
        rivals = [self._versions.get(origin, row.customer) for origin in origins]
        rivals = [
            version
            for version in rivals
            if version.import_id != row.import_id and version.occurred_at == row.occurred_at
        ]
        if any(row.says(version.occurred_at, version.data) for version in rivals):
            return []  # one more identical row
        if (self._mode.correction or self._mode.grows) and self._mode.carried:
            if len(rivals) > 1:
                rivals = [version for version in rivals if not version.voided]
            # A row cannot be the revision of an event that its own file still lists.
            if all(self._mode.carried(*row.moment, its.data, its.id) for its in rivals):
                return []
        return rivals

    def _revised_row(self, row: Delivered, rivals: Sequence[Version]) -> None:
        if not self._mode.correction:
            self.conflicts.append((row, rivals[0]))
        elif self._correct(row, rivals):
            first = rivals[0]
            self._claim(
                row, (first.origin, fingerprint_of(first.first_at, first.first_data.encode()))
            )

    def _correct(self, event: Delivered, versions: Sequence[Version]) -> bool:
        if len(versions) > 1:
            self.rejected.append((event, _AMBIGUOUS))
            return False
        deletion, was_at = self._versions.deletion(event.customer), versions[0].occurred_at
        is_sealed = deletion.covers(was_at, versions[0].origin)
        if is_sealed or event.occurred_at < deletion.before <= was_at:
            self.rejected.append((event, _SEALED))
            return False
        self.corrections.append((event, versions[0]))
        new = replace(versions[0], occurred_at=event.occurred_at, data=event.data)
        self._versions.put(replace(new, import_id=event.import_id, voided=False))
        return True

    def _claim(self, event: Delivered, claim: Claim) -> None:
        for key in event.keys:
            if key not in self._claims:
                self._claims[key] = self.new_claims[key] = claim
