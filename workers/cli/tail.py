"""`milena tail`"""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from milena.workers.cli._kafka import Config, kafka_options_or_ups, route_option
from milena.workers.cli._translation import FILE, FORMATS, shown_errors
from milena.workers.garbage import seldom_collected

if TYPE_CHECKING:
    from milena.workers.files.write.output_files import OutputFile
    from milena.workers.transfer.tailing import Tail


@click.command(short_help="Write topics out as an exchange log.")
@click.argument("topics", nargs=-1, metavar="[TOPIC]...")
@click.option("--format", "target", metavar="FORMAT", help=f"Read the two output topics of {FORMATS}.")
@click.option("-o", "--output", type=FILE, help="[default: standard output]")
@click.option("-f", "--follow", is_flag=True, help="Keep reading until Ctrl-C.")
@click.option("-n", "--lines", "limit", type=click.IntRange(1), metavar="N", help="Stop after N lines.")
@click.option("--new", is_flag=True, help="Skip what is there already, and follow.")
@click.option("--partition", type=click.IntRange(0), help="Only this partition.")
@click.option("--offset", type=click.IntRange(0), help="Start at this offset of --partition, with a whole stream.")
@click.option("--key", help="Only records with this key.")
@click.option("--call-id", metavar="ID", help="Only records with this llm-call-id.")
@route_option
@kafka_options_or_ups
def command(
    config: Config,
    topics: tuple[str, ...],
    target: str | None,
    output: Path | None,
    follow: bool,
    limit: int | None,
    new: bool,
    partition: int | None,
    offset: int | None,
    key: str | None,
    call_id: str | None,
    route: str,
) -> None:
    """Write what topics hold as an exchange log, from their start to their present end.

    A stream becomes one line. Lines that came from `milena send` are put together again and in their order, and the
    exit status is 1 if some have not come, or were rejected. The losses topic gives its reports, and the dead-letter
    topic the original records with their causes. Pipe into `milena translate --as ...` for other layouts.
    """
    import asyncio

    from milena.topics.config.model import SIDES
    from milena.workers.files.write.output_files import OutputFiles
    from milena.workers.transfer.tailing import Tail

    of_target = [config.output_topic(route, target, side) for side in SIDES] if target else []
    names = list(dict.fromkeys([*topics, *of_target]))
    if not names:
        raise click.UsageError("Name a topic, or a format with --format.")
    if offset is not None and (partition is None or new):
        raise click.UsageError("--offset needs --partition, and cannot go with --new.")
    wanted_key = os.fsencode(key) if key else None
    tail = Tail(config, names, partition, key=wanted_key, call_id=call_id, follow=follow or new, limit=limit)
    if new or offset is not None:
        tail.start = "end" if offset is None else offset

    with shown_errors(), seldom_collected(), OutputFiles() as outputs:
        written = asyncio.run(_write(tail, outputs.open(output)))
    click.echo(f"Lines written: {written}", err=True)
    if tail.shortfall:
        advice = "They are still on their way (`milena send --wait` waits), or `milena dead-letters list` shows them."
        raise click.ClickException(f"{tail.shortfall}. {advice}")
    if tail.rejected:
        raise click.ClickException(f"{tail.rejected} rejected by a worker; `milena dead-letters list` says why.")


async def _write(tail: Tail, output: OutputFile) -> int:
    import asyncio
    from contextlib import aclosing

    if tail.follow:  # A signal is the normal way to end, so what has been read is kept.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, setattr, tail, "stopping", True)
    written = 0
    async with aclosing(tail.lines()) as batches:
        async for lines in batches:
            for line in lines:
                output.write(line)
                written += 1
                if written == tail.limit:
                    return written
            if tail.follow:
                sys.stdout.buffer.flush()
    return written
