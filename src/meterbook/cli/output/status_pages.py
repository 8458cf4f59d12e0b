"""The state of the books and of their sources, laid out for a person."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from meterbook.cli.output.pages import blocked, waiting
from meterbook.cli.output.text import indented, table
from meterbook.core.display import counted, shown, some
from meterbook.events.watermark import SourcePosition
from meterbook.monitoring.status import Status

_SECOND = timedelta(seconds=1)


def sources(listed: Sequence[SourcePosition]) -> Iterator[str]:
    def state(source: SourcePosition) -> str:
        if source.awaited_from:
            return "yet to deliver"
        return "active" if source.active else "retired" if source.retired else "not awaited"

    rows = (
        (source.name, source.position, state(source), source.moved_by, source.heard_at)
        for source in listed
    )
    return table(["source", "position", "state", "moved by", "last heard"], rows, "No sources.")


def status(state: Status) -> Iterator[str]:
    held = f"{counted(state.events, 'event')}, {counted(state.customers, 'customer')}"
    yield f"At {shown(state.now)}: {held}, catalog version {state.catalog_version}."
    yield f"Watermark: {shown(state.watermark) if state.watermark else 'none'}"
    lagging = sorted(
        state.sources,
        key=lambda source: (not source.active, source.position is not None, source.position),
    )
    yield from indented(sources(lagging[:8]))
    if len(lagging) > 8:
        yield f"  and {len(lagging) - 8:,} more in `meterbook sources list`"
    if (stream := state.stream) and stream.seen_at:
        age = stream.checkpoint_at and max((state.now - stream.checkpoint_at) // _SECOND, 0)
        checkpoint = "no checkpoint yet" if age is None else f"last checkpoint {age:,} s ago"
        yield f"Stream: {counted(stream.lag, 'message')} behind, {checkpoint}."
    if state.ready:
        yield f"{counted(state.ready, 'document')} ready to issue: run `meterbook close`."
    yield waiting(state)
    yield from indented(state.advice[:8])
    yield ""
    tasks = list(_tasks(state))
    yield "Needs a person:" if tasks else "Nothing needs a person."
    yield from indented(tasks)


def _tasks(state: Status) -> Iterator[str]:
    if state.cannot_write:
        yield f"Nothing can be stored: {state.cannot_write}."
    yield from filter(None, [state.stream.problem] if state.stream else [])
    yield from list(blocked(state))[:3]
    if len(state.blocked) > 3:
        yield f"{len(state.blocked) - 3:,} more blocked: `meterbook close --dry-run`"
    if state.held:
        first = "" if all(review.id for review in state.held) else "`meterbook close`, then "
        yield f"{counted(len(state.held), 'amount')} held: {first}`meterbook reviews list`"
    if changed := state.changed_by_upgrade:
        yield "The upgrade changed these open periods; the changelog says how to keep an old rule:"
        yield from indented(map(str, changed[:20]))
        if len(changed) > 20:
            yield f"  and {len(changed) - 20:,} more: `meterbook status --json`"
    if state.discrepancies:
        yield f"Differences in money: {len(state.discrepancies):,}; `meterbook reviews list`"
    yield from (f"Alert: {alert.message}" for alert in state.alerts[:5])
    if len(state.alerts) > 5:
        yield f"{len(state.alerts) - 5:,} more alerts: `meterbook alerts`"
    if state.staged_backfills:
        yield f"Staged backfills, {some(state.staged_backfills)}: `meterbook backfills show NAME`"
    if state.rejected:
        yield f"{counted(state.rejected, 'rejected event')}: `meterbook events rejected`"
    if state.conflicts:
        yield f"{counted(state.conflicts, 'conflict')}: `meterbook events conflicts`"
    for record in state.unfinished_imports:
        yield f"Import {record.id} of {record.file} is unfinished; if it stopped, ingest it again"
    if state.unsubscribed:
        yield f"Usage with no subscription, of {some(state.unsubscribed)}: `meterbook unbilled`"
    if state.unmetered:
        yield f"Types that no meter reads, {some(state.unmetered)}: `meterbook unbilled`"
