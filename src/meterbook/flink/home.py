"""Flink's own Python environment. It pins a pyarrow too old to share."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from meterbook.errors import Refused, Unavailable

VERSION = "2.3.0"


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
    try:
        return python()
    except Refused:
        venv.create(folder(), with_pip=True)
    install = [str(folder() / "bin/pip"), "install", "--quiet", f"apache-flink=={VERSION}"]
    if subprocess.run(install, stdout=sys.stderr, check=False).returncode:
        raise Unavailable(f"pip could not install apache-flink {VERSION} in {folder()}")
    return python()
