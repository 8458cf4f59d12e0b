"""A parent's spend and documents, child by child."""

from collections.abc import Iterable, Sequence
from decimal import Decimal

from meterbook.core.decimals import minus, summed, total
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.spend import PeriodUse
from meterbook.rating.lines import total_of
from meterbook.rating.shares import amounts_by_child


def spend_by_member(periods: Sequence[PeriodUse]) -> dict[str, Decimal]:
    """Whatever the children's shares leave is the parent's own."""
    found = []
    for period in periods:
        children = amounts_by_child(period.lines)
        own = minus(total_of(period.lines), total(children.values()))
        found.append({period.customer: own, **children})
    return summed(*found)


def shares_by_member(documents: Iterable[Invoice]) -> dict[str, Decimal]:
    """With tax. A document in which no child has a part is all the parent's."""
    return summed(
        *(
            {share.customer: share.total for share in its.shares} or {its.customer: its.total}
            for its in documents
        )
    )
