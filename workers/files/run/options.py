"""The options of a run, and what they mean together."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from milena.workers.files.convert import Converter, Policy
from milena.workers.files.exceptions import JobError
from milena.workers.files.read.inputs import Inputs
from milena.workers.files.read.sources import BATCHES, OWN_BATCH
from milena.workers.files.run.step import Step
from milena.workers.files.write import training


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


def plan_step(job: Job) -> Step:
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
