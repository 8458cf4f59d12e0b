"""Users' text inside SQL, for DuckDB and Flink alike."""


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
