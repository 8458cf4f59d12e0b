"""Stripe's events, from a webhook or from its list."""

import json
from collections.abc import Sequence
from datetime import timedelta

import stripe

from meterbook.core.errors import InvalidFile, Unauthorized
from meterbook.integrations.payments.processor import Hint
from meterbook.integrations.stripe.client import NUMBER, Client, Object, seconds

SECRET = "METERBOOK_STRIPE_WEBHOOK_SECRET"
TYPES = (  # the list takes at most 20
    *(f"invoice.{what}" for what in ("finalized", "updated", "paid", "overpaid", "voided")),
    *("invoice.payment_failed", "invoice.marked_uncollectible", "payment_intent.canceled"),
    *("credit_note.created", "credit_note.voided", "refund.updated", "refund.failed"),
    *("charge.succeeded", "charge.failed", "charge.refunded"),
    *("charge.dispute.funds_withdrawn", "charge.dispute.funds_reinstated"),
)

_KEPT = timedelta(days=29)  # Stripe keeps them for 30
_OVERLAP = timedelta(minutes=5)  # an event may be listed a little after its time


def since(client: Client, cursor: str | None) -> tuple[Sequence[Hint] | None, str]:
    """The cursor is a time on Stripe's clock. An event's id would be forgotten with the event."""
    asked = {"types": list(TYPES), "created": {"gte": int(cursor or 0)}}
    page = client.call(client.api.events.list, asked | {"limit": 100})
    after = str(seconds(client.now - _OVERLAP))
    if not cursor or int(cursor) < seconds(client.now - _KEPT):
        return None, after
    events = list(page["data"])
    if page["has_more"]:
        events += client.listed(client.api.events, **asked, starting_after=events[-1]["id"])
    return [_hint(event["data"]["object"]) for event in events], after


def signed(body: bytes, signature: str, secret: str) -> Hint | None:
    if not secret:
        raise Unauthorized(f"this server takes no webhooks from Stripe, as it has no {SECRET}")
    try:
        stripe.WebhookSignature.verify_header(
            body.decode(), signature, secret, stripe.Webhook.DEFAULT_TOLERANCE
        )
    except (stripe.SignatureVerificationError, ValueError, TypeError):
        raise Unauthorized("the Stripe-Signature header is wrong, or too old") from None
    try:
        event = json.loads(body)
        return _hint(event["data"]["object"]) if event["type"] in TYPES else None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InvalidFile("this is not one of Stripe's snapshot events") from None


def _hint(about: Object) -> Hint:
    """An event has the shape of the account's own API version. These fields are in every one."""
    named = (
        about.get("customer"),
        about.get("payment_intent") or about.get("charge"),
        (about.get("metadata") or {}).get(NUMBER),
    )
    return Hint(*(name if isinstance(name, str) else None for name in named))
