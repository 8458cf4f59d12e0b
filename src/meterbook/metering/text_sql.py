"""Text in DuckDB expressions."""

from meterbook.core import names


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def is_like(text: str, pattern: str) -> str:
    return f"regexp_full_match({text}, {literal(pattern)})"


def comparable(text: str) -> str:
    """`names.comparable`, for stored events."""
    return f"""CASE
        WHEN {text} IN ('True', 'TRUE', 'False', 'FALSE') THEN lower({text})
        WHEN {text} LIKE '-0%' AND {is_like(text, names.NEGATIVE_ZERO)} THEN '0'
        WHEN {text} LIKE '%0' AND {text} LIKE '%.%' AND {is_like(text, names.FRACTION_PATTERN)}
            THEN rtrim(rtrim({text}, '0'), '.')
        ELSE nfc_normalize({text}) END"""
