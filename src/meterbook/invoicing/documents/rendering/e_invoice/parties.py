"""The seller and the buyer of an e-invoice."""

import re
from xml.etree.ElementTree import Element

from meterbook.catalog.model import Seller
from meterbook.invoicing.documents.inputs import BillTo
from meterbook.invoicing.documents.rendering.e_invoice.elements import field, group
from meterbook.invoicing.documents.rendering.e_invoice.schema import country_code
from meterbook.invoicing.documents.rendering.tax_words import EU, vat_id

# Where an address ends as "50667 Köln" does. Elsewhere such a line may well be a street.
_POSTCODE_FIRST = (EU - {"IE", "MT"}) | {"CH", "IS", "LI", "MC", "NO"}
_town = re.compile(r"(\d{4} ?[A-Z]{2}|\d{4,6}|\d{3} \d\d|\d\d-\d{3}|\d{4}-\d{3}) (\D.*)").fullmatch


def seller(party: Seller, is_outside_scope: bool) -> Element | None:
    """Outside the scope of VAT, no party may be known by a VAT id (BR-O-02)."""
    vat = None if is_outside_scope else vat_id(party.tax_id)
    number = field("ID", vat or party.tax_id, schemeID="VA" if vat else "FC")
    return group(
        "SellerTradeParty",
        None if vat else field("ID", party.tax_id),  # something must identify it (BR-CO-26)
        field("Name", party.name),
        _siren(party),
        *_addresses(party),
        None if is_outside_scope else group("SpecifiedTaxRegistration", number),
    )


def buyer(party: BillTo, is_outside_scope: bool) -> Element | None:
    """The standard has a place for their VAT id, but none for another kind of tax number."""
    vat, registration = vat_id(party.tax_id), _siren(party)
    if registration is None and not vat:
        registration = group("SpecifiedLegalOrganization", field("ID", party.tax_id))
    number = None if is_outside_scope else field("ID", vat, schemeID="VA")
    return group(
        "BuyerTradeParty",
        field("Name", party.name),
        registration,
        *_addresses(party),
        group("SpecifiedTaxRegistration", number),
    )


def _siren(party: Seller | BillTo) -> Element | None:
    """France knows a company by this number, which is part of its VAT id and of its SIRET."""
    from stdnum.fr import siren  # slow to import

    compact = re.sub(r"[\s.-]", "", party.tax_id or "").upper()
    found = re.fullmatch(r"(?:FR\w\w)?(\d{9})(?:\d{5})?", compact)
    if party.country != "FR" or not found or not siren.is_valid(found[1]):
        return None
    return group("SpecifiedLegalOrganization", field("ID", found[1], schemeID="0002"))


def _addresses(party: Seller | BillTo) -> tuple[Element | None, Element | None]:
    lines = [line.strip() for line in (party.address or "").splitlines() if line.strip()]
    town = _town(lines[-1]) if lines[1:] and party.country in _POSTCODE_FIRST else None
    lines = lines[:-1] if town else lines
    postal = group(
        "PostalTradeAddress",
        field("PostcodeCode", town[1] if town else None),
        field("LineOne", "".join(lines[:1])),
        field("LineTwo", "".join(lines[1:2])),
        field("LineThree", ", ".join(lines[2:])),
        field("CityName", town[2] if town else None),
        field("CountryID", country_code(party.country)),
    )
    return postal, group("URIUniversalCommunication", field("URIID", party.email, schemeID="EM"))
