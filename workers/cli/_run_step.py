"""`milena run --step`, and its --dry-run."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from milena.workers.cli._asking import Asking, say
from milena.workers.cli._translation import shown_errors
from milena.workers.files.wording import counted

if TYPE_CHECKING:
    from milena.topics.config import Config
    from milena.workers.exchanges.exceptions import Problem
    from milena.workers.files.read.inputs import Inputs
    from milena.workers.files.records import FileRecord
    from milena.workers.steps.logic import StepLogic

_SHOWN_PROBLEMS = 20


def run_step(asking: Asking, name: str, inputs: Inputs, output: Path, rejects: Path | None) -> None:
    import msgspec

    from milena.topics.contract import JOB
    from milena.workers.exchanges.exceptions import Problem
    from milena.workers.files.read.listing import list_files
    from milena.workers.files.rejects import reject_line
    from milena.workers.files.write.output_files import OptionalFile, OutputFiles, beside, is_regular
    from milena.workers.transfer.run_choices import RunChoices
    from milena.workers.transfer.step_journal import StepJournal
    from milena.workers.transfer.step_rows import prepared_rows
    from milena.workers.transfer.step_run import StepRun

    if any(path and {".parquet", ".csv", ".tsv"} & set(path.suffixes) for path in (output, rejects)):
        raise click.UsageError("A step writes JSON Lines, so name a file such as out.jsonl.")
    logic = _logic(asking.config, name)
    if name in asking.config.callers:
        say(f"A file's calls are those of the caller {asking.route}, so the limits in callers.{name} do not apply.")
    target, headers = _addressing(asking.config, logic, asking.route)
    asking = replace(asking, headers={JOB: name.encode()} | headers | asking.headers)
    rejects = rejects or (beside(output, "rejects") if is_regular(output) else None)
    choices = RunChoices(asking.config, asking.route, asking.headers)
    unanswered = Problem("no-answer", "no answer has come yet")

    with shown_errors(), OutputFiles(list_files(inputs.paths).files, map(Path, inputs.paths)) as outputs:
        outputs.claim(asking.journal_path)
        written = outputs.open(output)
        rejected = rejects and (OptionalFile(outputs, rejects) if is_regular(rejects) else outputs.open(rejects))
        with closing(StepJournal(asking.journal_path, target, choices.of)) as journal:
            run = StepRun(logic, journal)
            for row in prepared_rows(logic, inputs, say):
                run.add(row)
            run.add_batches()
            asking.take_up(journal)
            goes_on = True
            while not run.settle() and goes_on:
                goes_on = asking.ask(journal, choices.providers)
            counts = run.counts
            for record, ending in journal.rows():
                if isinstance(ending, bytes):
                    counts["written"] += 1
                    written.write((msgspec.json.format(ending, indent=-1) if b"\n" in ending else ending) + b"\n")
                    continue
                _reject(counts, record, ending or unanswered)
                if rejected:
                    rejected.write(reject_line(record, ending or unanswered))
    enriched = counts["written"] - counts["passed"]
    say(f"{name}: {enriched:,} enriched, {_others(counts)}; {counted(counts['repairs'], 'repair')}")
    say(f"Wrote {output}" + (f" and {rejects}" if rejects and counts["rejected"] else ""))
    if counts["rejected"]:
        raise SystemExit(1)


def show_requests(config: Config, name: str, inputs: Inputs, route: str, headers: dict[str, bytes]) -> None:
    """Each as its provider would get it, in the exchange log's layout."""
    import msgspec

    from milena.topics.connection import Connection
    from milena.workers.calls.choosing import choices_by_target
    from milena.workers.calls.preparing import Preparer
    from milena.workers.calls.record_errors import RecordError
    from milena.workers.exchanges.exceptions import Problem
    from milena.workers.exchanges.exchange import json_line
    from milena.workers.steps.logic import FORMAT

    logic, preparer = _logic(config, name), Preparer(config)
    target, own_headers = _addressing(config, logic, route)
    connection = Connection(config, FORMAT, route=route)
    request = connection.envelope(target, None, own_headers | headers, stream=False, operation=logic.operation)
    counts: Counter[str] = Counter()
    with shown_errors():
        for records, body in _requests(logic, inputs, counts):
            (choices, *_) = choices_by_target(config, (), request, lambda: logic.model, body).values()
            try:
                prepared = preparer.prepare(route, FORMAT, body, request, request.call, choices)
            except Exception as error:  # As a worker does, which answers with an error in the request's place.
                refusal = RecordError.of(error)
                for record in records:
                    _reject(counts, record, Problem(refusal.code, str(refusal)))
                continue
            counts["requests"] += 1
            line: dict[str, Any] = {"rows": [record.place for record in records], "provider": prepared.name}
            line |= {"format": prepared.format, "operation": logic.operation, "model": prepared.result.model}
            sys.stdout.buffer.write(json_line(line | {"request": msgspec.Raw(prepared.result.data)}))
    say(f"{name}: {counted(counts['requests'], 'request')}, {_others(counts)}. Nothing was sent.")
    if counts["rejected"]:
        raise SystemExit(1)


def _requests(logic: StepLogic, inputs: Inputs, counts: Counter[str]) -> Iterator[tuple[list[FileRecord], bytes]]:
    from itertools import islice

    from milena.workers.transfer.step_rows import prepared_rows

    def asked() -> Iterator[tuple[FileRecord, bytes]]:
        for row in prepared_rows(logic, inputs, say):
            if row.problem:
                _reject(counts, row.record, row.problem)
            elif row.prepared is None:
                counts["passed"] += 1
            else:
                yield row.record, row.prepared

    rows = asked()
    if logic.operation == "chat":
        yield from (([record], body) for record, body in rows)
    while some := list(islice(rows, logic.events_per_call)):
        records = (record for record, _ in some)
        for count, body in logic.batches([prepared for _, prepared in some]):
            yield list(islice(records, count)), body


def _logic(config: Config, name: str) -> StepLogic:
    from milena.workers.steps.logic import StepLogic

    if name not in config.steps:
        known = f"the steps are {', '.join(config.steps)}" if config.steps else "give a --config that has [steps]"
        raise click.BadParameter(f"there is no step {name!r}; {known}", param_hint="--step")
    return StepLogic(config, name)


def _addressing(config: Config, logic: StepLogic, route: str) -> tuple[str, dict[str, bytes]]:
    """A target and headers. A route's `to` would win over `[models]`, so then the step's choices are spelt out."""
    from milena.topics.contract import FALLBACKS

    if not (logic.to or config.route(route).to):
        return "", {}
    first, *fallbacks = logic.choices
    return first, {FALLBACKS: ",".join(fallbacks).encode()} if fallbacks else {}


def _reject(counts: Counter[str], record: FileRecord, problem: Problem) -> None:
    counts["rejected"] += 1
    if counts["rejected"] <= _SHOWN_PROBLEMS:
        say(record.describe(problem))


def _others(counts: Counter[str]) -> str:
    return f"{counts['passed']:,} passed through, {counts['rejected']:,} rejected"
