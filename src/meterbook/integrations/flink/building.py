"""Builds the job from its source, and fetches the Flink that a mini-cluster runs on."""

import shutil
import subprocess
from collections.abc import Callable, Mapping
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from meterbook.core.errors import Refused

_SOURCE = Path(__file__).with_name("job")


class Built(Struct, frozen=True):
    jar: str  # the job, with all that a cluster lacks
    lib: str  # Flink itself
    plugins: str


def program(name: str) -> str:
    if not (found := shutil.which(name)):
        raise Refused(
            f"streaming needs Java 17 or later and Maven, and `{name}` is not on the PATH"
        )
    return found


def built(environment: Mapping[str, str], tell: Callable[[str], None]) -> Built:
    """It is built once for each version of the source."""
    sources = [_SOURCE / "pom.xml", *sorted(_SOURCE.glob("java/**/*.java"))]
    version = sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    cache = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    if not (folder := cache / "meterbook" / f"flink-{version}").exists():
        tell("Building the Flink job with Maven. The first time, that downloads about 300 MB.")
        _build(folder)
    return Built(*(str(folder / name) for name in ("meterbook-flink.jar", "lib", "plugins")))


def _build(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent) as scratch:
        project = shutil.copytree(_SOURCE, Path(scratch, "job"), ignore=lambda *_: ["target"])
        command = [program("mvn"), "--batch-mode", "--quiet", "package"]
        done = subprocess.run(command, cwd=project, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Refused(f"Maven could not build the job:\n{(done.stdout + done.stderr)[-2_000:]}")
        if not folder.exists():  # another process may have built it meanwhile
            (project / "target").rename(folder)
