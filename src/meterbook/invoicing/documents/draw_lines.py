"""The lines that show what grants have paid, and any overage."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from meterbook.core.decimals import ZERO, minus, plain, total
from meterbook.core.money import Currency
from meterbook.core.tax import category_of
from meterbook.credits.drawdown import Draw
from meterbook.rating.lines import ChildShare, Line, LineRef


def by_period(draws: Sequence[Draw]) -> Iterator[Draw]:
    """One for each grant and period, whichever of the period's charges it paid."""
    for _, alike in groupby(
        draws,
        lambda draw: (draw.charge.period_key, draw.grant.id, draw.tax, draw.is_overage),
    ):
        first, *others = alike
        amount = total((draw.amount for draw in others), first.amount)
        if (drawn := total((draw.drawn for draw in others), first.drawn)) or amount:
            yield replace(first, amount=amount, drawn=drawn)


def line_of_draw(draw: Draw, currency: Currency) -> Line:
    grant, is_taken = draw.grant, (draw.amount or draw.drawn) > 0
    title = grant.shown_title
    if draw.is_overage:
        percent = grant.step.overage if grant.step else None
        words = f"Usage beyond {title}"
        words += "" if percent is None else f", at {plain(percent)}% of its price"
    elif grant.is_postpaid:
        words = f"{grant.in_words(draw.drawn)} counts toward {title}"
        words += f", which has {grant.in_words(minus(grant.amount, grant.drawn))} to go"
    elif not grant.amount:
        words = f"No longer paid from {title}"
    else:
        words = f"{'Paid from' if is_taken else 'Returned to'} {title}"
        words += f", which has {grant.in_words(total([grant.balance, grant.rolled_over]))} left"
    amount, children = (
        currency.round(minus(ZERO, draw.amount)),
        grant.scope.children if grant.scope else (),
    )
    return Line(
        kind="overage" if draw.is_overage else "prepaid",
        description=words,
        amount=amount,
        shares=(ChildShare(children[0], None, amount),) if len(children) == 1 else (),
        tax_category=category_of(draw.tax),
        grant=grant.id,
        credits=grant.tidy(minus(ZERO, draw.drawn)) if grant.in_credits and draw.drawn else None,
        ref=LineRef("overage" if draw.is_overage else "draw", number=grant.id).text,
    ).with_tax(draw.tax)
