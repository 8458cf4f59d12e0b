"""A customer's keys as the fields of a form, and from a sent form to only what was touched.

Beside each field, the form carries what it first showed. So it never sends back a value that
someone else has changed since.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal
from zoneinfo import available_timezones

from msgspec import Struct

from meterbook.accounts.account import Customer
from meterbook.accounts.reading import customer_table
from meterbook.catalog.model import Catalog
from meterbook.catalog.section import key_path
from meterbook.catalog.tax_rates import BUILT_IN
from meterbook.core.decimals import plain
from meterbook.core.errors import Refused, quoted
from meterbook.core.instants import FOREVER, MICROSECOND

_FLAGS: dict[str, bool | str] = {"true": True, "false": False, "": ""}
_TOP_UP = ("top_up.below", "top_up.amount", "top_up.cap")


class Field(Struct, frozen=True):
    name: str  # a key of the customer, or one inside it, as in quotas.tokens
    label: str
    kind: Literal["text", "amount", "lines", "tick", "choice"] = "text"
    hint: str = ""
    options: Sequence[tuple[str, str]] = ()  # of a choice; or suggestions for text

    def tidy(self, text: str) -> str:
        """As a browser would send it back untouched."""
        return ("\n" if self.kind == "lines" else "").join(text.splitlines()).strip()

    @property
    def place(self) -> str:
        """As the engine names it in a mistake."""
        key, _, inner = self.name.partition(".")
        return key_path(key, inner) if inner else key


Groups = dict[str, list[Field]]  # by heading


@cache
def _zones() -> list[tuple[str, str]]:
    return [(name, "") for name in sorted(available_timezones()) if "/" in name or name == "UTC"]


def detail_fields(customer: Customer, catalog: Catalog) -> Groups:
    taxes = [(name, "") for name in (*catalog.tax_rates, *BUILT_IN)]
    zones = _zones()
    ids = customer.external_ids
    return {
        "On their invoices": [
            Field("name", "Name"),
            Field("email", "Email", hint="Where a payment processor sends invoices."),
            Field("address", "Address", "lines"),
            Field("country", "Country", hint="Two letters, as in DE."),
            Field("locale", "Language and region", hint="As in de or fr_CA."),
            Field("po_number", "PO number"),
            Field("tax", "Tax", "text", "As in 8.5% or gst+pst. Blank is the usual.", taxes),
            Field("tax_id", "Tax id"),
        ],
        "Billing": [
            Field(
                "timezone", "Time zone", "text", "Their periods begin by it. Blank is UTC.", zones
            ),
            Field("hold", "On hold: issue nothing to them", "tick"),
            Field("parent", "Paid for by", hint="Their parent's id. Blank if they pay themselves."),
        ],
        "In other systems": [Field(f"external_ids.{system}", f"Id in {system}") for system in ids]
        if isinstance(ids, dict)
        else [Field("external_ids", "External ids", "lines", "One on each line.")] * bool(ids),
    }


def limit_fields(_: Customer, catalog: Catalog) -> Groups:
    choices = [("", "As their plan says"), ("true", "Yes"), ("false", "No")]
    return {
        "Refuse their requests": [
            Field("spend_limit", "Spend limit", "amount", "For each period, before tax."),
            Field("prepaid_only", "Prepaid only", "choice", "Once they have no credit.", choices),
            *(Field(f"quotas.{name}", f"Quota of {name}", "amount") for name in catalog.meters),
        ],
        "Act as they spend": [
            Field(
                "spend_thresholds",
                "Spend thresholds",
                "lines",
                "One on each line. A webhook says when each is reached.",
            ),
            Field(
                "invoice_threshold",
                "Invoice threshold",
                "amount",
                "Invoice them in mid-period whenever so much is unbilled.",
            ),
        ],
        "Sell them credit when it is low": [
            Field("top_up.below", "Top up below", "amount"),
            Field("top_up.amount", "Amount of a top-up", "amount"),
            Field("top_up.cap", "Most in one period", "amount"),
            Field("top_up.currency", "Currency", hint="Only if they are billed in several."),
            Field("top_up.when_paid", "A top-up is usable only once it is paid", "tick"),
        ],
    }


def each(groups: Groups) -> list[Field]:
    return [field for fields in groups.values() for field in fields]


def values_of(customer: Customer, fields: Sequence[Field]) -> dict[str, str]:
    table = customer_table(customer) if customer.id else {}
    table["parent"] = customer.parent_at(FOREVER - MICROSECOND)

    def text(field: Field) -> str:
        key, _, inner = field.name.partition(".")
        value = table.get(key, {}).get(inner) if inner else table.get(key)
        if isinstance(value, list | tuple):
            return ("\n" if field.kind == "lines" else "+").join(map(_written, value))
        return "" if value is None else _written(value)

    return {field.name: field.tidy(text(field)) for field in fields}


def _written(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, str) else plain(value)


class Sent(Struct, frozen=True):
    """A form as it came back, beside the customer as they now are."""

    fields: Sequence[Field]
    form: Mapping[str, str]
    present: Mapping[str, str]

    def _first_shown(self, field: Field) -> str:
        return field.tidy(self.form.get(f"was.{field.name}", ""))

    @property
    def touched(self) -> dict[str, str]:
        """A field that the form did not have, such as that of a new meter, is not touched."""
        had = (field for field in self.fields if f"was.{field.name}" in self.form)
        typed = ((field, field.tidy(self.form.get(field.name, ""))) for field in had)
        return {field.name: text for field, text in typed if text != self._first_shown(field)}

    def details(self) -> dict[str, Any]:
        """For a request, in which empty text clears a key."""
        touched, details = self.touched, dict[str, Any]()
        for field in (field for field in self.fields if field.name in touched):
            text, now = touched[field.name], self.present[field.name]
            if now not in (text, self._first_shown(field)):
                raise Refused(
                    f"while you had this open, someone else changed “{field.label}” to"
                    f" {quoted(now) if now else 'nothing'}; save again to overwrite that"
                )
            key, _, inner = field.name.partition(".")
            if inner:
                details.setdefault(key, {})[inner] = text
            else:
                details[key] = _value(field, text)
        if "top_up" in details and not any(map({**self.present, **touched}.get, _TOP_UP)):
            details["top_up"] = ""
        return details | self._new_external_id(details.get("external_ids", {}))

    def _new_external_id(self, changed: Mapping[str, str]) -> dict[str, Any]:
        system, its_id = (self.form.get(name, "").strip() for name in ("system", "external_id"))
        if not (system or its_id):
            return {}
        if not (system and its_id):
            raise Refused("a new external id needs both the system and their id in it")
        if self.present.get(f"external_ids.{system}", its_id) != its_id:
            raise Refused(f"they already have an id in {system}; change it in its own field")
        if "external_ids" in self.present:
            raise Refused("they now have a list of external ids; add this one to it")
        return {"external_ids": {**changed, system: its_id}}


def _value(field: Field, text: str) -> object:
    if field.kind == "tick":
        return bool(text)
    if field.kind == "choice":
        return _FLAGS.get(text, text)
    if field.name in ("spend_thresholds", "external_ids"):
        return [line.strip() for line in text.splitlines() if line.strip()]
    return text
