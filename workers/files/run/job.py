"""One run of `milena translate` or `milena inspect`, from the options to the counts."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from milena.workers.files import signals
from milena.workers.files.batch import request_index
from milena.workers.files.batch.retries import Answers
from milena.workers.files.convert import Converter, Policy
from milena.workers.files.exchange import id_text, json_line
from milena.workers.files.read.containers import Records
from milena.workers.files.read.inputs import Inputs, list_files
from milena.workers.files.read.sources import BATCHES, OWN_BATCH
from milena.workers.files.records import JobError, Record, printable
from milena.workers.files.run.counts import Tally
from milena.workers.files.run.parallel import available_cores, run_in_order
from milena.workers.files.run.progress_bar import progress_bar
from milena.workers.files.run.step import Outcome, Step
from milena.workers.files.write import training
from milena.workers.files.write.output_files import Output, Outputs, beside, is_regular
from milena.workers.files.write.sinks import BatchSink, PlainSink, ResultSink, Sink

SHOWN_ALIKE = 5  # rejections with one cause, and missing ids, that are printed before the rest are only counted


@dataclass(frozen=True)
class Job:
    inputs: Inputs
    target: str | None
    policy: Policy = field(default_factory=Policy)
    layout: str | None = None
    output: Path | None = None
    rejects: Path | None = None
    losses: Path | None = None
    side_file: Path | None = None
    back: tuple[str, ...] = ()
    requests: tuple[str, ...] = ()
    max_requests: int | None = None
    max_bytes: int | None = None
    jobs: int | None = None
    verbose: bool = False
    dry_run: bool = False


def run(job: Job, say: Callable[[str], None]) -> tuple[Tally, list[str]]:
    """Returns the counts, and a line about each file that was written without being named."""
    step = _plan(job)
    listing = list_files(job.inputs.paths)
    with ExitStack() as stack:
        check_signals = stack.enter_context(signals.raised_on(signals.SIGNALS))
        outputs = stack.enter_context(Outputs([*listing.files, *job.back, *list_files(job.requests).files]))
        state = _Run(job, step, outputs, say)
        state.tally.ignored_files = listing.ignored
        if job.back or job.requests:
            _build_index(job, step, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="milena-")), "index"))
        records = Records(listing.files, job.inputs.encoding)
        state.tally.empty_files = records.empty_files
        results = stack.enter_context(closing(run_in_order(step, records, job.jobs or available_cores())))
        with progress_bar(records, listing.files, writes_to_stdout=not job.dry_run and not job.output) as advance:
            for record, outcome in results:
                check_signals()
                state.add(record, outcome)
                advance(record)
        files = state.finish()
        check_signals()
        return state.tally, files


class _Run:
    """What must see every record in order: the counts, the files, and the ids that have been answered."""

    def __init__(self, job: Job, step: Step, outputs: Outputs, say: Callable[[str], None]) -> None:
        self.tally = Tally()
        self._job, self._step, self._outputs, self._say = job, step, outputs, say
        # The main output is opened last, and so appears last.
        self._rejects = outputs.open(job.rejects) if job.rejects else None
        self._losses = outputs.open(job.losses) if job.losses else None
        self._answers = Answers() if job.back or job.requests else None
        self._missing_path = None
        if self._answers and job.output and is_regular(job.output):
            self._missing_path = beside(job.output, "missing", ".jsonl")
            outputs.supersede(self._missing_path)
        self._sink = None if job.dry_run else _sink(job, step, outputs)

    def add(self, record: Record, outcome: Outcome) -> None:
        if self._answers and outcome.paired_key is not None:
            for settled in self._answers.add(outcome.paired_key, record, outcome):
                self._settle(*settled)
        else:
            self._settle(record, outcome)

    def _settle(self, record: Record, outcome: Outcome) -> None:
        alike = self.tally.add(record, outcome)
        if outcome.code is None:
            if self._sink:
                self._sink.write(record, outcome)
            if self._losses and outcome.losses:
                place = {"version": 1, "id": outcome.id, "file": printable(record.file), "line": record.line}
                self._losses.write(json_line(place | {"losses": outcome.losses}))
        elif not outcome.skipped:
            if self._rejects:
                self._rejects.write(outcome.data)
            if not self._job.dry_run and (alike <= SHOWN_ALIKE or self._job.verbose):
                self._say(f"{record.place}: rejected ({printable(outcome.code)}): {printable(outcome.cause)}")

    def finish(self) -> list[str]:
        for settled in self._answers.remaining() if self._answers else ():
            self._settle(*settled)
        return (self._sink.finish() if self._sink else []) + self._list_missing()

    def _list_missing(self) -> list[str]:
        if not self._answers or not self._step.index_path:
            return []
        listed: Output | None = None
        with closing(self._answers):
            for key, request in request_index.missing(self._step.index_path, self._answers.answered):
                self.tally.missing += 1
                if self._missing_path:
                    listed = listed or self._outputs.open(self._missing_path, claimed=True)
                    listed.write(json_line(request))
                if not listed or self.tally.missing <= SHOWN_ALIKE or self._job.verbose:
                    what = "only a rejected result" if key in self._answers.rejected else "no result"
                    self._say(printable(f"{request['file']}:{request['line']}: {what} for id {id_text(request['id'])}"))
        return [f"{self._missing_path}: the ids with no result"] if listed else []


def _plan(job: Job) -> Step:
    """Settle what the options mean together, and refuse what they cannot mean before any file is touched."""
    policy, target = job.policy, job.target or "ir"
    if job.back:
        if job.requests or job.layout not in (None, "log"):
            raise JobError(
                "--back writes result files, or a log with --as log; leave out --requests and any other --as"
            )
        layout = job.layout or "results"
    else:
        layout = _batch_for(target, policy.profile) if job.layout == "batch" else job.layout or "log"
    if batch := BATCHES.get(layout):
        if target not in batch.formats:
            raise JobError(f"--as {layout} needs --to {' or '.join(batch.formats)}")
        if target == "anthropic" and batch.claude_profile:
            policy = replace(policy, profile=policy.profile or batch.claude_profile)
    elif job.side_file or job.max_requests or job.max_bytes:
        raise JobError("--side-file, --max-requests and --max-bytes are for writing a batch; add --as batch")
    if layout == "fine-tuning" and target not in training.TARGETS:
        raise JobError(f"--as fine-tuning needs --to {', '.join(training.TARGETS)}")
    translator = Converter(policy).translator(job.inputs.format or target, target)  # raises for a bad option
    if policy.profile and not job.back:
        if not job.target:
            raise JobError("--profile describes the target; add --to")
        translator.check_profile()
    return Step(
        job.inputs,
        policy,
        target,
        layout,
        back=bool(job.back),
        back_to=job.target,
        max_bytes=job.max_bytes,
        keeps_output=not job.dry_run,
        keeps_rejects=bool(job.rejects),
    )


def _batch_for(target: str, profile: str | None) -> str:
    hosted = (name for name, batch in BATCHES.items() if profile and batch.claude_profile == profile)
    if name := next(hosted, None) or OWN_BATCH.get(target):
        return name
    raise JobError(f"no provider takes a batch in the format {target}")


def _build_index(job: Job, step: Step, path: Path) -> None:
    step.index_path = path
    if job.back:
        sent_format = request_index.index_side_files(job.back, path)
        step.inputs = replace(job.inputs, format=job.inputs.format or sent_format)
    else:
        request_index.index_requests(job.inputs, job.requests, path)


def _sink(job: Job, step: Step, outputs: Outputs) -> Sink:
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
    return PlainSink(outputs, job.output)
