"""The last numbers that were issued, as a person gives them where no books can say."""

import re
from collections.abc import Mapping

from msgspec.structs import asdict, astuple
from sqlalchemy import Connection

from meterbook.catalog.model import Numbering
from meterbook.core import names
from meterbook.core.errors import Refused, quoted
from meterbook.invoicing.documents import numbering

NONE_SINCE = "none"  # in place of a number: the series that are not named have issued nothing since


def parsed(series: Numbering, number: str) -> tuple[str, int]:
    """A number's prefix and serial. It may be of a series that the catalog does not have yet."""
    prefixes = sorted(
        (kind_series.prefix for kind_series in astuple(series)), key=len, reverse=True
    )
    for prefix in prefixes:
        if found := re.fullmatch(f"{re.escape(prefix)}([0-9]{{1,18}})", number):
            return prefix, int(found[1])
    if re.search(r"[0-9][\s,;]", number):
        raise Refused(f"{quoted(number)} is not one number; give --issued once for each")
    if not (found := re.fullmatch("(.*[^0-9])([0-9]{1,18})", number)):
        raise Refused(f"{quoted(number)} is in none of the catalog's series")
    for prefix in prefixes:
        if names.is_slip_for(found[1], prefix):
            raise Refused(
                f"{quoted(number)} is in none of the catalog's series;"
                f" did you mean '{prefix}{found[2]}'?"
            )
    return found[1], int(found[2])


def check_complete(
    tx: Connection, series: Numbering, told: Mapping[str, int], none_else: bool
) -> None:
    """Invoices are always asked for; credit notes, once the books have had one."""
    in_backup = numbering.last_serials(tx)
    for kind, kind_series in asdict(series).items():
        last = in_backup.get(kind_series.prefix, 0)
        backups = (
            f"the backup's last is {numbering.spelled(kind_series, last)}"
            if last
            else "it has none"
        )
        if told.get(kind_series.prefix, last) < last:
            raise Refused(f"--issued gives a number from before the backup: {backups}")
        if kind_series.prefix not in told and not none_else and (last or kind == "invoice"):
            raise Refused(
                "no books that went on from this backup can be read, so nothing says which numbers"
                f" have been used. Give the last {kind.replace('_', ' ')} that was issued, with"
                f" --issued NUMBER ({backups}). Give the last of each other series too, such as"
                f" credit notes; --issued {NONE_SINCE} says that the series you do not name have"
                " had none since"
            )


def next_numbers(tx: Connection, series: Numbering) -> list[str]:
    return [
        numbering.spelled(kind_series, numbering.last_serial(tx, kind_series) + 1)
        for kind_series in astuple(series)
    ]
