"""A refused form goes back on its own page, with what was typed and the cause in its own words."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from meterbook.api.calls import Call
from meterbook.api.problems import problem_of
from meterbook.console.forms import texts
from meterbook.console.remedies import on_a_form
from meterbook.core.errors import Fields, InvalidTerms, Refused

# A mistake begins with its place in the catalog, as in `customers.acme.top_up.cap: `.
_PLACE = re.compile(
    r"""(?:customers\.(?:[\w-]+|'.*?'|".*?")|subscription)(?:\.subscriptions(?:\[\d+\])?)?"""
    r"""\.?(?P<key>\S*): (?P<problem>.*)""",
    re.DOTALL,
)


@dataclass(frozen=True)
class RefusedForm:
    """With nothing given, it stands for a page on which no form was refused."""

    name: str = ""  # where a page has several
    cause: str = ""
    typed: Mapping[str, str] = field(default_factory=dict)
    status: int = 200

    @classmethod
    async def of(cls, request: Call, name: str, error: Refused) -> "RefusedForm":
        problem = problem_of(error, on_a_form)
        return cls(name, problem.detail, await texts(request), problem.status)

    def value(self, form: str, name: str, default: object = "") -> object:
        return self.typed.get(name, "") if form == self.name else default


def causes(error: Refused, labels: Mapping[str, str]) -> list[str]:
    """`labels` are by the name of a field, or by `name=value` for one of its choices."""

    def labelled(fields: Fields) -> str:
        known = [labels.get(f"{k}={v}") or labels.get(k) for k, v in fields.values.items()]
        return " and ".join(f"“{label}”" for label in known) if all(known) else on_a_form(fields)

    def placed(problem: str) -> str:
        if not (found := _PLACE.fullmatch(problem)):
            return problem
        label = labels.get(found["key"]) or found["key"].replace("_", " ")
        return f"{label}: {found['problem']}" if label else found["problem"]

    said = (
        map(placed, error.problems) if isinstance(error, InvalidTerms) else [error.worded(labelled)]
    )
    return [cause[:1].upper() + cause[1:] for cause in said]
