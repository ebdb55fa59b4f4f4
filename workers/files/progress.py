"""A progress bar, shown only on a terminal that the output does not also go to."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from milena.workers.files.containers import Records
from milena.workers.files.problems import Record

_RECORDS_PER_UPDATE = 32


@contextmanager
def progress_bar(records: Records, files: list[str], *, writes_to_stdout: bool) -> Iterator[Callable[[Record], None]]:
    """Gives a function to call after each record."""
    if not sys.stderr.isatty() or (writes_to_stdout and sys.stdout.isatty()):
        yield lambda record: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (TextColumn("{task.fields[count]:,} records"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    total = sum(map(os.path.getsize, files)) if all(map(os.path.isfile, files)) else None
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, count=0)

        def advance(record: Record) -> None:
            if record.number % _RECORDS_PER_UPDATE == 0:
                bar.update(task, completed=records.bytes_read, count=record.number)

        yield advance
