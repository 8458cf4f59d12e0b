"""The inputs of an invoice, frozen when it is issued: all that it is a pure function of."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal
from zoneinfo import ZoneInfo

from msgspec import Struct, field
from msgspec.structs import replace

from meterbook.accounts.account import NO_SUBSCRIPTION, Customer
from meterbook.accounts.terms import Terms
from meterbook.catalog.model import Seller
from meterbook.core import codec
from meterbook.core.decimals import ZERO, summed, total
from meterbook.core.money import Currency
from meterbook.core.periods import Span, month_of
from meterbook.core.tax import ByRate, Tax, TaxTreatment, rates_of
from meterbook.credits import drawdown
from meterbook.credits.drawdown import Draw
from meterbook.credits.wallet import Charge, Wallet
from meterbook.metering.billability import Bounds
from meterbook.metering.queries import Measurement, UsageQuery
from meterbook.rating.advance import billed_ahead
from meterbook.rating.lines import ChildShare, Line
from meterbook.rating.months import Billed, Earned, Months, ScopedUsage, by_month
from meterbook.rating.period import Rating
from meterbook.rating.scopes import billed

ClosedBy = Literal["watermark", "through", "forced"]
# Only a document whose purpose is "period" closes one.
Purpose = Literal[
    "period",
    "amendment",
    "advance",
    "one_off",
    "prepaid",
    "commitment",
    "interim",
    "void",
    "write_off",
]


class BillTo(Struct, frozen=True):
    name: str
    address: str | None
    tax_id: str | None
    po_number: str | None
    note: str | None
    country: str | None = None
    locale: str | None = None
    email: str | None = None

    @classmethod
    def of(cls, customer: Customer) -> "BillTo":
        return cls(
            customer.name or customer.id,
            customer.address,
            customer.tax_id,
            customer.po_number,
            customer.note,
            customer.country,
            customer.locale,
            customer.email,
        )


class Heading(Struct, frozen=True):
    """Whom and what time a document is for."""

    customer: str
    currency: Currency
    timezone: str
    period: Span
    label: str

    @classmethod
    def of(cls, terms: Terms) -> "Heading":
        return cls(terms.customer, terms.currency, terms.timezone, terms.period, terms.label)

    @property
    def holder(self) -> tuple[str, str]:
        """The customer and the currency's code, by which grants and charges are kept."""
        return self.customer, self.currency.code


class RatedPeriod(Struct, frozen=True, omit_defaults=True):
    """What one document says about one period."""

    terms: Terms
    bounds: Bounds
    rated: tuple[Line, ...]  # the whole period, at the document's cut
    billed: tuple[Line, ...] | None  # what earlier documents came to; None on its first invoice
    months: Months  # `rated`, by the month of the usage
    billed_months: Months
    afresh: tuple[str, ...] = ()  # the refs of lines that a repricing reverses and bills again
    earned: Earned = {}
    fees: dict[str, Billed] = {}  # the parts of `rated` that are each plan's fee in advance
    billed_fees: dict[str, Billed] = {}
    scoped: tuple[ScopedUsage, ...] = ()  # the parts of `rated` that limited credit may pay

    @classmethod
    def of(
        cls, terms: Terms, bounds: Bounds, measured: Measurement, rating: Rating
    ) -> "RatedPeriod":
        parts = billed(terms, measured.usage, measured.finer, rating, measured.boundaries)
        months = by_month(terms, measured.finer, rating.amount, measured.boundaries)
        divided: Any = {"earned": parts.earned, "fees": parts.fees, "scoped": parts.scoped}
        return cls(terms, bounds, rating.lines, None, months, {}, **divided)

    @property
    def as_billed(self) -> Billed:
        return Billed.of(self.rated, self.earned, self.fees, self.scoped)

    def query(self) -> UsageQuery:
        return UsageQuery.of(self.terms, self.bounds, boundaries=self.earned)


class ChargeKey(Struct, frozen=True):
    """Something that was charged for, over all the documents that billed it."""

    # A period's fee in advance is apart from the rest of the period, since it is paid apart.
    kind: Literal["advance", "period", "one_off", "grant"]
    id: int  # of the subscription, the one-off or the grant
    period_start: datetime | None = None
    plan: str | None = None  # of a fee in advance


# A charge, and a tax that it was billed with. Zero stands for none.
Part = tuple[ChargeKey, Decimal | TaxTreatment]


class FixedTax(Struct, frozen=True, omit_defaults=True):
    """The tax on an amount of a charge, where rounding must not decide it.

    Most often it is all the tax that was left of the charge, which its last credit gives back.
    """

    charge: ChargeKey
    tax: Decimal | TaxTreatment = field(name="rate")
    amount: Decimal
    in_all: Decimal = field(name="tax")
    parts: tuple[Decimal, ...] = ()  # for each rate, where there are several

    @classmethod
    def of(cls, part: Part, amount: Decimal, by_rate: ByRate) -> "FixedTax":
        parts = tuple(by_rate.get(rate, ZERO) for rate in rates_of(part[1]))
        return cls(*part, amount, total(parts), parts if parts[1:] else ())

    @property
    def by_rate(self) -> ByRate:
        return dict(zip(rates_of(self.tax), self.parts or [self.in_all], strict=False))


class Item(Struct, frozen=True, omit_defaults=True):
    """A line that is not a rating: a one-off, the sale or refund of a grant, or a true-up.

    An offset withholds a credit, as far as a person has already given it. A pair of the kind
    "retax" moves a credit to the tax rate that its charge bore. An "interim" is spend that
    is invoiced in mid-period, or the same as the period's invoice takes it off.
    """

    kind: Literal["manual", "prepaid", "true_up", "offset", "retax", "interim", "void", "write_off"]
    id: int
    description: str
    amount: Decimal
    tax: Tax
    against: ChargeKey | None = None
    deferred: Span | None = None  # the open period, if it is against a fee that is still deferred
    child: str | None = None  # whose share it is
    months: Months = {}  # of a void: `amount`, by the month whose revenue it takes back
    shares: tuple[ChildShare, ...] = ()  # and by the children whose usage it was
    # At each rate, for a grant whose price included tax: with `amount`, they come to that price.
    tax_amounts: tuple[Decimal, ...] = ()

    @property
    def is_for_a_grant(self) -> bool:
        return self.kind in ("prepaid", "true_up")

    @property
    def charge_key(self) -> ChargeKey:
        """The charge that it is against, or else the one that it makes."""
        return self.against or ChargeKey("grant" if self.is_for_a_grant else "one_off", self.id)

    @property
    def is_credit(self) -> bool:
        """Whether it is a person's credit against a charge, or an offset of one."""
        return bool(self.against) and self.kind not in ("retax", "interim", "write_off")


class InvoiceInputs(Struct, frozen=True, kw_only=True, omit_defaults=True, dict=True):
    purpose: Purpose
    heading: Heading
    subscription_id: int = NO_SUBSCRIPTION
    # The document's own period comes first.
    rated_periods: tuple[RatedPeriod, ...] = field(default=(), name="postings")
    # The fees that stood billed in advance, which it takes off; and those that it leaves so billed.
    advance_before: Terms | None = field(default=None, name="advanced")
    advance_after: Terms | None = field(default=None, name="advance")
    items: tuple[Item, ...] = ()
    fixed_tax: tuple[FixedTax, ...] = field(default=(), name="returned_tax")
    wallet: Wallet | None = field(default=None, name="purse")  # as it finds it
    # Whether fees that were billed ahead keep their tax. In format 0001 a new rate reached them.
    keeps_tax: bool = False
    # Where grants start or expire, in the time of those fees.
    boundaries: tuple[datetime, ...] = field(default=(), name="cuts")
    seller: Seller
    bill_to: BillTo
    issued_at: datetime
    cut: int
    log_checksum: str
    closed_by: ClosedBy | None = None
    skips_zero: bool = False  # whether it is a statement, and no invoice, if it comes to nothing
    amends: str | None = None
    # A reissue makes two copies of the inputs: one that reverses it, and one that stands for it.
    cancels: str | None = None
    replaces: str | None = None
    is_retaxed: bool = False  # whether a reissue has changed its taxes
    voids: str | None = None
    leaves_tax_due: bool = False  # on a write-off that reclaims no tax
    rounding: Decimal | None = None  # of its total, where the seller's rule must not decide it
    # Other subscriptions' parts of the same document. Its items are all here, and none there.
    joined: tuple["InvoiceInputs", ...] = ()

    @classmethod
    def together(cls, parts: Sequence["InvoiceInputs"]) -> "InvoiceInputs":
        first, *others = parts
        if not others:
            return first
        items = tuple(item for part in parts for item in part.items)
        return replace(first, items=items, joined=tuple(replace(its, items=()) for its in others))

    @property
    def sections(self) -> tuple["InvoiceInputs", ...]:
        """One for each subscription. All that follows is about only the first."""
        return (self, *self._joined) if self.joined else (self,)

    @cached_property
    def _joined(self) -> list["InvoiceInputs"]:
        return [replace(its, cancels=self.cancels, issued_at=self.issued_at) for its in self.joined]

    def section_of(self, subscription_id: int | None) -> "InvoiceInputs":
        return next((its for its in self.sections if its.subscription_id == subscription_id), self)

    def with_each(self, change: Callable[["InvoiceInputs"], "InvoiceInputs"]) -> "InvoiceInputs":
        return replace(change(self), joined=tuple(map(change, self.joined)))

    @property
    def all_fixed_tax(self) -> dict[Part, FixedTax]:
        """What its items state, except where `fixed_tax` settles the same charge."""
        amounts, taxes = dict[Part, Decimal](), dict[Part, ByRate]()
        for item in (item for item in self.items if item.tax_amounts):
            part = item.charge_key, item.tax or ZERO
            amounts[part] = total([item.amount], amounts.get(part, ZERO))
            own = dict(zip(rates_of(item.tax), item.tax_amounts, strict=True))
            taxes[part] = summed(taxes.get(part, {}), own)
        stated = (FixedTax.of(part, amount, taxes[part]) for part, amount in amounts.items())
        return {(its.charge, its.tax): its for its in (*stated, *self.fixed_tax)}

    @cached_property
    def as_json(self) -> str:
        return codec.encode(self)

    @property
    def taken_off(self) -> Terms | None:
        """The fees that had been billed ahead, at the tax rate at which it takes them off."""
        now = self.rated_periods[0].terms if self.rated_periods else self.advance_after
        if self.advance_before and now and self.keeps_tax:
            others = self.advance_before.category_taxes | now.category_taxes
            return replace(self.advance_before, tax=now.tax, category_taxes=others)
        return self.advance_before

    @property
    def all_terms(self) -> list[Terms]:
        """Those of its rated periods, then of the fees that it bills ahead and takes off."""
        rated = (its.terms for its in self.rated_periods)
        return [*rated, *filter(None, [self.advance_after, self.advance_before])]

    @property
    def earliest(self) -> datetime:
        """The start of the first period that it bills anything for."""
        return min((terms.period.start for terms in self.all_terms), default=self.issued_at)

    @property
    def month_of_issue(self) -> str:
        """On the customer's clock."""
        return month_of(self.issued_at, ZoneInfo(self.heading.timezone))

    @property
    def seats_ahead(self) -> Terms | None:
        """`advance_after`, if it bills seats, and so rests on events."""
        return ahead if (ahead := self.advance_after) and ahead.levels else None

    def charges(self) -> list[Charge]:
        """What it does to the bill for each period's fees and usage."""
        return [Charge.of(self.subscription_id, *sides) for sides, _ in self._periods()]

    @cached_property
    def parts(self) -> list[Charge]:
        """The same, with each plan's fee in advance apart. These are what grants pay."""
        return [
            replace(part, months=months)
            for sides, months in self._periods()
            for part in Charge.parts(self.subscription_id, *sides)
        ]

    def _periods(self) -> Iterator[tuple[tuple[Terms, Billed, Billed], Months]]:
        advance_before = billed_ahead(self.advance_before, self.boundaries)
        for rated in self.rated_periods:
            before = advance_before
            if rated.billed is not None:
                before = Billed.of(rated.billed, {}, rated.billed_fees, ())
            yield (rated.terms, before, rated.as_billed), rated.months
        if ahead := self.advance_after or (None if self.rated_periods else self.advance_before):
            before = Billed() if self.rated_periods else advance_before
            yield (ahead, before, billed_ahead(self.advance_after, self.boundaries)), {}

    @cached_property
    def wallet_after(self) -> Wallet:
        wallet = self.wallet
        return drawdown.pay(wallet, self.parts, self.heading.currency) if wallet else Wallet((), ())

    @cached_property
    def draws(self) -> list[Draw]:
        return drawdown.draws(self.wallet, self.wallet_after) if self.wallet else []
