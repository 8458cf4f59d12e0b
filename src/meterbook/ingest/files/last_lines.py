"""Tells a file whose writer stopped in the middle of a line, where the reader could not."""

from meterbook.core import codec
from meterbook.core.errors import InvalidFile
from meterbook.events.event import FIELDS, LARGEST_EVENT
from meterbook.events.store.archive_files import is_on_s3
from meterbook.ingest.files import input_files, json_rows
from meterbook.ingest.files.input_files import InputFile
from meterbook.ingest.options import FileOptions


def check_whole(path: str, options: FileOptions) -> None:
    """A row that ends in 12 may have been meant to end in 1200.

    An object on S3 is whole or absent, and the other formats show for themselves if they are cut.
    """
    if is_on_s3(path):
        return
    with input_files.opened(path, options.encoding) as file:
        if not file.size and path.lower().endswith((".gz", ".parquet", ".xlsx")):
            raise InvalidFile(f"{file.name}: is empty, so it has not been written yet")
        if file.format in ("csv", "json") and not file.is_gzipped and _is_cut(file, options):
            raise InvalidFile(
                f"{file.name}: its last line has no end, so it may be half written. If it is"
                " whole, end the line; or, if files always arrive whole, give --settle 0"
            )


def _is_cut(file: InputFile, options: FileOptions) -> bool:
    last = ""
    with file.text() as text:
        while block := text.read(LARGEST_EVENT):
            last = (last + block).rpartition("\n")[2][-2 * LARGEST_EVENT :]
    if not last.strip() or file.format == "csv":
        return bool(last.strip())
    if options.rows or not json_rows.has_lines(file, {*FIELDS, *options.columns} - {"data"}):
        return False
    try:
        codec.decode_exact(last)
    except (ValueError, ArithmeticError, RecursionError):
        return True
    return False
