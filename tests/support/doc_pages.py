"""Reads the examples in the docs, and plays them in a shell."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

from typer.main import get_command

from meterbook.cli import app
from scenario import ROOT, write


def blocks(page, language):
    found = re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    return [text for its_language, text in found if its_language == language]


def parsed(line):
    command, words = get_command(app), shlex.split(line)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.make_context("meterbook", words)


def in_a_shell(script, folder):
    """What bash prints for a script, with `meterbook` as the command of this checkout."""
    (programs := folder / "bin").mkdir()
    write(
        programs / "meterbook", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m meterbook "$@"'
    )
    (programs / "meterbook").chmod(0o700)
    env = {name: value for name, value in os.environ.items() if not name.startswith("METERBOOK_")}
    env |= {"PATH": f"{programs}{os.pathsep}{env['PATH']}", "no_proxy": "127.0.0.1"}
    with (folder / "printed").open("w") as printed:
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=folder, env=env, stdout=printed, start_new_session=True
        )
    try:
        assert shell.wait() == 0
    finally:
        # A script that fails leaves its server running, in the shell's own process group.
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
    return (folder / "printed").read_text("utf-8")
