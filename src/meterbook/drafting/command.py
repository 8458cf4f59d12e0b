"""The command that bills a file with its drafted catalog."""

import shlex
from collections.abc import Iterator

from meterbook.ingest.options import FileOptions


def bill_command(path: str, options: FileOptions) -> str:
    return shlex.join(["meterbook", "bill", path, "--config", "billing.toml", *_arguments(options)])


def _arguments(options: FileOptions) -> Iterator[str]:
    for option, pairs in (
        ("--map", options.map),
        ("--set", options.set),
        ("--default", options.default),
    ):
        for field, value in pairs.items():
            yield from (option, f"{field}={value}")
    for text in options.null:
        yield from ("--null", text)
    flags = {"--id-from-content": options.id_from_content, "--keep-last": options.keep_last}
    yield from (flag for flag, is_set in flags.items() if is_set)
    single = {
        "--id": ",".join(options.id),
        "--rows": options.rows,
        "--header": ",".join(options.header),
        "--skip-without": ",".join(options.skip_without),
        "--timezone": options.timezone,
        "--date-order": options.date_order,
        "--decimal": options.decimal,
        "--encoding": options.encoding,
        "--sheet": options.sheet,
    }
    for option, given in single.items():
        yield from (option, given) if given else ()
