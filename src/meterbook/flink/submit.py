"""Runs in Flink's environment, and imports nothing of Meterbook's.

Each line of its input is a request, and gets one line in answer. It stays, since a JVM takes far
longer to start than a small job to run. When its input ends it cancels what is still running.
"""

import json
import os
import queue
import sys
import threading
from typing import Any


def _submitted(request: dict[str, Any]) -> Any:
    from pyflink.common import Configuration
    from pyflink.table import EnvironmentSettings, TableEnvironment

    config = Configuration()
    for key, value in request["config"].items():
        config.set_string(key, value)
    tables = TableEnvironment.create(
        EnvironmentSettings.new_instance().with_configuration(config).build()
    )
    for statement in request["statements"]:
        tables.execute_sql(statement)
    together = tables.create_statement_set()
    for insert in request["inserts"]:
        together.add_insert_sql(insert)
    return together.execute()


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the JVM prints there too
    requests: queue.Queue[str] = queue.Queue()
    running: list[Any] = []

    def work() -> None:
        while True:
            request, failure = json.loads(requests.get()), None
            try:
                running[:] = [_submitted(request)]
                running[0].wait()
            except Exception as error:
                failure = str(error)
            running.clear()
            print(json.dumps(failure), file=answers)

    threading.Thread(target=work, daemon=True).start()
    for line in sys.stdin:
        requests.put(line)
    for one in running:
        one.get_job_client().cancel().result()


if __name__ == "__main__":
    main()
