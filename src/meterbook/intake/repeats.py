"""The Flink job that finds which lines of a new batch are repeats.

Every line claims its keys, repeat or not. So a line is new just when it is the first with each.
"""

from collections.abc import Iterable, Sequence

from meterbook.flink.script import DIGEST, Script, check_read, split
from meterbook.instants import HOUR
from meterbook.log.archive import EVENT_COLUMNS, Archive, Part
from meterbook.storage.folders import Folder

# Until a batch is committed its lines count from here, after every real seq.
UNCOMMITTED = 1 << 61


def find(
    script: Script,
    archive: Archive,
    candidates: Folder,
    parts: Sequence[Part],
    shared_keys: Iterable[dict[str, object]],
    accepted: Folder,
    believed_until: int,
) -> None:
    script.files("candidate_lines", candidates)
    script.view(
        "candidates",
        f"""SELECT *, n + {UNCOMMITTED} AS seq
        FROM (SELECT line, {split(EVENT_COLUMNS)} FROM candidate_lines)""",
    )
    script.archived(archive, "events")
    script.archived(archive, "aliases")
    check_read(script)
    script.given(
        "shared_keys", "seq BIGINT, customer STRING, `type` STRING, id STRING", shared_keys
    )
    content, nothing = (
        "occurred_at, `data`, request_key",
        "CAST(NULL AS BIGINT), CAST(NULL AS STRING), CAST(NULL AS STRING)",
    )
    script.view(
        "whole",
        f"""SELECT base + n AS seq, customer, `type`, id, {content} FROM archived_events
        UNION ALL SELECT seq, customer, `type`, id, {content} FROM candidates""",
    )
    script.view(
        "claims",
        f"""SELECT * FROM whole
        UNION ALL SELECT seq, customer, `type`, request_key, {content}
            FROM whole WHERE request_key IS NOT NULL
        UNION ALL SELECT seq, customer, `type`, id, {nothing} FROM archived_aliases
        UNION ALL SELECT seq, customer, `type`, id, {nothing} FROM shared_keys""",
    )
    script.view(
        "owners",
        """SELECT * FROM (
            SELECT *, ROW_NUMBER() OVER (PARTITION BY customer, `type`, id ORDER BY seq) AS place
            FROM claims
        ) WHERE place = 1""",
    )
    # Lines with no second key look up their first again, or all of them would go to one subtask.
    script.view(
        "judged",
        f"""SELECT c.*, {_part_of("c.n", parts)} AS part,
            a.seq AS a_seq, a.occurred_at AS a_at, a.`data` AS a_data,
            b.seq AS b_seq, b.occurred_at AS b_at, b.`data` AS b_data,
            CASE WHEN a.seq = c.seq AND b.seq = c.seq THEN 'accepted'
                WHEN a.seq = b.seq AND a.occurred_at = c.occurred_at AND a.`data` = c.`data`
                    AND a.request_key IS NOT DISTINCT FROM c.request_key THEN 'duplicate'
                ELSE 'doubtful' END AS outcome
        FROM candidates c
        JOIN owners a ON a.customer = c.customer AND a.`type` = c.`type` AND a.id = c.id
        JOIN owners b ON b.customer = c.customer AND b.`type` = c.`type`
            AND b.id = COALESCE(c.request_key, c.id)""",
    )
    script.lines_into("accepted", accepted, "SELECT line FROM judged WHERE outcome = 'accepted'")
    script.wanted(
        "doubtful",
        "line STRING, a_seq BIGINT, a_at BIGINT, a_data STRING,"
        " b_seq BIGINT, b_at BIGINT, b_data STRING",
        "SELECT line, a_seq, a_at, a_data, b_seq, b_at, b_data"
        " FROM judged WHERE outcome = 'doubtful'",
    )
    script.wanted(
        "copies",
        "part INT, seq BIGINT",
        "SELECT DISTINCT part, a_seq FROM judged WHERE outcome = 'duplicate'",
    )
    script.wanted(
        "outcomes",
        "part INT, outcome STRING, events BIGINT, digest BIGINT, reach BIGINT",
        f"""SELECT part, outcome, {DIGEST},
            MAX(CASE WHEN occurred_at <= {believed_until} THEN occurred_at END)
        FROM judged GROUP BY part, outcome""",
    )
    script.wanted(
        "hours",
        "customer STRING, `type` STRING, events BIGINT, first_at BIGINT, last_at BIGINT",
        f"""SELECT customer, `type`, COUNT(*), MIN(occurred_at), MAX(occurred_at)
        FROM judged WHERE outcome = 'accepted' GROUP BY customer, `type`, occurred_at / {HOUR}""",
    )


def _part_of(n: str, parts: Sequence[Part], first: int = 0) -> str:
    if len(parts) == 1:
        return str(first)
    half = len(parts) // 2
    low, high = _part_of(n, parts[:half], first), _part_of(n, parts[half:], first + half)
    return f"CASE WHEN {n} < {parts[half].first} THEN {low} ELSE {high} END"
