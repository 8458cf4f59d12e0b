"""Lowers what Stripe asks of a customer: by a credit note, an outside payment, or the balance."""

from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import partial

from meterbook.core.decimals import round_half_up
from meterbook.integrations.payments.processor import Remote
from meterbook.integrations.stripe.amounts import minor, rate_data
from meterbook.integrations.stripe.client import (
    ADJUSTMENT,
    CHECKSUM,
    NUMBER,
    TURN,
    Client,
    Object,
    mark,
    marks,
    seconds,
    step_of,
)
from meterbook.invoicing.documents.invoice import Invoice


def credit(client: Client, note: Invoice, against: Remote, amount: Decimal, turn: int) -> None:
    code, api = note.currency, client.api.credit_notes
    units, ours = minor(amount, code), marks(note) | _turn(turn)

    def create(key: str) -> Object:
        memo = f"{note.number}: " + (
            f"Cancels {note.cancels}" if note.cancels else f"Adjusts {note.period}"
        )
        asked: Object = {
            "invoice": against.id,
            "credit_amount": max(units - minor(against.remaining, code), 0) or None,
            "effective_at": seconds(note.issued_at) if note.issued_at <= client.now else None,
            "memo": memo,
            "metadata": ours,
        }
        taxes = list(_taxes(client, note, against, units))
        net = units - sum(tax["amount"] for tax, is_included in taxes if not is_included)
        if taxes and net > 0:
            line = {"type": "custom_line_item", "description": memo, "quantity": 1}
            asked["lines"] = [line | {"unit_amount": net, "tax_amounts": [its for its, _ in taxes]}]
        else:
            asked["amount"] = units
        return client.call(api.create, asked, key=key)

    name = step_of(note, f"credit-{turn}" if turn else "credit")
    client.once(name, lambda: _with(ours, client.listed(api, customer=against.customer)), create)


def waive(client: Client, cause: Invoice, invoice: Remote, amount: Decimal, turn: int) -> None:
    """With no `credit_amount`, Stripe refuses it if the customer has paid in the meantime."""
    api, ours = client.api.credit_notes, marks(cause) | _turn(turn) | {ADJUSTMENT: "yes"}
    asked = {
        "invoice": invoice.id,
        "amount": minor(amount, cause.currency),
        "memo": f"{cause.number}: no longer to be paid",
        "metadata": ours,
    }
    client.once(
        step_of(cause, f"waive-{turn}"),
        lambda: _with(ours, client.listed(api, customer=invoice.customer)),
        partial(client.call, api.create, asked),
    )


def _taxes(
    client: Client, note: Invoice, against: Remote, units: int
) -> Iterator[tuple[Object, bool]]:
    """In proportion, if only part of the note is sent. Each must name a rate of the invoice."""
    if not (taxes := [tax for tax in note.taxes if tax.taxable < 0 and tax.amount <= 0]):
        return
    rates = {}
    for tax in client.call(client.api.invoices.retrieve, against.id)["total_taxes"] or ():
        rate = client.call(client.api.tax_rates.retrieve, tax["tax_rate_details"]["tax_rate"])
        rates[_likeness(rate)] = rate["id"]
    share = Fraction(units) / Fraction(note.total)
    for tax in taxes:
        if rate_id := rates.get(_likeness(rate_data(tax.rate))):
            amount, taxable = (
                int(round_half_up(Fraction(its) * share, 0)) for its in (tax.amount, tax.taxable)
            )
            yield (
                {"amount": amount, "taxable_amount": taxable, "tax_rate": rate_id},
                tax.is_included,
            )


def _likeness(rate: Object) -> tuple[str, bool, Decimal]:
    return rate["display_name"], rate["inclusive"], Decimal(str(rate["percentage"]))


def change_balance(
    client: Client, cause: Invoice, customer: str, amount: Decimal, turn: int, is_adjustment: bool
) -> None:
    api, ours = client.api.customers.balance_transactions, marks(cause) | _turn(turn)
    ours |= {ADJUSTMENT: "yes"} if is_adjustment else {}
    asked = {
        "amount": minor(amount, cause.currency),
        "currency": cause.currency.lower(),
        "description": f"{cause.number}" + ": settled in another way" * is_adjustment,
        "metadata": ours,
    }
    client.once(
        step_of(cause, f"{'adjust' if is_adjustment else 'balance'}-{turn}"),
        lambda: _with(ours, client.listed(api, customer)),
        partial(client.call, api.create, customer, asked),
    )


def report_payment(client: Client, invoice: Remote, amount: Decimal) -> None:
    """As a payment record with our mark, so that it is never booked when it comes back."""
    api, code, now = client.api, invoice.currency, seconds(client.now)
    name = f"{invoice.id}-paid-{len(invoice.reported)}"
    asked = {
        "amount_requested": {"currency": code.lower(), "value": minor(amount, code)},
        "initiated_at": now,
        "outcome": "guaranteed",
        "guaranteed": {"guaranteed_at": now},
        "customer_details": {"customer": invoice.customer},
        "payment_method_details": {"type": "custom", "custom": {"display_name": "Outside Stripe"}},
        "description": f"Recorded in Meterbook for {invoice.number}",
        "metadata": {NUMBER: invoice.number, CHECKSUM: invoice.checksum},
    }

    def has_changed() -> Object | None:
        found = client.call(api.invoices.retrieve, invoice.id)
        is_same = found["amount_remaining"] == minor(invoice.remaining, code)
        return None if is_same and found["status"] in ("open", "uncollectible") else found

    def attach(key: str) -> Object:
        # Two runs may each make a record. They share the key to attach it, so only one pays.
        report = api.payment_records.report_payment
        record = client.call(report, asked)
        which = {"payment_record": record["id"]}
        return client.call(api.invoices.attach_payment, invoice.id, which, key=key)

    client.once(name, has_changed, attach)


def _turn(turn: int) -> dict[str, str]:
    return {TURN: str(turn)} if turn else {}


def _with(ours: dict[str, str], among: Iterator[Object]) -> Object | None:
    names = NUMBER, CHECKSUM, TURN, ADJUSTMENT
    same = (its for its in among if all(mark(its, name) == ours.get(name, "") for name in names))
    return next(same, None)
