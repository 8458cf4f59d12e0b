"""Flink's own Python environment. It pins a pyarrow too old to share."""

import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from meterbook.errors import Refused, Unavailable

VERSION = "2.3.0"
_PYTHONS = ("3.12", "3.11")  # Flink's packages cannot be installed on a newer one


def folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("METERBOOK_FLINK_HOME") or cache / f"meterbook/flink-{VERSION}")


def python() -> Path:
    if not any(folder().glob(f"lib/*/site-packages/apache_flink-{VERSION}.dist-info")):
        raise Refused(f"Flink {VERSION} is not in {folder()}; run `meterbook flink setup`")
    return folder() / "bin/python"


def set_up() -> Path:
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        raise Refused("Flink needs Java 17; on Debian, install default-jre-headless")
    with suppress(Refused):
        return python()
    _run("make an environment", _base_python(), "-m", "venv", folder())
    pip = folder() / "bin/pip"
    _run(f"install apache-flink {VERSION}", pip, "install", "--quiet", f"apache-flink=={VERSION}")
    return python()


def _base_python() -> str:
    if sysconfig.get_python_version() in _PYTHONS:
        return sys.executable
    for version in _PYTHONS:
        if found := shutil.which(f"python{version}"):
            return found
    names = " or ".join(f"python{version}" for version in _PYTHONS)
    raise Refused(f"Flink {VERSION} needs {names} on the PATH; Meterbook can stay on this one")


def _run(purpose: str, *command: str | Path) -> None:
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
        raise Unavailable(f"{command[0]} could not {purpose} in {folder()}")
