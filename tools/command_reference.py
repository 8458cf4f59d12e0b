"""Prints docs/commands.md from the command line's own help."""

import inspect

import typer

from meterbook.cli import app

COMMON = ("books", "by", "as_json", "as_csv")
PREFACE = """\
# Commands

<!-- Made by `make docs`. Change the help in src/meterbook/cli or operations instead. -->

`meterbook` and `python -m meterbook` are the same. Every command takes these options:

{common}

With `--json`, standard output holds one JSON value and nothing else. Money and quantities are
strings, and times are RFC 3339 in UTC. With `--csv`, what is nested stays JSON in one cell, and
text that a spreadsheet would run as a formula gets an apostrophe in front.

| exit status | meaning |
| --- | --- |
| 0 | done |
| 1 | done, but events were rejected, in conflict or not billed by `bill`; or a block or mismatch |
| 2 | refused, with nothing changed |
| 3 | failed: the database cannot be reached or is damaged. It is safe to run the command again |

No command prompts unless its input is a terminal. Books made with `init --sandbox` take the present
from `METERBOOK_NOW`; live books refuse to run while it is set.
"""


def options_table(parameters):
    rows = ["| option | |", "| --- | --- |"]
    for parameter in parameters:
        name = " ".join(
            filter(
                None, [", ".join([*parameter.opts, *parameter.secondary_opts]), parameter.metavar]
            )
        )
        about = f"{parameter.help}{' Required.' * parameter.required}"
        rows.append(f"| `{name}` | {about} |".replace(name, name.replace("|", "\\|"), 1))
    return "\n".join(rows)


def commands(group, path=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{path}{name} ")
        else:
            yield path + name, command


def section(name, command):
    arguments = [
        parameter.metavar for parameter in command.params if parameter.param_type_name == "argument"
    ]
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    about, _, example = inspect.cleandoc(command.help).partition("\n\nExample: ")
    parts = [f"## {' '.join([name, *arguments])}", about]
    if own := [option for option in options if option.name not in COMMON]:
        parts.append(options_table(own))
    return "\n\n".join([*parts, *([f"```\n{example}\n```"] if example else [])])


every = dict(commands(typer.main.get_command(app)))
print(PREFACE.format(common=options_table(p for p in every["init"].params if p.name in COMMON)))
print("\n\n".join(section(name, command) for name, command in sorted(every.items())))
