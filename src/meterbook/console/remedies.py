"""The engine's messages name the command that mends a fault. The console names its own page."""

import re

from markupsafe import Markup

from meterbook.core.errors import Fields

_COMMAND = re.compile(r"`meterbook ([^`]+)`")
# By a command's first words: what to call the place, and its address if it has one of its own.
_PLACES = {
    "close": ("a close", None),
    "customers change": ("the form on the customer's page", None),
    "events dismiss": ("“Dismiss them” on the page of events", "/console/events"),
    "events rejected": ("the list of rejected events", "/console/events?only=rejected"),
    "invoices list": ("the list of invoices", "/console/invoices"),
    "payments apply": ("the form on the invoice's page", None),
    "payments list": ("the invoice's page", None),
    "payments reverse": ("“Reverse” on the invoice's page", None),
    "prepaid list": ("the customer's page", None),
    "reviews groups": ("the list of reviews", "/console/reviews"),
    "reviews list": ("the list of reviews", "/console/reviews"),
    "subscriptions change": ("the form on the customer's page", None),
    "subscriptions list": ("the customer's page", None),
    "unbilled": ("the usage that is not billed", "/console/events?only=unbilled"),
}


def on_a_form(fields: Fields) -> str:
    return " and ".join(f"“{name.replace('_', ' ').capitalize()}”" for name in fields.values)


def in_the_console(message: str) -> Markup:
    """A command that has no page stays as it is, for an engineer to run."""
    parts = [Markup()]
    for place, text in enumerate(_COMMAND.split(message)):
        parts.append(_place_of(text) if place % 2 else Markup("{}").format(text))
    return Markup().join(parts)


def _place_of(command: str) -> Markup:
    if not (known := _PLACES.get(" ".join(command.split()[:2]))):
        return Markup("<code>meterbook {}</code>").format(command)
    name, address = known
    return Markup('<a href="{1}">{0}</a>' if address else "{0}").format(name, address)
