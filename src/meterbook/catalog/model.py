"""The catalog, with inheritance and defaults resolved. A percentage is held as its number.

A field's default here is what frozen terms mean when they lack the field, so it never changes.
Where a rule has changed since, the catalog's reader gives today's default.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.catalog.credit_terms import CreditScope, RecurringCredit, problems_with_scope
from meterbook.catalog.limits import Limits
from meterbook.catalog.multipliers import Multiplier
from meterbook.catalog.price_models import PRICE_MODELS, PriceModelName
from meterbook.catalog.price_models.base import PriceKeys, PriceModel
from meterbook.catalog.rate_cards.card import RateCard
from meterbook.catalog.tax_rates import STANDARD, NamedRate, TaxSetting
from meterbook.catalog.tiers import Tier
from meterbook.catalog.values import Filter
from meterbook.core import formula as formulas
from meterbook.core.common_divisor import without_divisor
from meterbook.core.decimals import ZERO, plain, trimmed
from meterbook.core.formula_parser import parse, parse_dimension
from meterbook.core.money import Currency
from meterbook.core.periods import Align, Interval
from meterbook.metering.aggregations import AGGREGATIONS, AggregationName
from meterbook.metering.aggregations.base import Aggregation, CarriedLevel

Adjustments = Literal["next_invoice", "amendment"]
Issue = Literal["automatic", "manual"]
FeeTiming = Literal["arrears", "advance"]
Collection = Literal["send_invoice", "charge_automatically"]
Position = Literal["events", "heartbeats", "partitions", "ignored"]

LONGEST_TEXT = 1_000  # characters
LONGEST_BREAKDOWN = 1_000  # rows
_LARGEST_DIVISOR = 10**12  # so that a value times the divisor stays within the limit on values


class Policy(Struct, frozen=True):
    grace: timedelta = timedelta(hours=6)
    max_age_periods: int = 2
    review_above: Decimal = Decimal(20)
    review_floor: Decimal | None = None  # None is 100 minor units
    adjustments: Adjustments = "next_invoice"
    issue: Issue = "automatic"
    reviews_charge: bool = False  # whether a period's own usage has a size bound
    review_charge_above: Decimal | None = None  # None goes by the customer's history
    skip_zero_invoices: bool = False


class Seller(Struct, frozen=True):
    name: str | None = None
    address: str | None = None
    tax_id: str | None = None
    payment_terms: str | None = None
    footer: str | None = None
    days_to_pay: int = 30
    country: str | None = None
    locale: str | None = None  # for customers who have none of their own
    email: str | None = None
    iban: str | None = None
    round_totals_to: dict[str, Decimal] = {}  # by currency: the least that can be collected


class Series(Struct, frozen=True):
    prefix: str
    first: int = 1
    digits: int = 6


class Numbering(Struct, frozen=True):
    invoice: Series = Series("INV-")
    credit_note: Series = Series("CN-")


# A period whose invoice of zero is skipped still has a document, which only the seller sees.
STATEMENTS = Series("NIL-")


class SourceRule(Struct, frozen=True):
    position: Position = "events"
    idle_after: timedelta | None = None


class Streaming(Struct, frozen=True):
    types: tuple[str, ...]
    brokers: str
    archive: str  # a folder's absolute path, or an s3:// address
    topic: str | None = None  # that producers write to
    source: str | None = None  # what the books call that topic
    keep_keys: timedelta | None = None  # None is for ever


class FieldRule(Struct, frozen=True):
    """Which fields of a type's events are stored. It has one of the two."""

    keep: tuple[str, ...] | None = None  # beside those that meters read
    drop: tuple[str, ...] = ()


class Retention(Struct, frozen=True):
    months: int  # whole ones, before the present one, whose events stay in the database
    move_to: str | None = None  # a folder's absolute path, or an s3:// address; None deletes


class SyncRule(Struct, frozen=True):
    collection: Collection = "send_invoice"


class Meter(Struct, frozen=True, omit_defaults=True):
    event: str
    aggregation: AggregationName
    value: str | None = None
    formula: str | None = None
    default: dict[str, str] = {}
    where: Filter = {}
    unless: tuple[Filter, ...] = ()
    dimensions: tuple[str, ...] = ()
    description: str | None = None
    allow_negative: bool = True
    billable: bool = True
    disclose_inputs: bool = False
    # Limits on text that events bring. Periods that closed without them keep None.
    longest_text: int | None = None
    longest_breakdown: int | None = None
    options: dict[str, Decimal] = {}  # the keys that only its aggregation has
    derive: dict[str, str] = {}  # the formula of each dimension that is not a field
    # Where each value is a transaction's fee: the meter that adds up what they were charged on.
    volume: str | None = None

    @property
    def aggregator(self) -> Aggregation:
        """The rules of the aggregation that it names."""
        return AGGREGATIONS[self.aggregation](self.options, self._divided[1])

    @property
    def expression(self) -> formulas.Formula | None:
        """An event's value, times the aggregator's `divisor`."""
        return self._divided[0]

    @property
    def _divided(self) -> tuple[formulas.Formula | None, int]:
        if not self.formula:
            return self.value, 1
        if self.aggregation == "sum":
            tree, divisor = without_divisor(parse(self.formula))
            if 1 < divisor <= _LARGEST_DIVISOR:
                return tree, divisor
        return parse(self.formula), 1

    @property
    def derivations(self) -> dict[str, formulas.Formula]:
        return {name: parse_dimension(text) for name, text in self.derive.items()}

    @property
    def labels(self) -> dict[str, tuple[str, ...] | None]:
        """For each dimension, the values that it can have, where a formula lists them all."""
        derivations = self.derivations
        return {
            name: formulas.labels(derivations[name]) if name in derivations else None
            for name in self.dimensions
        }

    @property
    def is_level(self) -> bool:
        return self.aggregator.is_level

    @property
    def carries_over(self) -> bool:
        return isinstance(self.aggregator, CarriedLevel)

    @property
    def value_fields(self) -> tuple[str, ...]:
        expression = self.expression
        return () if expression is None else formulas.fields(expression)

    @property
    def value_is_text(self) -> bool:
        return self.aggregator.reads_text and not self.formula

    @property
    def trees(self) -> list[formulas.Formula]:
        """The formulas of its value, unless that is text, and of its derived dimensions."""
        trees = [None if self.value_is_text else self.expression, *self.derivations.values()]
        return [*filter(None, trees)]

    @property
    def number_fields(self) -> tuple[str, ...]:
        found = (name for tree in self.trees for name in formulas.number_fields(tree))
        return tuple(dict.fromkeys(found))

    @property
    def dimension_fields(self) -> tuple[str, ...]:
        """Its dimensions, with each derived one as the fields that it is derived from."""
        trees = (self.derivations.get(name, name) for name in self.dimensions)
        return tuple(dict.fromkeys(name for tree in trees for name in formulas.fields(tree)))

    @property
    def text_fields(self) -> tuple[str, ...]:
        """The fields whose values it keeps: its dimensions', and what a unique count counts."""
        counted = self.value_fields if self.value_is_text else ()
        return tuple(dict.fromkeys([*self.dimension_fields, *counted]))

    @property
    def fields(self) -> tuple[str, ...]:
        read = *self.value_fields, *self.dimension_fields, *self.filter_fields
        return tuple(dict.fromkeys(read))

    @property
    def refuses_negative(self) -> bool:
        aggregator = self.aggregator
        is_amount = aggregator.takes_value and not aggregator.reads_text
        return is_amount and not (self.allow_negative or aggregator.takes_negatives)

    @property
    def refuses_negative_level(self) -> bool:
        return self.aggregator.takes_negatives and not self.allow_negative

    @property
    def filter_fields(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(name for condition in (self.where, *self.unless) for name in condition)
        )

    @property
    def computation(self) -> "Meter":
        """Equal for two meters that give the same quantities."""
        return replace(
            self, description=None, billable=True, disclose_inputs=False, longest_breakdown=None
        )

    def value_of(self, inputs: formulas.Inputs) -> Decimal:
        """An event's value, from its fields. A ValueError says why the event is unreadable."""
        value = formulas.evaluate(self.expression or ZERO, inputs)
        if value < 0 and self.refuses_negative:
            what = self.formula or f"the field {self.value}"
            shown = plain(trimmed(Fraction(value) / self.aggregator.divisor))
            raise ValueError(f"{what} is {shown}, and the meter has no allow_negative = true")
        return value

    def named(self, values: Sequence[str | None]) -> dict[str, str | None]:
        """The values of its dimensions, by name."""
        return dict(zip(self.dimensions, values, strict=False))

    def child_in(self, values: Sequence[str | None]) -> str | None:
        """In a parent's usage, a child's id comes after the values of the dimensions."""
        return values[-1] if len(values) > len(self.dimensions) else None

    def as_count(self) -> "Meter":
        """A meter that only counts the events that this one reads."""
        return Meter(
            self.event, "count", default=self.default, where=self.where, unless=self.unless
        )


class Price(Struct, frozen=True, omit_defaults=True):
    meter: str
    model: PriceModelName = "unit"
    where: Filter = {}
    price: Decimal = Decimal(0)
    per: Decimal = Decimal(1)
    size: Decimal = Decimal(1)
    included: Decimal | None = None
    tiers: tuple[Tier, ...] = ()
    description: str | None = None
    options: dict[str, Decimal] = {}  # the keys that only its model has
    tax_category: str | None = None  # None is its plan's

    @property
    def price_model(self) -> PriceModel:
        """The rules of the model that it names."""
        keys = PriceKeys(self.price, self.per, self.size, self.tiers, self.options)
        return PRICE_MODELS[self.model](keys)

    @property
    def is_by_the_unit(self) -> bool:
        """Whether every unit costs the same, from the first."""
        return self.price_model.is_proportional and self.included is None

    def is_for_same_usage(self, other: "Price") -> bool:
        if self.meter != other.meter:
            return False
        mine, theirs = ({k: set(v) for k, v in price.where.items()} for price in (self, other))
        return mine == theirs

    def matches(self, dimensions: Mapping[str, str | None]) -> bool:
        return all(dimensions.get(name) in values for name, values in self.where.items())


class Plan(Struct, frozen=True):
    name: str
    currency: Currency
    interval: Interval = "month"
    fee: Decimal | None = None
    fee_timing: FeeTiming = "arrears"
    minimum: Decimal | None = None
    prices: tuple[Price, ...] = ()
    policy: Policy = Policy()
    description: str | None = None
    prorate_included: bool = False
    # Whether the period's allowances form one pool. If not, a price has its own, whole.
    pools_included: bool = False
    # Whether a quantity of zero needs a price, and has a line even where it costs nothing.
    rates_zero_usage: bool = True
    rate_cards: tuple[RateCard, ...] = ()  # for usage that none of `prices` takes
    multipliers: tuple[Multiplier, ...] = ()
    in_advance: tuple[str, ...] = ()  # the meters, such as seats, that are billed in advance
    credit: RecurringCredit | None = None
    credit_rate: Decimal | None = None  # the price of one credit, if its prices are in credits
    in_credits: tuple[str, ...] = ()  # the meters whose prices are; none means all in arrears
    tax_category: str | None = None
    prices_include_tax: bool = False

    @property
    def tax_categories(self) -> list[str]:
        """Those that its charges are in, apart from the standard one."""
        named = dict.fromkeys([self.tax_category, *(price.tax_category for price in self.prices)])
        return [name for name in named if name and name != STANDARD]

    @property
    def meters(self) -> tuple[str, ...]:
        by_card = (meter for card in self.rate_cards for meter in card.per)
        return tuple(dict.fromkeys([*(price.meter for price in self.prices), *by_card]))

    @property
    def prefixes(self) -> set[str]:
        """The dimensions that its rate cards match only by prefix."""
        return {name for card in self.rate_cards for name in card.prefixes}

    @property
    def fee_in_advance(self) -> Decimal | None:
        return self.fee if self.fee_timing == "advance" else None

    @property
    def bills_ahead(self) -> bool:
        return bool(self.fee_in_advance or self.in_advance)

    @property
    def review_floor(self) -> Decimal:
        floor = self.policy.review_floor
        return self.currency.from_minor_units(100) if floor is None else floor

    def credit_rate_of(self, meter: str) -> Decimal | None:
        """None if the meter's prices are in money."""
        is_named = meter in self.in_credits or not (self.in_credits or meter in self.in_advance)
        return self.credit_rate if is_named else None

    def price_for(self, meter: str, dimensions: Mapping[str, str | None]) -> int | None:
        """The place in `prices` of the first that takes this usage."""
        for place, price in enumerate(self.prices):
            if price.meter == meter and price.matches(dimensions):
                return place
        return None


class Replacement(Struct, frozen=True):
    """A dated price change. With no offset, `at` is on each customer's own clock."""

    old: str
    new: str
    at: datetime


class DefaultSubscription(Struct, frozen=True):
    plan: str
    start: datetime  # as written
    align: Align = "calendar"
    discount: Decimal | None = None


class Catalog(Struct, frozen=True, dict=True):
    policy: Policy = Policy()
    seller: Seller = Seller()
    numbering: Numbering = Numbering()
    sources: dict[str, SourceRule] = {}
    sync: dict[str, SyncRule] = {}  # by payment processor
    stripe_customer_keys: dict[str, str] = {}  # by event name: the key in its payload
    meters: dict[str, Meter] = {}
    plans: dict[str, Plan] = {}
    replacements: tuple[Replacement, ...] = ()
    default_subscription: DefaultSubscription | None = None
    rate_cards: dict[str, RateCard] = {}
    limits: dict[str, Limits] = {}  # by plan; apart from it, since a close freezes a plan
    streaming: Streaming | None = None
    tax_rates: dict[str, NamedRate] = {}
    default_tax: TaxSetting | None = None  # for customers who have none of their own
    account_codes: dict[str, str] = {}  # in the seller's own ledger, by our account's name
    events: dict[str, FieldRule] = {}  # by type
    retention: Retention | None = None

    @cached_property
    def has_manual_issue(self) -> bool:
        policies = self.policy, *(plan.policy for plan in self.plans.values())
        return any(policy.issue == "manual" for policy in policies)

    @cached_property
    def has_prices_with_tax(self) -> bool:
        return any(plan.prices_include_tax for plan in self.plans.values())

    @cached_property
    def streamed_types(self) -> frozenset[str]:
        """A level depends on the order of all its events, so the books keep those one by one."""
        carried = (meter.event for meter in self.meters.values() if meter.carries_over)
        return frozenset(self.streaming.types if self.streaming else ()).difference(carried)

    @cached_property
    def bills_ahead(self) -> bool:
        return any(plan.bills_ahead for plan in self.plans.values())

    @cached_property
    def has_seats_in_advance(self) -> bool:
        return any(plan.in_advance for plan in self.plans.values())

    @cached_property
    def has_recurring_credit(self) -> bool:
        return any(plan.credit for plan in self.plans.values())

    @cached_property
    def has_limits(self) -> bool:
        return any(its.can_refuse or its.invoice_threshold for its in self.limits.values())

    def problems_with(self, scope: CreditScope | None) -> Iterator[str]:
        """For credit that is a customer's, whatever plan they have."""
        plans = self.plans.values()
        priced = (name for plan in plans for name in plan.meters if name not in plan.in_advance)
        if scope:
            yield from problems_with_scope(scope, {n: self.meters[n].labels for n in priced})
            if scope.in_credits and not any(plan.credit_rate for plan in plans):
                yield "no plan has prices in credits; give one a credit_rate"
