"""A topic's unread offsets, as a batch for the archive. Flink's own connector reads them."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import datetime

from sqlalchemy import Connection

from meterbook.connectors.kafka import Topic
from meterbook.connectors.kafka.client import Client
from meterbook.errors import Unavailable
from meterbook.flink.script import TAB, Script, matches
from meterbook.intake import archiving
from meterbook.intake.messages import Consumed
from meterbook.log import partitions
from meterbook.log.archive import Part
from meterbook.log.chain import Log
from meterbook.storage.folders import Folder


def archive_topic(log: Log, topic: Topic, java_settings: Mapping[str, str]) -> Consumed:
    with closing(Client(topic)) as client:
        known, asked_at = client.declare(log), log.now()
        kept = {number: client.kept(number) for number in known}
        unread = {
            number: range(known[number].next, offsets.stop)
            for number, offsets in kept.items()
            if partitions.check_kept(log, topic.known_as, number, offsets)
        }
        tally = archiving.archive(log, _Unread(client, unread, kept, java_settings))
        partitions.found_ends(
            log, topic.known_as, {n: one.stop for n, one in kept.items()}, asked_at
        )
        with log.database.read() as tx:
            known = partitions.of_topic(tx, topic.known_as)
        client.mirror({number: one.next for number, one in known.items()})
    tally.lost = [one.loss for one in known.values() if one.loss]
    return tally


class _Unread:
    def __init__(
        self,
        client: Client,
        unread: Mapping[int, range],
        kept: Mapping[int, range],
        settings: Mapping[str, str],
    ) -> None:
        self._topic, self._settings = client.topic, settings
        # The connector must be given every partition, even one with nothing to read.
        self._offsets = {n: unread.get(n, range(one.stop, one.stop)) for n, one in kept.items()}

    def copy(self, script: Script, raw: Folder) -> Sequence[Part]:
        parts, numbering, topic = list[Part](), "", self._topic
        for number, offsets in self._offsets.items():
            if offsets:
                name, before = (
                    partitions.name_of(topic.known_as, number),
                    parts[-1].last if parts else 0,
                )
                parts.append(Part(name, name, before + 1, before + len(offsets), offsets.start))
                numbering += (
                    f" WHEN `partition` = {number}"
                    f" AND `offset` BETWEEN {offsets[0]} AND {offsets[-1]}"
                    f" THEN `offset` - {offsets.start} + {before + 1}"
                )

        def listed(end: str) -> str:
            ends = ((n, getattr(one, end)) for n, one in self._offsets.items())
            return ";".join(f"partition:{number},offset:{offset}" for number, offset in ends)

        java = {
            **self._settings,
            "bootstrap.servers": topic.brokers,
            "auto.offset.reset": "none",  # if retention overtakes the job, it must fail
            "isolation.level": "read_committed",
        }
        script.table(
            "topic",
            "message STRING, `partition` INT METADATA VIRTUAL, `offset` BIGINT METADATA VIRTUAL",
            {
                "connector": "kafka",
                "topic": topic.name,
                "format": "raw",
                "scan.topic-partition-discovery.interval": "0",
                "scan.startup.mode": "specific-offsets",
                "scan.startup.specific-offsets": listed("start"),
                "scan.bounded.mode": "specific-offsets",
                "scan.bounded.specific-offsets": listed("stop"),
                **{f"properties.{key}": value for key, value in java.items()},
            },
        )
        # Bytes that are no UTF-8 read as U+FFFD.
        is_a_line = matches("message", r"[^\r\n\uFFFD]*")
        script.view(
            "raw_lines",
            f"""SELECT CAST(n AS STRING) || {TAB} || CASE
                WHEN {is_a_line} THEN 't' || {TAB} || message
                ELSE 'b' || {TAB} || COALESCE(TO_BASE64(message), '') END AS line
            FROM (SELECT message, CASE {numbering} END AS n FROM topic) WHERE n IS NOT NULL""",
        )
        script.lines_into("raw_files", raw, "SELECT * FROM raw_lines")
        return parts

    def move(self, tx: Connection, part: Part, now: datetime, reach: datetime | None) -> None:
        number = int(part.name.rpartition("/")[2])
        if not partitions.advance(
            tx, self._topic.known_as, number, self._offsets[number], now, reach
        ):
            raise Unavailable(f"another reader has moved {part.name}; run it again")
