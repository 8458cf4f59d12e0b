"""The list of commands in `--help`: under headings, each with its whole first sentence."""

import re
from typing import Any

from typer.core import TyperGroup

HEADINGS = {
    "Try it on a file": "draft bill shadow",
    "Set prices and sign up customers": "init apply catalog customers subscriptions policy",
    "Take in usage": "ingest consume flink events sources backfills",
    "Bill": "status usage close invoices unbilled",
    "Limit spend": "limits",
    "Charge and credit": "charge credit one-offs prepaid commitments",
    "Get paid": "payments receivables sync",
    "Deal with late usage and late terms": "reviews reprice lateness alerts",
    "Report and audit": "revenue ledger tax simulate explain verify evidence reconcile history",
    "Run the server": "serve keys webhooks portal",
    "Look after the books": "backup restore move export warehouse erase prune refresh compact",
}


class CommandList(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections = {"Commands": " ".join(self.commands)} if ctx.parent else HEADINGS
        for heading, names in sections.items():
            with formatter.section(heading):
                formatter.write_dl([(name, self._first_sentence(name)) for name in names.split()])

    def _first_sentence(self, name: str) -> str:
        return re.split(r"(?<=\.) ", " ".join((self.commands[name].help or "").split()))[0]
