"""Explanations and differences, laid out for a person."""

from collections.abc import Iterator, Sequence
from typing import Any

from meterbook.audit.against import Comparison
from meterbook.audit.by_field import Share
from meterbook.audit.explain import Explanation, LineStory
from meterbook.audit.reconcile import Reconciliation
from meterbook.audit.replay import Verification
from meterbook.cli.frame import more
from meterbook.cli.output import pages
from meterbook.cli.output.text import indented, table
from meterbook.core import codec
from meterbook.core.decimals import total
from meterbook.core.display import counted, named, shown, some
from meterbook.core.reports import as_plain
from meterbook.invoicing.documents.rendering.layout import readable


def verification(result: Verification) -> Iterator[str]:
    yield from (f"{mismatch.where}: {mismatch.problem}" for mismatch in result.mismatches)
    verdict = (
        f"mismatches: {len(result.mismatches):,}" if result.mismatches else "everything matches"
    )
    checked = f"{counted(result.checked, 'document')} and {counted(result.events, 'event')}"
    yield f"Checked {checked}; {verdict}."
    if result.deleted:
        yield f"The retention period has deleted {counted(result.deleted, 'more event')}."
    if sealed := result.not_recomputed:
        yield (
            f"The usage on {counted(len(sealed), 'document')} could no longer be recomputed, and"
            f" was taken as issued: {some(sealed, 20)}."
        )


def explanation(result: Explanation, in_full: bool) -> Iterator[str]:
    yield f"{result.number}: {result.customer}, {result.period}, in {result.currency}"
    for story in result.lines:
        yield ""
        yield f"Line {story.number}"
        yield from indented(_story(story, in_full))
    if not in_full:
        yield ""
        yield "For a line's days and events, add --line N."


def _story(story: LineStory, in_full: bool) -> Iterator[str]:
    yield from pages.lines([story.line], exact=True)
    if story.note:
        yield story.note
    for label, line in (("had been billed", story.before), ("is now", story.after)):
        if story.line.adjustment_for_period:
            quantity = f"{shown(line.quantity)}, for " if line and line.quantity is not None else ""
            figures = f"{quantity}{shown(line.amount)}" if line else "nothing"
            yield f"The period's line {label}: {figures}"
    if in_full and story.days:
        yield ""
        days = ((day.day, named(day.dimensions), day.quantity, day.events) for day in story.days)
        yield from table(["day", "", ">quantity", ">events"], days)
    if story.event_count is not None:
        yield ""
        rows = (
            (
                e.change or "",
                e.id,
                e.occurred_at,
                e.ingested_at,
                e.source,
                e.value,
                named(e.dimensions),
            )
            for e in story.events
        )
        none = (
            "No event changed: the terms did." if story.line.adjustment_for_period else "No events."
        )
        yield from table(["", "event", "happened", "arrived", "source", ">value", ""], rows, none)
        if len(story.events) < story.event_count:
            yield f"The first {len(story.events):,} of {story.event_count:,}; --limit shows more."


def shares(result: Explanation) -> Iterator[str]:
    def rows(listed: Sequence[Share]) -> Iterator[tuple[object, ...]]:
        for share in listed:
            quantity = "" if share.quantity is None else readable(share.quantity)
            yield f"  {share.value or '(none)'}", quantity, share.amount

    listed: list[tuple[object, ...]] = []
    for story in result.lines:
        listed += [(story.line.description, "", story.line.amount), *rows(story.shares)]
    if len(result.lines) > 1:
        listed += [("In all", "", total(its.amount for its in result.shares)), *rows(result.shares)]
    yield f"{result.number}: {result.customer}, {result.period}, in {result.currency}"
    yield from table([f"by {result.by_field}", ">quantity", ">amount"], listed)


def share_rows(result: Explanation) -> Iterator[dict[str, Any]]:
    for story in result.lines:
        line = {"line": story.number, "description": story.line.description}
        yield from (line | as_plain(share) for share in story.shares)


def day_rows(result: Explanation) -> Iterator[dict[str, Any]]:
    for story in result.lines:
        yield from (
            {"line": story.number, "meter": story.line.meter} | as_plain(day) for day in story.days
        )


def comparison(result: Comparison, limit: int | None) -> Iterator[str]:
    listed = result.disagreements[:limit]
    rows = (
        (
            disagreement.kind.replace("_", " "),
            disagreement.id,
            disagreement.occurred_at,
            disagreement.row,
            disagreement.detail,
        )
        for disagreement in listed
    )
    yield from table(["", "event", "happened", ">their row", ""], rows, "The two logs agree.")
    yield from more(len(listed), limit)
    yield from (
        f"{problem.file}, row {problem.row}: {problem.reason}" for problem in result.problems
    )
    yield f"The same: {result.same:,}. Not the same: {len(result.disagreements):,}."
    if result.ignored:
        yield f"Left aside as repeats, or for another customer, period or type: {result.ignored:,}."


def reconciliation(run: Reconciliation) -> Iterator[str]:
    yield f"Run {run.id} at {shown(run.at)}: {counted(len(run.diffs), 'difference')}."
    for difference in run.diffs:
        yield f"  {difference.kind}: {difference.where}"
        if difference.kind == "log":
            yield f"    {difference.stored}"
            continue
        yield f"    stored      {codec.encode(difference.stored)}"
        yield f"    recomputed  {codec.encode(difference.recomputed)}"
        if difference.done:
            yield f"    {difference.done}"
