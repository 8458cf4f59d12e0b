"""Puts a change of plan or discount among those that a subscription already has."""

from typing import Any, Literal

from msgspec.structs import replace

from meterbook.accounts.account import PlanChange, Subscription
from meterbook.core.decimals import ZERO, plain
from meterbook.core.display import some
from meterbook.core.errors import Fields, Refused
from meterbook.core.instants import rfc3339
from meterbook.core.periods import Span

# What becomes of the changes that are scheduled after a new one.
Later = Literal["keep", "drop"]


def with_change(
    old: Subscription, key: str, value: Any, over: Span, later: str | None
) -> Subscription:
    """With a new value for a key, in place of its changes from `over.start` to `over.end`."""
    its_own = [change.at for change in old.changes if getattr(change, key) is not None]
    following = [at for at in its_own if at > over.end]
    if following and later is None and over.end not in its_own:
        steps = (change for change in old.changes if change.at in following)
        listed = some([f"{_shown(change, key)} at {rfc3339(change.at)}" for change in steps])
        raise Refused(
            f"later changes of {key} are scheduled: {listed}. Say whether they stay or go, with ",
            Fields(later="keep"),
            " or ",
            Fields(later="drop"),
        )
    changes = {
        change.at: replace(change, **{key: None})
        if over.start <= change.at and (change.at <= over.end or later == "drop")
        else change
        for change in old.changes
    }
    new, at = replace(old, changes=tuple(changes.values())), over.start
    in_force = getattr(new, f"{key}_at")(at) or ZERO
    if at == old.start:
        new = replace(new, **{key: value or None})
    elif value != in_force:
        changes[at] = replace(changes.get(at) or PlanChange(at), **{key: value})
    kept = (changes[at] for at in sorted(changes) if changes[at] != PlanChange(at))
    return replace(new, changes=tuple(kept))


def _shown(change: PlanChange, key: str) -> str:
    value = getattr(change, key)
    return str(value) if key == "plan" else plain(value) + "%" * (key == "discount")
