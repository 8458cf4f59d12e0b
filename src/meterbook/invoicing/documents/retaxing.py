"""A document's inputs under other taxes. Nothing else about them changes."""

from collections.abc import Callable

from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.core.periods import Span
from meterbook.core.tax import Tax
from meterbook.credits.wallet import Allocation
from meterbook.invoicing.documents.inputs import InvoiceInputs, Item

OfPeriod = Callable[[Span, str | None], Tax]  # by the period, and the tax category


def with_taxes(
    inputs: InvoiceInputs, of_period: OfPeriod, of_item: Callable[[Item], Tax]
) -> InvoiceInputs:
    def allocation(old: Allocation) -> Allocation:
        taxes = {name: of_period(old.charge.period, name) for name in old.charge.by_category}
        return replace(old, charge=old.charge.with_taxes(taxes))

    def item(old: Item) -> Item:
        return old if (tax := of_item(old)) == old.tax else replace(old, tax=tax, tax_amounts=())

    def section(old: InvoiceInputs) -> InvoiceInputs:
        wallet = old.wallet
        return replace(
            old,
            rated_periods=tuple(
                replace(its, terms=terms_with_taxes(its.terms, of_period))
                for its in old.rated_periods
            ),
            advance_before=old.advance_before and terms_with_taxes(old.advance_before, of_period),
            advance_after=old.advance_after and terms_with_taxes(old.advance_after, of_period),
            keeps_tax=bool(old.advance_before),
            wallet=wallet
            and replace(wallet, allocations=tuple(map(allocation, wallet.allocations))),
            # A pair that moved a credit to its charge's rate would now move it nowhere.
            items=tuple(item(its) for its in old.items if its.kind != "retax"),
            fixed_tax=(),
        )

    return inputs.with_each(section)


def terms_with_taxes(terms: Terms, of_period: OfPeriod) -> Terms:
    others = {name: of_period(terms.period, name) for name in terms.category_taxes}
    return replace(terms, tax=of_period(terms.period, None), category_taxes=others)


def without_taxes(inputs: InvoiceInputs) -> InvoiceInputs:
    return with_taxes(inputs, lambda *_: None, lambda _: None)
