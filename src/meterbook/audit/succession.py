"""Checks that each document takes up where the earlier ones left off."""

from collections.abc import Iterator, Mapping
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts.terms import Terms
from meterbook.core import codec
from meterbook.core.decimals import ZERO, total
from meterbook.credits import grants
from meterbook.credits.grants import Grant
from meterbook.credits.wallet import Allocation
from meterbook.events.store.integrity import Mismatch
from meterbook.invoicing import closed_periods
from meterbook.invoicing.closed_periods import PeriodKey
from meterbook.invoicing.documents import advances
from meterbook.invoicing.documents.inputs import InvoiceInputs
from meterbook.invoicing.documents.invoices import Document
from meterbook.invoicing.documents.retaxing import without_taxes
from meterbook.invoicing.stand_ins import ByPayer, with_stand_ins
from meterbook.storage import checked
from meterbook.storage.schema import shares


class Carried(Struct):
    """What documents leave behind for later ones to build on."""

    billed: dict[PeriodKey, str] = {}  # a checksum of each period's lines
    advance_before: dict[tuple[str, int], str] = {}  # and of each subscription's fees in advance
    drawn: dict[int, Decimal] = {}  # by grant
    periods: dict[PeriodKey, str] = {}  # and of the terms and months that they were billed by
    paid: dict[int, Decimal] = {}  # by grant, as the periods that it paid for have it
    invoiced: dict[int, Decimal] = {}  # by grant: its instalments, or what it was sold for
    altered: set[int] = set()  # grants whose terms are not those that the history has

    @classmethod
    def stored(cls, tx: Connection, stand_ins: ByPayer) -> "Carried":
        held = grants.load(tx)
        granted = {*map(_terms_of, grants.as_granted(tx))}
        billed, periods, paid = {}, {}, dict[int, Decimal]()
        for stored in closed_periods.each(tx):
            period = with_stand_ins(stored, stand_ins.get(stored.terms.customer))
            billed[period.key] = codec.checksum(period.billed)
            periods[period.key] = codec.checksum(
                _untaxed(period.billed_terms), period.billed_months
            )
        for share in checked.load(tx, shares, Allocation):
            paid |= {
                key: total([amount], paid.get(key, ZERO)) for key, amount in share.drawn.items()
            }
        return cls(
            billed,
            {
                (customer, subscription_id): codec.checksum(
                    _untaxed(with_stand_ins(terms, stand_ins.get(customer)))
                )
                for customer, theirs in advances.load(tx, None).items()
                for subscription_id, terms in theirs.items()
            },
            {grant.id: grant.drawn for grant in held},
            periods,
            paid,
            {grant.id: grant.invoiced for grant in held if grant.step},
            {terms[0] for terms in granted ^ {_terms_of(its) for its in held if its.is_by_hand}},
        )


class Succession:
    """Give it the documents in the order of their cuts."""

    def __init__(self, log_checksums: Mapping[int, str]) -> None:
        self._log, self._carried = log_checksums, Carried()
        self._at_this_cut: dict[str, InvoiceInputs] = {}
        self._one_offs: set[int] = set()

    def follow(self, document: Document) -> Iterator[Mismatch]:
        number, inputs = str(document.invoice.number), document.inputs
        if self._log.get(inputs.cut) != inputs.log_checksum:
            yield Mismatch(
                number, f"the log up to seq {inputs.cut} is not the one it was issued on"
            )
        if next(iter(self._at_this_cut.values()), inputs).cut != inputs.cut:
            self._at_this_cut.clear()
        self._at_this_cut[number] = inputs
        if original := inputs.cancels or inputs.replaces:
            if not _is_copy_of(inputs, self._at_this_cut.get(original)):
                yield Mismatch(number, f"it does not bill what {original} did")
            return
        for what in (what for section in inputs.sections for what in self._broken_links(section)):
            yield Mismatch(number, f"it does not follow the earlier documents for {what}")

    def _broken_links(self, inputs: InvoiceInputs) -> Iterator[str]:
        carried = self._carried
        for rated_period in inputs.rated_periods:
            key = inputs.subscription_id, rated_period.terms.period.start
            if carried.billed.get(key) != _checksum(rated_period.billed):
                yield rated_period.terms.label
            carried.billed[key] = codec.checksum(rated_period.rated)
            carried.periods[key] = codec.checksum(_untaxed(rated_period.terms), rated_period.months)
        if inputs.purpose in ("period", "advance"):
            subscription = inputs.heading.customer, inputs.subscription_id
            if carried.advance_before.pop(subscription, None) != _checksum(
                _untaxed(inputs.advance_before)
            ):
                yield "its fees in advance"
            if inputs.advance_after:
                carried.advance_before[subscription] = codec.checksum(
                    _untaxed(inputs.advance_after)
                )
        for grant in inputs.wallet.grants if inputs.wallet else ():
            if grant.drawn != carried.drawn.get(grant.id, ZERO):
                yield f"grant {grant.id}"
        for draw in inputs.draws:
            drawn = carried.drawn.get(draw.grant.id, ZERO)
            carried.drawn[draw.grant.id] = total([draw.drawn], drawn)
        for item in (item for item in inputs.items if item.kind == "prepaid"):
            carried.invoiced[item.id] = total([item.amount], carried.invoiced.get(item.id, ZERO))
        own = {item.id for item in inputs.items if item.kind == "manual"}
        yield from (f"one-off {number}" for number in sorted(own & self._one_offs))
        self._one_offs |= own

    def unlike(self, stored: Carried) -> Iterator[Mismatch]:
        """After the last document."""
        found, problem = self._carried, "its documents do not add up to what it records as"
        for key in sorted(found.billed.keys() | stored.billed.keys()):
            if len({(side.billed.get(key), side.periods.get(key)) for side in (found, stored)}) > 1:
                where = f"subscription {key[0]}, the period from {key[1]:%Y-%m-%d %H:%M} UTC"
                yield Mismatch(where, f"{problem} billed")
        for own in sorted(found.advance_before.keys() | stored.advance_before.keys()):
            if found.advance_before.get(own) != stored.advance_before.get(own):
                yield Mismatch(f"subscription {own[1]}", f"{problem} billed in advance")
        for grant in sorted(stored.altered):
            yield Mismatch(f"grant {grant}", "it is not the one that was granted")
        for grant in sorted(found.invoiced.keys() - stored.drawn.keys() - stored.altered):
            yield Mismatch(f"grant {grant}", "it has been invoiced, and the books do not have it")
        for grant, invoiced in stored.invoiced.items():
            if found.invoiced.get(grant, ZERO) != invoiced:
                yield Mismatch(f"grant {grant}", f"{problem} invoiced")
        for grant in sorted(found.drawn.keys() | stored.drawn.keys()):
            recorded = {stored.drawn.get(grant), stored.paid.get(grant, ZERO)}
            if recorded != {found.drawn.get(grant, ZERO)}:
                yield Mismatch(f"grant {grant}", f"{problem} drawn")


def _terms_of(grant: Grant) -> tuple[int, str]:
    return grant.id, codec.checksum(
        *(grant.holder, grant.amount, grant.free, grant.start, grant.expires, grant.boundaries),
        *(grant.scope, grant.priority, grant.cost),
    )


def _checksum(value: object) -> str | None:
    return None if value is None else codec.checksum(value)


def _untaxed(terms: Terms | None) -> Terms | None:
    """A reissue may change the tax of terms that later documents have already built on."""
    return terms and replace(terms, tax=None, category_taxes={})


def _is_copy_of(copy: InvoiceInputs, original: InvoiceInputs | None) -> bool:
    if original and copy.is_retaxed and copy.replaces:
        copy, original = without_taxes(copy), without_taxes(original)
    own = ("seller", "bill_to", "issued_at", "cancels", "replaces", "is_retaxed")
    return bool(original) and original == replace(
        copy, **{name: getattr(original, name) for name in own}
    )
