"""Runs Python against a copy of Meterbook to which files have been added, and nothing else done."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import meterbook

PACKAGE = Path(meterbook.__file__).parent


def example_in_readme(folder):
    (example,) = re.findall(
        r"(?s)```python\n(.*?)```", (PACKAGE / folder / "README.md").read_text()
    )
    return example


def run_with(tmp_path, files, *arguments):
    """`files` has the text of each, by its path in the package."""
    copy = shutil.copytree(PACKAGE, tmp_path / "src" / "meterbook")
    for path, text in files.items():
        with (copy / path).open("x") as file:
            file.write(text)
    env = {**os.environ, "PYTHONPATH": str(copy.parent)}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)


def assert_tests_pass_with(tmp_path, files, tests):
    own_files = ["--basetemp", tmp_path / "runs", "-p", "no:cacheprovider"]
    result = run_with(tmp_path, files, "-m", "pytest", "-q", *own_files, tests)
    assert result.returncode == 0, result.stdout + result.stderr
