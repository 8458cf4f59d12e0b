"""The job's checkpoints and savepoints, which are kept in the archive's folder."""

from pyarrow import fs

from meterbook.core.errors import Unavailable
from meterbook.events.store import archive_files

CHECKPOINTS, SAVEPOINTS = "state/checkpoints", "state/savepoints"


def address_of(root: str, name: str = "") -> str:
    """As Flink wants it."""
    return f"{root if '://' in root else f'file://{root}'}/{name}".rstrip("/")


def latest(root: str) -> str | None:
    """Its name in the archive. Flink writes the file `_metadata` last."""
    files, folder = archive_files.file_system(root)
    try:
        found = files.get_file_info(fs.FileSelector(f"{folder}/state", True, recursive=True))
    except OSError as error:
        raise Unavailable(f"the archive at {root} cannot be read: {error}") from None
    complete = [file for file in found if file.base_name == "_metadata"]
    # S3 gives times to the second. A job's savepoint comes after its last checkpoint.
    last = max(complete, key=lambda file: (file.mtime_ns, SAVEPOINTS in file.path), default=None)
    return str(last.path).removeprefix(f"{folder}/").removesuffix("/_metadata") if last else None
