"""A catalog file: the catalog, and the customers that it lists."""

from os import PathLike
from pathlib import Path
from typing import Any

from msgspec import Struct

from meterbook.accounts.reading import Listing, read_listing
from meterbook.catalog.model import (
    Catalog,
)
from meterbook.catalog.parse import parse_toml, read_catalog
from meterbook.catalog.rate_cards.reading import FileReader, no_files, without_rows
from meterbook.catalog.section import Section
from meterbook.core.errors import InvalidFile


class CatalogFile(Struct, frozen=True):
    """A catalog as far as it could be read. It is fit for use only if `problems` is empty."""

    catalog: Catalog
    tables: dict[str, Any]  # as written, without the customers or the rows of rate cards
    listings: tuple[Listing, ...]
    problems: tuple[str, ...]


def load(path: str | PathLike[str], read_file: FileReader) -> CatalogFile:
    try:
        return parse(Path(path).read_text(encoding="utf-8-sig"), str(path), read_file)
    except OSError as error:
        raise InvalidFile(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InvalidFile(f"{path}: is not UTF-8, as TOML must be; save it as UTF-8") from error


def parse(text: str, name: str = "the catalog", read_file: FileReader = no_files) -> CatalogFile:
    try:
        tables = parse_toml(text)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise InvalidFile(f"{name}: is not valid TOML: {error}") from error
    if not tables:
        raise InvalidFile(f"{name}: is empty; a catalog needs meters and plans")
    root = Section(tables, "", problems := list[str]())
    catalog = read_catalog(root, read_file)
    customers = root.named_tables("customers")
    listings = tuple(
        read_listing(name, section, catalog.plans) for name, section in customers.items()
    )
    root.finish()
    written = {key: table for key, table in tables.items() if key != "customers"}
    if catalog.rate_cards and not problems:
        written["rate_cards"] = without_rows(tables["rate_cards"])
    return CatalogFile(catalog, written, listings, tuple(problems))
