"""Which taxes a customer's charges bear."""

from collections.abc import Iterator
from datetime import date, datetime
from decimal import Decimal
from functools import cache
from itertools import combinations

from msgspec.structs import replace

from meterbook.accounts import tax_services
from meterbook.accounts.account import Account, Customer, Subscription
from meterbook.accounts.tax_services import TaxQuery, TaxServiceFailed
from meterbook.accounts.terms import Terms, currency_of, slices_of
from meterbook.catalog.model import Catalog
from meterbook.catalog.tax_rates import BUILT_IN, STANDARD, NamedRate, problems_with_setting
from meterbook.core import tax_ids
from meterbook.core.decimals import ZERO
from meterbook.core.instants import FOREVER, MICROSECOND
from meterbook.core.money import Currency
from meterbook.core.tax import Tax, TaxRate, TaxTreatment


class Taxes:
    """Under one catalog. It asks a tax service each question once."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._named = catalog, BUILT_IN | catalog.tax_rates
        self._service = cache(tax_services.load)
        self._answers: dict[tuple[str, str, str, date], tuple[TaxRate, ...]] = {}

    def of(
        self, customer: Customer, at: datetime, category: str | None = None, included: bool = False
    ) -> Tax:
        """For a supply at a time. If it is `included`, the amount is the price with its tax."""
        setting = self._catalog.default_tax if customer.tax is None else customer.tax
        if isinstance(setting, tuple):
            day = at.astimezone(customer.zone).date()
            rates = [its for name in setting for its in self._rates(name, customer, category, day)]
        elif category or setting == 0 or (included and setting):  # 0% is a rate, and None is not
            rates = [] if setting is None else [TaxRate(setting)]
        else:
            return setting
        marked = (replace(rate, is_included=included and bool(rate.percent)) for rate in rates)
        return TaxTreatment(tuple(dict.fromkeys(marked)), category)

    def on(self, terms: Terms, customer: Customer, by: datetime = FOREVER) -> Terms:
        """A period is supplied on its last day. What is billed sooner is taxed `by` that time."""
        at, included = min(by, terms.period.end - MICROSECOND), terms.prices_include_tax
        names = (name for part in terms.slices for name in part.plan.tax_categories)
        others = {name: self.of(customer, at, name, included) for name in names}
        return replace(terms, tax=self.of(customer, at, None, included), category_taxes=others)

    def for_account(self, account: Account, currency: Currency, at: datetime) -> Tax:
        """For a one-off or a grant, whose amount includes tax if the customer's prices do."""
        return self.of(
            account.customer, at, None, includes_tax(self._catalog, account, currency, at)
        )

    def _rates(
        self, name: str, customer: Customer, category: str | None, day: date
    ) -> tuple[TaxRate, ...]:
        named = self._named[name]
        if named.service:
            key = name, customer.id, category or STANDARD, day
            if key not in self._answers:
                query = TaxQuery(self._catalog.seller, customer, category or STANDARD, day)
                self._answers[key] = self._ask(name, named, query)
            return self._answers[key]
        if named.exemption:
            return (TaxRate(ZERO, name, named.description, named.exemption, named.note),)
        dated = named.on(day)
        if exemption := dated.exempt_categories.get(category or STANDARD):
            return self._rates(exemption, customer, category, day)
        percent = dated.categories.get(category or STANDARD, dated.percent)
        return (TaxRate(percent, name, named.description, note=named.note),)

    def _ask(self, name: str, named: NamedRate, query: TaxQuery) -> tuple[TaxRate, ...]:
        try:
            rates = tuple(self._service(str(named.service)).rates(query))
            if not all(_is_a_percent(its.percent) for its in rates):
                raise ValueError("each percent must be a Decimal from 0 to 100")
        except Exception as error:
            why = f"the tax service {named.service} gave no rates for {query.customer.id}: {error}"
            raise TaxServiceFailed(why) from error
        found = list[TaxRate]()
        for place, rate in enumerate(rates, 1):
            rate = replace(rate, name=rate.name or name)
            # Two that are alike are both due, as a county's 1% and a city's may be.
            found.append(replace(rate, name=f"{rate.name}-{place}") if rate in found else rate)
        return tuple(found)


def _is_a_percent(value: object) -> bool:
    return isinstance(value, Decimal) and value.is_finite() and 0 <= value <= 100


def includes_tax(catalog: Catalog, account: Account, currency: Currency, at: datetime) -> bool:
    """By their subscription that is nearest in time."""
    if not catalog.has_prices_with_tax:
        return False
    held = [own for own in account.subscriptions if currency_of(catalog, own) == currency]
    if not held:
        default = catalog.default_subscription
        return bool(default and catalog.plans[default.plan].prices_include_tax)
    own = min(held, key=lambda own: max(own.start - at, at - own.span.end, at - at))
    plan = catalog.plans.get(own.plan_at(at))
    return bool(plan and plan.prices_include_tax)


def problems_with_tax(catalog: Catalog, account: Account, before: Account | None) -> Iterator[str]:
    customer = account.customer
    yield from (f"tax: {its}" for its in problems_with_setting(customer.tax, catalog.tax_rates))
    named, names = BUILT_IN | catalog.tax_rates, customer.tax
    exemptions = (
        [named[n].exemption for n in names if n in named] if isinstance(names, tuple) else []
    )
    if (is_reversed := "reverse_charge" in exemptions) and not customer.tax_id:
        yield "tax_id: a reverse charge needs the customer's tax id"
    old = before and (before.customer.tax_id, before.customer.country, before.customer.tax)
    if customer.tax_id and old != (customer.tax_id, customer.country, customer.tax):
        is_strict = is_reversed or bool(customer.country)
        is_new = not before or before.customer.tax_id != customer.tax_id
        problem = tax_ids.problem_with(customer.tax_id, customer.country, is_strict)
        if problem and (is_strict or is_new):
            yield f"tax_id: {problem}"
    if catalog.has_prices_with_tax:
        yield from _mixed_prices(catalog, account)


def _mixed_prices(catalog: Catalog, account: Account) -> Iterator[str]:
    """A grant pays amounts of one kind: with their tax, or without."""

    def kinds(own: Subscription) -> set[bool]:
        slices = slices_of(catalog, account.customer, own, own.open_span)
        return {part.plan.prices_include_tax for part in slices}

    running = [(own, kinds(own)) for own in account.subscriptions if own.open_span.micros > 0]
    if any(len(its) > 1 for _, its in running) or any(
        its != others
        and own.span.overlaps(other.span)
        and currency_of(catalog, own) == currency_of(catalog, other)
        for (own, its), (other, others) in combinations(running, 2)
    ):
        yield (
            "subscriptions: some of their prices would include tax, and some not; end the one"
            " subscription before the other starts"
        )
    spans = [its.span for its in account.customer.commitments]
    if any(True in its and any(map(own.span.overlaps, spans)) for own, its in running):
        yield "commitments: a commitment is before tax, and their plan's prices include it"
