"""The command for Kafka and Pulsar: consume."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from meterbook.cli.frame import Report, Session, app, command, say
from meterbook.cli.signals import until_told
from meterbook.core.errors import Refused

if TYPE_CHECKING:
    from meterbook.ingest.deliveries.from_brokers import Consumed
    from meterbook.integrations.brokers import Topic


def topic_options(
    brokers: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT,...", help="Kafka's, or Pulsar's as pulsar://HOST:PORT."),
    ] = None,
    topic: Annotated[str | None, typer.Option(metavar="NAME", help="The topic.")] = None,
    group: Annotated[
        str, typer.Option(metavar="ID", help="The consumer group, or Pulsar's subscription.")
    ] = "meterbook",
    settings: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The client's settings, a KEY=VALUE on each line."),
    ] = None,
) -> "Topic | None":
    from meterbook.integrations.brokers import Topic

    if bool(brokers) != bool(topic):
        raise Refused("--brokers and --topic go together")
    return Topic(brokers, topic, None, group, settings_in(settings)) if brokers and topic else None


def settings_in(path: Path | None) -> dict[str, str]:
    try:
        lines = path.read_text("utf-8-sig").splitlines() if path else []
    except (OSError, UnicodeError) as error:
        raise Refused(f"{path}: {getattr(error, 'strerror', 'is not UTF-8')}") from None
    found = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        key, equals, value = line.partition("=")
        if line and not line.startswith("#"):
            if not (equals and re.fullmatch(r"[\w.-]+", key.strip())):  # it may be a secret
                raise Refused(f"{path}, line {number}: is not KEY=VALUE")
            found[key.strip()] = value.strip()
    return found


@command(app, "consume", topic_options)
def consume(
    session: Session,
    given: "Topic | None",
    source: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The source. The default is the topic's name."),
    ] = None,
    until_end: Annotated[
        bool, typer.Option("--until-end", help="Stop once all that was there at the start is in.")
    ] = False,
    batch: Annotated[
        int, typer.Option(metavar="N", min=1, max=100_000, help="The most messages in a commit.")
    ] = 5_000,
    from_offset: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=1 << 62, help="Replay from this offset.")
    ] = None,
    from_time: Annotated[
        str | None, typer.Option(metavar="TIME", help="Replay the messages written since then.")
    ] = None,
    partition: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Replay only this one. Repeatable.")
    ] = None,
    backfill: Annotated[
        str | None, typer.Option(metavar="NAME", help="Stage what is replayed, for approval.")
    ] = None,
) -> Report:
    """Take events from a Kafka or Pulsar topic. Any number may run, and each is safe to kill.

    A replay reads to the end and stops, and moves no offset and no source.

    Example: meterbook consume --brokers kafka:9092 --topic usage
    """
    if given is None:
        raise Refused("give --brokers and --topic")
    topic, kafka = replace(given, source=source), session.open(create=True).kafka
    if from_offset is not None or from_time or partition or backfill:
        only = partition or ()
        return report_of(
            kafka.replay(topic, offset=from_offset, since=from_time, only=only, backfill=backfill)
        )
    with until_told() as stop:
        return report_of(
            kafka.consume(topic, until_end=until_end, batch=batch, stop=stop, warn=say)
        )


def report_of(result: "Consumed") -> Report:
    outcomes = ("accepted", "duplicate", "conflict", "rejected", "staged")
    counts = (f"{count:,} {name}" for name in outcomes if (count := getattr(result, name)))
    text = [f"{', '.join(counts) or 'Nothing new'}.", *result.lost]
    text += ["`meterbook events rejected` says why."] * bool(result.rejected)
    return Report(result, text, needs_a_person=result.needs_a_person)
