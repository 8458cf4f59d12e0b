"""Sends a refused form back on its own page, with what was typed and the cause."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from meterbook.api.calls import Call
from meterbook.api.problems import problem_of
from meterbook.console.remedies import on_a_form
from meterbook.core.errors import Refused


@dataclass(frozen=True)
class RefusedForm:
    """With nothing given, it stands for a page on which no form was refused."""

    name: str = ""  # where a page has several
    cause: str = ""
    typed: Mapping[str, str] = field(default_factory=dict)
    status: int = 200

    @classmethod
    async def of(cls, request: Call, name: str, error: Refused) -> "RefusedForm":
        sent = (await request.form()).multi_items()
        problem = problem_of(error, on_a_form)
        typed = {key: value for key, value in sent if isinstance(value, str)}
        return cls(name, problem.detail, typed, problem.status)

    def value(self, form: str, name: str, default: object = "") -> object:
        return self.typed.get(name, "") if form == self.name else default
