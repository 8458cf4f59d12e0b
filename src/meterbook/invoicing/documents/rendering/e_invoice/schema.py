"""The official schema and code lists of the profile, which the factur-x library carries.

Its check by Schematron posts the invoice to a server, so that is never called.
"""

from functools import cache
from xml.etree import ElementTree

import facturx

from meterbook.core.errors import Refused

_PROFILE = "en16931"


def check(xml: bytes, number: str | None) -> None:
    try:
        facturx.xml_check_xsd(xml, flavor="factur-x", level=_PROFILE)
    except Exception as error:  # the library raises nothing narrower
        why = error.__cause__ or error
        raise Refused(f"the e-invoice of {number} does not fit its schema: {why}") from error


def country_code(country: str | None) -> str:
    return "1A" if country == "XK" else str(country)  # Kosovo has no code in ISO 3166


def has_country(code: str) -> bool:
    return code in _code_list("DE", "FR", "US")


def has_currency(code: str) -> bool:
    return code in _code_list("EUR", "JPY", "USD")


@cache
def _code_list(*members: str) -> set[str | None]:
    """The lists have only numbers, which change between releases, so one is known by its codes."""
    lists = ElementTree.fromstring(facturx.facturx_schematron_get_codedb_xml_file(_PROFILE))
    every = ({entry.get("value") for entry in entries} for entries in lists)
    return next(codes for codes in every if codes.issuperset(members))
