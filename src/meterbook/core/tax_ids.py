"""Checks the form of a tax id. Only a tax office can say whether it belongs to anyone."""

import re

from meterbook.core.errors import quoted

# The kinds of number, as python-stdnum names them, that invoices carry in place of a VAT number.
_OTHER_KINDS = {
    "AU": ("abn", "acn"),
    "BR": ("cnpj", "cpf"),
    "CH": ("uid",),
    "DE": ("stnr",),
    "FR": ("siren", "siret"),
    "IN": ("gstin", "pan"),
    "IT": ("codicefiscale",),
    "US": ("ein", "itin"),
}


def problem_with(tax_id: str, country: str | None, is_strict: bool) -> str | None:
    """An id is judged by the country code that it begins with, or else by `country`.

    Unless it `is_strict`, only its length and its characters count, and not its check digits.
    """
    from stdnum import exceptions, get_cc_module, vatin  # slow to import

    def module(code: str, kind: str = "vat") -> object:
        return get_cc_module({"EL": "GR", "XI": "GB"}.get(code, code), kind)

    prefix = re.match(r"([A-Z]{2})[ -]?[A-Z]{0,2}[ -]?[0-9]", tax_id.strip().upper())
    kinds = [module(country, kind) for kind in _OTHER_KINDS.get(country, ())] if country else []
    if prefix and prefix[1] != "EU" and module(prefix[1]):
        country, kinds = prefix[1], [vatin, *kinds]
    elif country:
        kinds.insert(0, module(country))
    errors = []
    for kind in filter(None, kinds):
        try:
            kind.validate(tax_id)  # type: ignore[attr-defined]
            return None
        except exceptions.ValidationError as error:
            errors.append(error)
    if not errors or not (is_strict or isinstance(errors[0], exceptions.InvalidFormat)):
        return None
    why = str(errors[0]).removesuffix(".")
    return f"{quoted(tax_id)} is no tax id of {country}: {why[0].lower()}{why[1:]}"
