"""The textbook design: a PostgreSQL row for each event."""

import msgspec
import psycopg

from usage import MONTH, batches

BULK_ROWS = 250_000


class Line(msgspec.Struct, gc=False):
    id: str
    customer: str
    type: str
    occurred_at: str
    data: msgspec.Raw


class Baseline:
    def __init__(self, url):
        self.db = psycopg.connect(url, autocommit=True)
        self.db.execute("""
            CREATE TABLE IF NOT EXISTS events (
                id text PRIMARY KEY, customer text NOT NULL, type text NOT NULL,
                occurred_at timestamptz NOT NULL, data jsonb NOT NULL,
                ingested_at timestamptz NOT NULL DEFAULT now());
            CREATE INDEX IF NOT EXISTS by_time ON events (customer, type, occurred_at);
            CREATE TEMP TABLE incoming (
                id text, customer text, type text, occurred_at timestamptz, data jsonb
            ) ON COMMIT DELETE ROWS""")

    def ingest(self, path):
        decode = msgspec.json.Decoder(Line).decode
        with path.open("rb") as file:
            for batch in batches(file, BULK_ROWS):
                lines = map(decode, batch)
                self._store(
                    (e.id, e.customer, e.type, e.occurred_at, str(e.data, "utf-8")) for e in lines
                )

    def record(self, events):
        encode = msgspec.json.encode
        self._store(
            (e["id"], e["customer"], e["type"], e["occurred_at"], encode(e["data"]).decode())
            for e in events
        )

    def _store(self, rows):
        with self.db.transaction(), self.db.cursor() as cursor:
            with cursor.copy("COPY incoming FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
            cursor.execute("INSERT INTO events SELECT * FROM incoming ON CONFLICT DO NOTHING")

    def group_by(self):
        """All six meters in one parallel scan. count(DISTINCT) would sort, and be much slower."""
        query = """
            WITH parts AS (
                SELECT customer, data->>'model' AS model, data->>'user' AS who,
                    count(*) AS requests,
                    sum((data->'input_tokens')::numeric - (data->'cached_tokens')::numeric)
                        AS input,
                    sum((data->'cached_tokens')::numeric) AS cached,
                    sum((data->'output_tokens')::numeric) AS output,
                    max((data->'input_tokens')::numeric) AS longest
                FROM events WHERE type = 'llm.call' AND occurred_at >= %s AND occurred_at < %s
                GROUP BY 1, 2, 3)
            SELECT customer, model, sum(input), sum(cached), sum(output), sum(requests),
                count(DISTINCT who), max(longest)
            FROM parts GROUP BY customer, ROLLUP (model)"""
        return self.db.execute(query, MONTH).fetchall()
