"""Reads a commitment, and writes it back as a catalog table."""

from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from meterbook.accounts.commitments.model import Commitment, Instalment, Invoicing, Per
from meterbook.catalog import values
from meterbook.catalog.credit_terms import (
    USUAL_PRIORITY,
    read_credits,
    read_optional_scope,
    read_priority,
    scope_table,
)
from meterbook.catalog.section import Section
from meterbook.core.decimals import plain, total
from meterbook.core.money import Currency

USUAL_NAME = "commitment"

Instants = Callable[[object], datetime]


def read_commitment(section: Section, instant: Instants) -> Commitment | None:
    before = len(section.problems)
    name = section.get("name", values.name) or USUAL_NAME
    start, end = section.need("start", instant), section.need("end", instant)
    sizes = section.given(amount=_ramp(values.positive), credits=_ramp(read_credits))
    given = section.given(
        per=values.choice(Per),
        price=values.amount,
        invoice=values.choice(Invoicing),
        overage=_overage,
        rollover=values.portion,
        priority=read_priority,
        currency=lambda code: Currency.of(values.name(code)).code,
    )
    instalments = [_instalment(table, instant) for table in section.listed_tables("instalments")]
    scope = read_optional_scope(section, "credits" in section)
    _check_keys(section)
    section.finish()
    if start and end and end <= start:
        section.complain("end", "must be after start")
    if not (start and end) or len(section.problems) > before:
        return None
    (amounts,) = sizes.values()
    if len(amounts) > 1:
        given.setdefault("per", "year")
    return Commitment(
        name=name,
        start=start,
        end=end,
        amounts=amounts,
        instalments=tuple(sorted(filter(None, instalments))),
        scope=scope,
        **given,
    )


def _check_keys(section: Section) -> None:
    if ("amount" in section) == ("credits" in section):
        section.complain(None, "needs one of amount and credits")
    if section.holds("invoice", "as_used"):
        only_prepaid = "credits", "price", "instalments", "rollover", "priority"
        section.forbid(only_prepaid, 'is only for a prepaid commitment, and this one is "as_used"')
    elif "credits" in section and "price" not in section:
        section.complain("price", "is required, to say what the credits cost in all")
    elif "invoice" in section:
        section.forbid(["instalments"], "says when to invoice, and so does invoice; give one")


def _overage(value: object) -> Decimal:
    if (percent := values.percent(value)) < 100:
        meant = plain(total([percent, Decimal(100)]))
        raise ValueError(f'is of the usual price, so for that much extra write "{meant}%"')
    return percent


def _ramp(read: Callable[[object], Decimal]) -> Callable[[object], tuple[Decimal, ...]]:
    def read_all(value: object) -> tuple[Decimal, ...]:
        if not (amounts := tuple(map(read, values.one_or_many(value)))):
            raise ValueError("lists no amount")
        return amounts

    return read_all


def _instalment(section: Section, instant: Instants) -> Instalment | None:
    at, amount = section.need("at", instant), section.need("amount", values.positive)
    section.finish()
    return Instalment(at, amount) if at and amount else None


def commitment_table(
    commitment: Commitment, written: Callable[[datetime], date | None]
) -> dict[str, Any]:
    first, *later = amounts = [*map(plain, commitment.amounts)]
    table = {
        "name": commitment.name,
        "start": written(commitment.start),
        "end": written(commitment.end),
        "credits" if commitment.in_credits else "amount": amounts if later else first,
        "per": commitment.per,
        "currency": commitment.currency,
        "price": None if commitment.price is None else plain(commitment.price),
        "invoice": None if commitment.invoice == "upfront" else commitment.invoice,
        "instalments": [
            {"at": written(instalment.at), "amount": plain(instalment.amount)}
            for instalment in commitment.instalments
        ],
        "overage": values.written_percent(commitment.overage),
        "rollover": values.written_percent(commitment.rollover),
        "priority": None if commitment.priority == USUAL_PRIORITY else commitment.priority,
        **scope_table(commitment.scope),
    }
    return {key: value for key, value in table.items() if value not in (None, [])}
