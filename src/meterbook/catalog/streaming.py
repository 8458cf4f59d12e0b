"""Reads `[streaming]`."""

import re
from collections.abc import Mapping
from datetime import timedelta

from meterbook.catalog import values
from meterbook.catalog.model import Meter, Streaming
from meterbook.catalog.section import Section
from meterbook.core.errors import did_you_mean, quoted

_SHORTEST_KEPT = timedelta(days=1)


def read_streaming(section: Section, meters: Mapping[str, Meter]) -> Streaming | None:
    types = section.need("types", _types)
    brokers, archive = section.need("brokers", _brokers), section.need("archive", values.folder)
    given = section.given(topic=_topic, source=values.name, keep_keys=_keep_keys)
    if "topic" in given:
        given.setdefault("source", given["topic"])
    elif "topic" not in section:
        section.forbid(["source"], "names a topic's source, and there is no topic")
    metered = {meter.event for meter in meters.values()}
    for kind in set(types or ()) - metered:
        if hint := did_you_mean(kind, metered.difference(types or ())):
            section.complain("types", f"no meter reads events of type {quoted(kind)}{hint}")
    section.finish()
    if types is None or not (brokers and archive):
        return None
    return Streaming(types, brokers, archive, **given)


def _types(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(values.name, values.one_or_many(value))))


def _brokers(value: object) -> str:
    if "://" in (brokers := values.text(value)):
        raise ValueError('must be Kafka\'s, as in "kafka-1:9092,kafka-2:9092"')
    return brokers


def _topic(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,240}", name := values.text(value)):
        raise ValueError("may hold up to 240 letters, digits and the marks . _ -")
    return name


def _keep_keys(value: object) -> timedelta:
    if (kept := values.duration(value)) < _SHORTEST_KEPT:
        raise ValueError('must be at least "1d"')
    return kept
