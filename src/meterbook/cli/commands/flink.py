"""The commands for streaming: flink setup, run and stop."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from meterbook.cli.commands.kafka import report_of, settings_in
from meterbook.cli.frame import Report, Session, command, group, say
from meterbook.cli.options import KafkaSettings
from meterbook.cli.signals import until_told

flink = group("flink", "Stream events through Kafka and Flink.")


@command(flink, "setup")
def setup(session: Session) -> Report:
    """Build the Flink job, and fetch Flink. It needs Java 17 and Maven, and no books.

    Example: meterbook flink setup
    """
    from meterbook.integrations.flink.building import built

    found = built(os.environ, say)
    return Report(found, [f"The job is {found.jar}."])


@command(flink, "run")
def run(
    session: Session,
    cluster: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Your cluster's REST API, in place of a mini-cluster."
        ),
    ] = None,
    parallelism: Annotated[
        int, typer.Option(metavar="N", min=1, max=720, help="Task slots, for a job that it starts.")
    ] = 1,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Make the job's state anew from the archive.")
    ] = False,
    until_end: Annotated[
        bool, typer.Option("--until-end", help="Stop once all that Kafka has is in the books.")
    ] = False,
    kafka_settings: KafkaSettings = None,
    flink_settings: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Flink's settings, in the same form.")
    ] = None,
) -> Report:
    """Start the Flink job unless it is running, and take its events into the books.

    It goes on from the latest checkpoint or savepoint, and is safe to kill.

    Example: meterbook flink run --parallelism 4
    """
    from meterbook.integrations.flink.options import RunOptions

    options = RunOptions(
        cluster=cluster,
        parallelism=parallelism,
        rebuild=rebuild,
        until_end=until_end,
        kafka=settings_in(kafka_settings),
        flink=settings_in(flink_settings),
    )
    with until_told() as stop:
        result = session.open().flink.run(options, stop=stop, warn=say)
    # To a supervisor, a stop that was asked for is no failure.
    return replace(report_of(result), needs_a_person=False) if stop.is_set() else report_of(result)


@command(flink, "stop")
def stop(
    session: Session,
    cluster: Annotated[str, typer.Option(metavar="HOST:PORT", help="Your cluster's REST API.")],
) -> Report:
    """Stop the job on your own cluster, with a savepoint that the next run starts from.

    Example: meterbook flink stop --cluster jobmanager:8081
    """
    savepoint = session.open().flink.stop(cluster)
    return Report({"savepoint": savepoint}, [f"Stopped, with the savepoint {savepoint}."])
