"""Reads an earlier draft, as far as a refresh needs it."""

from pathlib import Path

from meterbook.accounts import catalog_file
from meterbook.catalog.rate_cards.reading import CardFile, Records
from meterbook.catalog.rate_cards.table import Row
from meterbook.core.errors import InvalidTerms, Refused, quoted
from meterbook.drafting.llm.bands import Bands
from meterbook.drafting.llm.card import DIMENSIONS, METERS, START
from meterbook.drafting.llm.catalog_text import CARD, CARD_FILE, catalog_text
from meterbook.ingest.files.rate_card_rows import beside


def bands_of(path: Path) -> Bands:
    files = list[CardFile]()

    def read(file: CardFile) -> Records:
        files.append(file)
        return beside(path)(file)

    meters = _sound(catalog_file.load(path, read)).catalog.meters
    if not any(file.name == CARD_FILE and not file.options for file in files):
        raise Refused(
            f'{path}: a refresh needs a rate card with file = "{CARD_FILE}",'
            " and with no encoding, decimal, date_order or sheet"
        )
    found = {Bands.derived_by(meters[name].derive) if name in meters else None for name in METERS}
    if len(found) > 1 or not (bands := found.pop()):
        raise Refused(
            f"{path}: a refresh needs the meters {', '.join(METERS)},"
            " each with the formulas for context and hours that were drafted"
        )
    return bands


def rows_beside(path: Path, bands: Bands) -> list[Row]:
    """They are read under a catalog with no markup, so that they stay list prices."""
    unmarked = catalog_file.parse(catalog_text(bands, {}), str(path), beside(path))
    card, rows = _sound(unmarked).catalog.rate_cards[CARD], []
    for row in card.table.rows:
        named = dict(zip(card.dimensions, row.pattern, strict=True))
        provider, model, context, hours = pattern = tuple(named.get(n, "") for n in DIMENSIONS)
        if not (
            provider
            and not provider.endswith("*")
            and model
            and context in ("", *bands.contexts)
            and hours in ("", *bands.hours(provider))
            and row.start
            and row.start.tzinfo
            and row.start >= START
            and len(row.prices) == len(METERS)
            and len({price is None for price in row.prices.values()}) == 1
            and not row.description
        ):
            raise Refused(
                f"{CARD_FILE}: the row for {quoted(' '.join(pattern).strip())} is not as it was"
                f" drafted, or has a band that {path.name} does not derive;"
                " keep your own prices in another rate card"
            )
        rows.append(Row(pattern, row.start, row.prices))
    return rows


def _sound(file: catalog_file.CatalogFile) -> catalog_file.CatalogFile:
    if file.problems:
        raise InvalidTerms(file.problems)
    return file
