"""Takes out of a bundle whatever is not the customer's own."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

import pyarrow as pa
from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.catalog.model import Meter, Price
from meterbook.catalog.values import Filter
from meterbook.core import codec, names
from meterbook.core.field_sets import FieldSet
from meterbook.core.formula import field_name, field_path, field_value
from meterbook.invoicing.documents.inputs import InvoiceInputs, RatedPeriod
from meterbook.metering.readings import results_of


class Redactor:
    """Show it every event of the bundle, then ask it for the terms."""

    def __init__(self, inputs: InvoiceInputs) -> None:
        # The meters whose formulas stay ours, each with the fields that have their results instead.
        self._private: dict[tuple[str, ...], Meter] = {}
        self._inputs = inputs.with_each(self._section_without_formulas)
        every = (
            terms
            for section in self._inputs.sections
            for terms in (section.advance_after, *(rated.terms for rated in section.rated_periods))
            if terms
        )
        meters = [meter for terms in every for meter in terms.meters.values()]
        self._read = {
            kind: FieldSet(
                (name for meter in meters if meter.event == kind for name in meter.fields),
                any_spelling=True,
            )
            for kind in {meter.event for meter in meters}
        }
        self._chosen_by = {
            name: ".".join(field_path(name))
            for meter in meters
            for name in (
                *meter.dimension_fields,
                *meter.where,
                *(key for condition in meter.unless for key in condition),
            )
        }
        self._own_fields = {key for keys in self._private for key in keys}
        self._seen: dict[str, set[str]] = defaultdict(lambda: {""})

    def _section_without_formulas(self, inputs: InvoiceInputs) -> InvoiceInputs:
        rated_periods = tuple(
            replace(rated, terms=self._without_formulas(rated.terms))
            for rated in inputs.rated_periods
        )
        before, after = (
            terms and self._without_formulas(terms)
            for terms in (inputs.advance_before, inputs.advance_after)
        )
        return replace(
            inputs, rated_periods=rated_periods, advance_before=before, advance_after=after
        )

    def _without_formulas(self, terms: Terms) -> Terms:
        """A formula and its inputs may show what the usage cost us, and so our margin."""
        meters = {
            name: self._as_fields(name, meter)
            if (meter.formula or meter.derive) and not meter.disclose_inputs
            else meter
            for name, meter in terms.meters.items()
        }
        return replace(terms, meters=meters)

    def _as_fields(self, name: str, meter: Meter) -> Meter:
        parts = (name, *(f"{name}, {dimension}" for dimension in meter.derive))
        keys = tuple(f"metered: {part.replace('`', '')}" for part in parts)
        while self._private.setdefault(keys, meter) != meter:  # another period's differs
            keys = tuple(f"{key}+" for key in keys)
        value, *derived = (f"`{key}`" for key in keys)
        plain = replace(meter, derive=dict(zip(meter.derive, derived, strict=True)))
        # Filters may name inputs, and are not needed: what they leave out gets no result.
        if meter.formula:
            plain = replace(plain, formula=None, value=field_name(value), where={}, unless=())
            if (divisor := meter.aggregator.divisor) > 1:
                plain = replace(plain, formula=f"{value} / {divisor}", value=None)
        else:
            plain = replace(plain, where={field_name(value): ("true",)}, unless=())
        return replace(plain, default={k: v for k, v in meter.default.items() if k in plain.fields})

    def metered(self, events: pa.Table) -> dict[int, dict[str, str]]:
        """By seq: the results of the formulas that stay ours, as fields."""
        found: dict[int, dict[str, str]] = defaultdict(dict)
        for keys, meter in self._private.items():
            for seq, (value, *derived) in results_of(events, meter).items():
                named = zip(keys, [value if meter.formula else "true", *derived], strict=True)
                found[seq] |= {key: result for key, result in named if result is not None}
        return found

    def data(self, kind: str, data: str, metered: Mapping[str, str]) -> str:
        """Just the fields that the meters read. Others may be the seller's own, such as a cost."""
        kept = self._read[kind].only(codec.decode_exact(data))
        kept = {key: kept[key] for key in kept if key not in self._own_fields} | dict(metered)
        for name, header in self._chosen_by.items():
            if (value := field_value(kept, header)) is not None:
                self._seen[name].add(
                    _comparable(value if isinstance(value, str) else codec.encode(value))
                )
        return codec.encode(kept)

    def terms(self) -> InvoiceInputs:
        """Filters keep only values that these events have, and a price that none can match goes."""
        return self._inputs.with_each(
            lambda own: replace(
                own, rated_periods=tuple(map(self._rated_period, own.rated_periods))
            )
        )

    def _rated_period(self, rated_period: RatedPeriod) -> RatedPeriod:
        terms = rated_period.terms
        on_invoice = {(line.slice, line.price_place) for line in rated_period.rated}

        def price(place: int, number: int, other: Price) -> Price:
            where = self._narrowed(other.where, terms.meters[other.meter])
            if (place, number) in on_invoice or all(where.values()):
                return replace(other, where=where)
            return Price(other.meter, where=dict.fromkeys(where, ()))  # it keeps its place

        slices = tuple(
            replace(
                part,
                plan=replace(
                    part.plan,
                    prices=tuple(price(place, *item) for item in enumerate(part.plan.prices)),
                ),
            )
            for place, part in enumerate(terms.slices)
        )
        meters = {name: self._meter(meter) for name, meter in terms.meters.items()}
        return replace(rated_period, terms=replace(terms, slices=slices, meters=meters))

    def _meter(self, meter: Meter) -> Meter:
        unless = (self._narrowed(condition, meter) for condition in meter.unless)
        where = self._narrowed(meter.where, meter)
        return replace(
            meter,
            where=where,
            unless=tuple(condition for condition in unless if all(condition.values())),
        )

    def _narrowed(self, wanted: Filter, meter: Meter) -> Filter:
        def is_seen(name: str, value: str) -> bool:
            if name in meter.derive and meter.disclose_inputs:
                return True
            field = field_name(meter.derive[name]) if name in meter.derive else name
            return value in self._seen[field] or value == meter.default.get(field)

        return {
            name: tuple(value for value in values if is_seen(name, value))
            for name, values in wanted.items()
        }


_comparable = lru_cache(maxsize=10_000)(names.comparable)
