"""The elements of a Cross Industry Invoice. The standard forbids an empty one."""

from datetime import date
from decimal import Decimal
from xml.etree.ElementTree import Element

from meterbook.invoicing.documents.rendering.printable import printable


def group(name: str, *children: Element | None) -> Element | None:
    element = Element(_qualified(name))
    element.extend(child for child in children if child is not None)
    return element if len(element) else None


def field(name: str, value: str | Decimal | None, **attributes: str) -> Element | None:
    text = f"{value:f}" if isinstance(value, Decimal) else printable(value or "").strip()
    element = Element(_qualified(name), attributes)
    element.text = text
    return element if text else None


def day(name: str, when: date) -> Element | None:
    return group(name, field("udt:DateTimeString", when.isoformat().replace("-", ""), format="102"))


def period(first: date, last: date) -> Element | None:
    return group("BillingSpecifiedPeriod", day("StartDateTime", first), day("EndDateTime", last))


def _qualified(name: str) -> str:
    return name if ":" in name else f"ram:{name}"
