"""The lines that Flink can take by itself: those that `Validator` would take just as they are.

Anything else, right or wrong, is left to `Validator`, so that there is only one set of rules.
"""

from collections.abc import Collection

from meterbook import names
from meterbook.flink.script import TAB, Script, joined, matches, once
from meterbook.instants import EARLIEST, to_micros
from meterbook.intake.scalars import NO_ID
from meterbook.log.archive import EVENT_COLUMNS
from meterbook.sql_text import literal

_LONGEST = 20_000  # too short to hold too many fields
_CHARACTERS = r'[^"\\\x00-\x1f]'
_STRING = rf'"(?:{_CHARACTERS}++|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F]|0000)[0-9a-fA-F]{{4}})*+"'
_SCALAR = rf"{_STRING}|-?(?:0|[1-9][0-9]{{0,17}})(?:\.[0-9]{{1,30}})?|true|false|null"


def _object(value: str) -> str:
    return rf'\{{ *(?:"{_CHARACTERS}*+" *: *(?:{value}) *(?:, *(?=")|(?=\}})))*+\}}'


def _value(depth: int) -> str:
    if not depth:
        return _SCALAR
    inner = _value(depth - 1)
    return rf"{_SCALAR}|{_object(inner)}|\[ *(?:(?:{inner}) *(?:, *+(?!\])|(?=\])))*+\]"


# Printable ASCII. A plus could be a spreadsheet's 1E+15, and a brace would hide where `data` is.
_NAME = rf"[0-9A-Za-z](?:[ !#-*,-\[\]-z|~]{{0,{names.LONGEST_NAME - 1}}}+(?<! ))"
_TIME = (
    r"20[0-9]{2}-[0-9]{2}-[0-9]{2}T(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?"
    r"(?:Z|[+-](?:0[0-9]|1[0-4]):[0-5][0-9])"
)
_NO_ID = "|".join(sorted(one for one in NO_ID if "\\" not in one))
_PAIR = (
    rf'(?:"(?:customer|type)": *"{_NAME}"|"occurred_at": *"{_TIME}"'
    rf'|"(?:id|request_id)": *"(?!(?i:{_NO_ID})"){_NAME}")'
)
_NEXT = r'(?:, *(?=")|(?=\}))'
_EVENT = rf'\{{(?:{_PAIR}{_NEXT})*+(?:"data": *{_object(_value(2))}{_NEXT})?(?:{_PAIR}{_NEXT})*+\}}'

# A raw line is its number, "t" for text or "b" for base64, and the message.
NUMBER, MESSAGE = (
    f"CAST(SPLIT_INDEX(line, {TAB}, 0) AS BIGINT)",
    f"SUBSTR(line, INSTR(line, {TAB}) + 3)",
)


def sort(script: Script, types: tuple[str, ...], latest: int, linked: Collection[str]) -> None:
    """From the view `raw_lines`, make `plain_lines` in the archive's form, and `odd_lines`.

    A line is odd if its customer's name is `linked` to another.
    """
    is_plain = f"CHAR_LENGTH(line) < {_LONGEST} AND " + matches("line", rf"[0-9]+\tt\t{_EVENT}")
    script.view(
        "messages",
        "SELECT line, body FROM "
        + once("raw_lines", body=f"CASE WHEN {is_plain} THEN {MESSAGE} END"),
    )
    inner = literal(r"(?s)(?<!^)\{.*\}(?!$)")
    script.view(
        "unpacked",
        f"SELECT line, body, found FROM {once('messages', found=f'REGEXP_SUBSTR(body, {inner})')}",
    )
    envelope = "CASE WHEN found IS NULL THEN body ELSE REPLACE(body, found, '0') END"
    fields = {
        f"said_{name}": f"JSON_VALUE({envelope}, '$.{name}')"
        for name in ("customer", "type", "occurred_at", "id", "request_id")
    }
    script.view(
        "said", f"SELECT line, found, {', '.join(fields)} FROM {once('unpacked', **fields)}"
    )
    script.view("timed", f"SELECT * FROM {once('said', occurred_at=_micros('said_occurred_at'))}")
    sound = f"""COALESCE(said_customer IS NOT NULL
        AND COALESCE(said_id, said_request_id) IS NOT NULL
        AND said_customer NOT IN ({", ".join(map(literal, ["", *sorted(linked)]))})
        AND said_type IN ({", ".join(map(literal, types))})
        AND occurred_at BETWEEN {to_micros(EARLIEST)} AND {latest}, FALSE)"""
    script.view("odd_lines", f"SELECT line FROM timed WHERE NOT {sound}")
    identity = f"{_rfc3339('occurred_at')} || '|' || said_request_id"
    script.view(
        "plain_lines",
        f"""SELECT {joined(EVENT_COLUMNS)} FROM (
            SELECT {NUMBER} AS n, said_customer AS customer, said_type AS `type`, occurred_at,
                COALESCE(said_id, {identity}) AS id, said_request_id AS request_id,
                CASE WHEN said_id <> {identity} THEN {identity} END AS request_key,
                COALESCE(found, '{{}}') AS `data`
            FROM timed WHERE {sound})""",
    )


def _micros(text: str) -> str:
    """Null for a day that the calendar does not have."""

    def number(start: int) -> str:
        return f"CAST(SUBSTR({text}, {start}, 2) AS BIGINT)"

    days = f"TIMESTAMPDIFF(DAY, DATE '1970-01-01', TRY_CAST(SUBSTR({text}, 1, 10) AS DATE))"
    sign = f"CASE SUBSTR({text}, -6, 1) WHEN '-' THEN -1 ELSE 1 END"
    ahead = (
        f"CASE WHEN {text} LIKE '%Z' THEN 0 ELSE {sign} * ({number(-5)} * 60 + {number(-2)}) END"
    )
    minutes = f"CAST({days} AS BIGINT) * 1440 + {number(12)} * 60 + {number(15)} - {ahead}"
    digits = f"COALESCE(REGEXP_SUBSTR({text}, '(?<=[.])[0-9]{{1,6}}'), '0')"
    return f"(({minutes}) * 60 + {number(18)}) * 1000000 + CAST(RPAD({digits}, 6, '0') AS BIGINT)"


def _rfc3339(micros: str) -> str:
    fraction = f"MOD({micros}, 1000000)"
    return f"""REPLACE(FROM_UNIXTIME({micros} / 1000000), ' ', 'T') || CASE WHEN {fraction} = 0
        THEN 'Z' ELSE '.' || LPAD(CAST({fraction} AS STRING), 6, '0') || 'Z' END"""
