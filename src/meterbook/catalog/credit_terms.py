"""What credit may pay for, and the credit that comes with a plan."""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meterbook.catalog import values
from meterbook.catalog.multipliers import DimensionsOf, matches, out_of_reach
from meterbook.catalog.section import Section
from meterbook.catalog.values import Filter
from meterbook.core.decimals import trimmed
from meterbook.core.errors import did_you_mean, quoted

USUAL_PRIORITY = 50
read_priority = values.whole(0, 100)
_LONGEST_ROLLOVER = 400  # periods


class CreditScope(Struct, frozen=True, omit_defaults=True):
    """The usage that some credit may pay for. One that names nothing takes all usage."""

    meters: tuple[str, ...] = ()
    where: Filter = {}
    in_credits: bool = False  # only what is priced in credits
    children: tuple[str, ...] = ()  # only the usage of these, of all that a parent pays for

    def __hash__(self) -> int:
        return hash((self.meters, self.children, *self.where))

    def takes(self, meter: str, dimensions: Mapping[str, str | None], in_credits: bool) -> bool:
        """Whoever's usage it is."""
        return (
            (meter in self.meters or not self.meters)
            and (in_credits or not self.in_credits)
            and matches(self.where, dimensions)
        )

    def __str__(self) -> str:
        usage = [", ".join(self.meters) or "usage"]
        usage += (f"{name} = {' or '.join(labels)}" for name, labels in self.where.items())
        return ", ".join(usage) + f" of {' or '.join(self.children)}" * bool(self.children)


# No grant has this scope. It sets children's usage apart from their parent's.
ANY_CHILD = CreditScope(children=("",))


class RecurringCredit(Struct, frozen=True, omit_defaults=True):
    amount: Decimal  # for a whole period; in credits, if its scope is
    scope: CreditScope = CreditScope()
    rollover: int = 0  # the later periods for which what is left lasts
    priority: int = USUAL_PRIORITY


def read_credits(value: object) -> Decimal:
    if not (credits := trimmed(values.positive(value))):
        raise ValueError("comes to nothing at 12 decimal places")
    return credits


def read_scope(section: Section, in_credits: bool) -> CreditScope:
    meters = tuple(sorted({*(section.get("meter", values.names_listed) or ())}))
    return CreditScope(meters, section.get("where", values.prefix_filter) or {}, in_credits)


def read_optional_scope(section: Section, in_credits: bool) -> CreditScope | None:
    """None is for credit that pays fees too."""
    scope, usage_only = read_scope(section, in_credits), section.get("usage_only", values.flag)
    children = section.get("child", values.names_listed) or ()
    scope = replace(scope, children=tuple(sorted(set(children))))
    if usage_only is False and scope != CreditScope():
        section.complain("usage_only", "credit that is limited, or is in credits, pays no fee")
    return scope if usage_only or scope != CreditScope() else None


def scope_table(scope: CreditScope | None) -> dict[str, Any]:
    if scope is None:
        return {}
    table = {
        "usage_only": scope == CreditScope(),
        "meter": list(scope.meters),
        "child": list(scope.children),
        "where": {name: list(labels) for name, labels in scope.where.items()},
    }
    return {key: value for key, value in table.items() if value}


def problems_with_scope(scope: CreditScope, meters: DimensionsOf) -> Iterator[str]:
    """Credit that can match no usage would lie unused, with no word. `meters` are those priced."""
    if missing := [name for name in scope.meters if name not in meters]:
        name = missing[0]
        yield f"no meter {quoted(name)} is priced in arrears{did_you_mean(name, meters)}"
        return
    having = [name for name in meters if scope.where.keys() <= meters[name].keys()]
    yield from out_of_reach(scope.where, {n: meters[n] for n in scope.meters or having or meters})


def read_recurring_credit(section: Section) -> RecurringCredit | None:
    sizes = section.given(amount=values.amount, credits=values.amount)
    if ("amount" in section) == ("credits" in section):
        section.complain(None, "needs one of amount and credits, as in { amount = 20 }")
    given = section.given(rollover=values.whole(0, _LONGEST_ROLLOVER), priority=read_priority)
    scope = read_scope(section, "credits" in section)
    section.finish()
    size = next(iter(sizes.values()), None)
    return RecurringCredit(size, scope, **given) if size else None
