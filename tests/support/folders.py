"""Puts files of events in a folder, on a disk or S3."""

import json

from meterbook.events.store import archive_files


def as_lines(*events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


def put(folder, name, *events):
    archive_files.write(str(folder), name, as_lines(*events))
