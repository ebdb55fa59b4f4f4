"""`milena send`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from milena.workers.cli._kafka import (
    Config,
    header_option,
    job_option,
    kafka_options,
    read_targets,
    route_option,
    with_job,
)
from milena.workers.cli._translation import FILE, FORMATS, input_options, shown_errors
from milena.workers.garbage import seldom_collected

if TYPE_CHECKING:
    from milena.workers.exchanges.exceptions import Problem
    from milena.workers.files.read.inputs import Inputs
    from milena.workers.files.records import FileRecord
_SHOWN_PROBLEMS = 20


@click.command(short_help="Send the traffic in files to the workers.")
@click.option("--to", metavar="FORMAT", help=f"{FORMATS}, or a provider; several with commas.  [default: the route's]")
@input_options
@click.option("--rejects", type=FILE, help="Write the lines that cannot be sent here, ready to run again.")
@click.option("--wait", is_flag=True, help="Return only when the workers have dealt with every record.")
@click.option("--execute", is_flag=True, help="Have executors call the providers, in place of the logged answers.")
@job_option
@header_option
@route_option
@kafka_options
def command(
    config: Config,
    inputs: Inputs,
    to: str | None,
    rejects: Path | None,
    wait: bool,
    execute: bool,
    job: str | None,
    headers: dict[str, bytes],
    route: str,
) -> None:
    """Send the requests, responses and streams in files to the input topics.

    It reads every file that `milena translate` reads; `milena tail` writes the translations back. A line that cannot be
    sent is reported and stops nothing, and the exit status is then 1.
    """
    import asyncio

    from milena.topics.exceptions import SetupError
    from milena.topics.kafka.group_offsets import wait_for_workers
    from milena.workers.files.read.listing import list_files
    from milena.workers.files.rejects import reject_line
    from milena.workers.files.write.output_files import OutputFiles
    from milena.workers.transfer.sending import Send

    send = Send(config, route, read_targets(config, to), with_job(headers, job), execute)
    totals = send.totals

    with shown_errors(), seldom_collected():
        with OutputFiles(list_files(inputs.paths).files) as outputs:
            rejected = outputs.open(rejects) if rejects else None

            def report(record: FileRecord, problem: Problem) -> None:
                if problem.skipped:
                    return
                if rejected:
                    rejected.write(reject_line(record, problem))
                if not rejected or totals.rejected <= _SHOWN_PROBLEMS:
                    click.echo(record.describe(problem), err=True)

            try:
                last_offsets = asyncio.run(send.send(inputs, report))
            except (SetupError, KeyboardInterrupt):
                if totals.records:
                    click.echo(f"Stopped early. Kafka may hold up to the first {totals.sent + 1} lines.", err=True)
                raise
        read = totals.sent + totals.rejected + totals.skipped
        counts = f"{totals.sent} sent as {totals.records} records, {totals.rejected} rejected, {totals.skipped} skipped"
        click.echo(f"{read} read: {counts}", err=True)
        if wait:
            click.echo("Waiting for the workers", err=True)
            asyncio.run(wait_for_workers(config, last_offsets))
    if totals.rejected:
        raise SystemExit(1)
