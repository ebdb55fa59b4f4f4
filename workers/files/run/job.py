"""One run of `milena translate` or `milena inspect`, from the options to the counts.

The work has two halves. Parsing, translating and rendering a record need no other record, so a `Step` does them, in as
many processes as there are cores. The rest must see every record in order, and stays in this process: cutting files
into records, counting, giving a batch its ids, and writing. That is why the output is the same bytes whatever the
number of processes.
"""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from milena.workers.files import signals
from milena.workers.files.batch import request_index
from milena.workers.files.batch.batch_sink import BatchSink
from milena.workers.files.batch.retries import RetriedResults
from milena.workers.files.exchange import id_text, json_line
from milena.workers.files.outcome import RecordOutcome
from milena.workers.files.read.containers import FileRecords
from milena.workers.files.read.inputs import list_files
from milena.workers.files.read.sources import BATCHES
from milena.workers.files.records import FileRecord
from milena.workers.files.run.counts import RunCounts
from milena.workers.files.run.options import Job, plan_step
from milena.workers.files.run.parallel import available_cores, run_in_order
from milena.workers.files.run.progress_bar import progress_bar
from milena.workers.files.run.step import Step
from milena.workers.files.wording import printable
from milena.workers.files.write.output_files import OutputFile, OutputFiles, beside, is_regular
from milena.workers.files.write.sinks import FileSink, ResultSink, SingleFileSink

SHOWN_ALIKE = 5  # rejections with one cause, and missing ids, that are printed before the rest are only counted


def run(job: Job, say: Callable[[str], None]) -> tuple[RunCounts, list[str]]:
    """Returns the counts, and a line about each file that was written without being named."""
    # 1. Check the options and find the inputs, so that a mistake costs no file.
    step = plan_step(job)
    listing = list_files(job.inputs.paths)
    with ExitStack() as stack:
        # 2. Open the outputs under hidden names. Signals are caught first, so that those files are always removed.
        check_signals = stack.enter_context(signals.raised_on(signals.SIGNALS))
        every_input = [*listing.files, *job.back, *list_files(job.requests).files]
        outputs = stack.enter_context(OutputFiles(every_input))
        collector = _Collector(job, step, outputs, say)
        collector.counts.ignored_files = listing.ignored

        # 3. Index the requests that results will be joined to. It must be whole before any process reads it.
        if job.back or job.requests:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="milena-"))
            _build_index(job, step, Path(scratch, "index"))

        # 4. Run the step over the records, and collect the outcomes in the records' order.
        records = FileRecords(listing.files, job.inputs.encoding)
        collector.counts.empty_files = records.empty_files
        results = stack.enter_context(closing(run_in_order(step, records, job.jobs or available_cores())))
        with progress_bar(records, listing.files, writes_to_stdout=not job.dry_run and not job.output) as advance:
            for record, outcome in results:
                check_signals()
                collector.add(record, outcome)
                advance(record)

        # 5. Write what had to wait for the end. Leaving the block then gives the outputs their real names.
        files = collector.finish()
        check_signals()
        return collector.counts, files


class _Collector:
    """What must see every record in order: the counts, the files, and the ids that have been answered."""

    def __init__(self, job: Job, step: Step, outputs: OutputFiles, say: Callable[[str], None]) -> None:
        self.counts = RunCounts()
        self._job, self._step, self._outputs, self._say = job, step, outputs, say
        # The main output is opened last, and so appears last.
        self._rejects = outputs.open(job.rejects) if job.rejects else None
        self._losses = outputs.open(job.losses) if job.losses else None
        self._retries = RetriedResults() if job.back or job.requests else None
        self._missing_path = None
        if self._retries and job.output and is_regular(job.output):
            self._missing_path = beside(job.output, "missing", ".jsonl")
            outputs.supersede(self._missing_path)
        self._sink = None if job.dry_run else _sink(job, step, outputs)

    def add(self, record: FileRecord, outcome: RecordOutcome) -> None:
        if self._retries and outcome.paired_key is not None:
            for settled in self._retries.add(outcome.paired_key, record, outcome):
                self._collect(*settled)
        else:
            self._collect(record, outcome)

    def _collect(self, record: FileRecord, outcome: RecordOutcome) -> None:
        alike = self.counts.add(record, outcome)
        if outcome.code is None:
            self._write(record, outcome)
        elif not outcome.skipped:
            self._reject(record, outcome, outcome.code, alike)

    def _write(self, record: FileRecord, outcome: RecordOutcome) -> None:
        if self._sink:
            self._sink.write(record, outcome)
        if self._losses and outcome.losses:
            place = {"version": 1, "id": outcome.id, "file": printable(record.file), "line": record.line}
            self._losses.write(json_line(place | {"losses": outcome.losses}))

    def _reject(self, record: FileRecord, outcome: RecordOutcome, code: str, alike: int) -> None:
        if self._rejects:
            self._rejects.write(outcome.data)
        worth_printing = alike <= SHOWN_ALIKE or self._job.verbose
        if worth_printing and not self._job.dry_run:
            self._say(f"{record.place}: rejected ({printable(code)}): {printable(outcome.cause)}")

    def finish(self) -> list[str]:
        if self._retries:
            for settled in self._retries.remaining():
                self._collect(*settled)
        files = self._sink.finish() if self._sink else []
        return files + self._list_missing()

    def _list_missing(self) -> list[str]:
        if not self._retries or not self._step.index_path:
            return []
        listed: OutputFile | None = None
        with closing(self._retries):
            for key, request in request_index.missing(self._step.index_path, self._retries.answered):
                self.counts.missing += 1
                if self._missing_path:
                    listed = listed or self._outputs.open(self._missing_path, claimed=True)
                    listed.write(json_line(request))
                if not listed or self.counts.missing <= SHOWN_ALIKE or self._job.verbose:
                    what = "only a rejected result" if key in self._retries.rejected else "no result"
                    self._say(printable(f"{request['file']}:{request['line']}: {what} for id {id_text(request['id'])}"))
        return [f"{self._missing_path}: the ids with no result"] if listed else []


def _build_index(job: Job, step: Step, path: Path) -> None:
    step.index_path = path
    if job.back:
        sent_format = request_index.index_side_files(job.back, path)
        step.inputs = replace(job.inputs, format=job.inputs.format or sent_format)
    else:
        request_index.index_requests(job.inputs, job.requests, path)


def _sink(job: Job, step: Step, outputs: OutputFiles) -> FileSink:
    if step.layout in BATCHES:
        return BatchSink(
            outputs,
            job.output,
            name=step.layout,
            target=step.target,
            side_path=job.side_file,
            max_requests=job.max_requests,
            max_bytes=job.max_bytes,
        )
    if step.layout == "results" and job.output and is_regular(job.output):
        return ResultSink(outputs, job.output)
    return SingleFileSink(outputs, job.output)
