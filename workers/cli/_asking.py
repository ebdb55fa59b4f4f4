"""Getting the answers that a run's journal lacks, with a progress bar, for `milena run` with and without --step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from milena.workers.cli._kafka import unwind_on_signals
from milena.workers.cli._providers import show_warnings

if TYPE_CHECKING:
    from milena.topics.config import Config
    from milena.workers.executor.dollar_cap import DollarCap
    from milena.workers.transfer.compare.judging import Judging
    from milena.workers.transfer.kept_answers import KeptAnswers
    from milena.workers.transfer.local_run import LocalRun
    from milena.workers.transfer.run_journal import RunJournal
    from milena.workers.transfer.running import PipelineRun

_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class Asking:
    config: Config
    route: str
    headers: dict[str, bytes]
    journal_path: Path
    at_once: int
    timeout: float | None
    resend: bool
    local: DollarCap | None
    """For --local, what its calls may cost."""

    def take_up(self, journal: RunJournal) -> None:
        """Collect what an earlier run left with a `milena up`, and get ready to make its failed calls again."""
        self._kept(journal).collect(say)
        journal.forget_failures()
        journal.commit()

    def ask(self, journal: RunJournal, providers: Collection[str]) -> bool:
        """False if it stopped before every call had its answer."""
        import asyncio

        from milena.topics.exceptions import Unreachable

        kept = self._kept(journal)
        try:
            if journal.count("answered") == journal.count():
                asyncio.run(self._pipeline(journal).read_ledger())
                return True
            if self.local:
                return self._ask_locally(journal, self.local)
            kept.claim()
            return self._ask_through_kafka(journal, providers)
        except Unreachable as error:
            raise Unreachable(
                f"{error}\nTo call the providers from this process, with no Kafka, add --local."
            ) from None
        finally:
            kept.release()

    def _ask_through_kafka(self, journal: RunJournal, providers: Collection[str]) -> bool:
        import asyncio

        from milena.workers.transfer.run_patience import Patience

        if waiting := journal.count("sent"):
            advice = "If Kafka has lost them, --resend makes them again, and they may then be billed twice."
            say(f"{waiting:,} earlier calls have no answer yet. {advice}")
        run, patience = self._pipeline(journal), Patience(self.config, providers, self.timeout, say)
        with _progress(run, journal) as advance:
            has_all = asyncio.run(run.run(self.at_once, patience, advance))
            if not has_all:
                say("Stopped waiting. The calls stay in Kafka: run this again to collect their answers.")
        return has_all

    def _ask_locally(self, journal: RunJournal, cap: DollarCap) -> bool:
        import asyncio

        from milena.workers.files.estimates import dollar_text
        from milena.workers.transfer.local_calls import LocalCaller
        from milena.workers.transfer.local_run import LocalRun

        if journal.has_calls_out() or (journal.offsets() and journal.failed_keys()):
            self._catch_up_with_kafka(journal)
        if (rules := self.config.callers.get(self.route)) and rules.has_quota:
            say(f"The budget and the rate in callers.{self.route} are kept in Kafka, and do not apply to --local.")
        show_warnings()
        run, answered = LocalRun(journal, self.timeout, say), journal.count("answered")
        caller = LocalCaller(self.config, cap, route=self.route, headers=self.headers)
        with _progress(run, journal) as advance:
            if not asyncio.run(run.run(caller, self.at_once, advance)):
                say("Stopped waiting. Run this again to make the calls that have no answer.")
        if cap.passed_over:
            say(
                f"Calls not made, since they could have passed --max-dollars: {cap.passed_over:,}. A file or a picture "
                "needs a higher cap. A tool that the provider runs, such as a web search, or a tier with no price "
                "needs a run with no cap."
            )
        if cap.is_reached:
            cut = " The last answer was too long for what was left, and is not kept." if cap.has_cut_an_answer else ""
            advice = "Run this again" if journal.count("answered") > answered else "Raise it"
            spent = dollar_text(cap.spent) if cap.is_spent_exact else f"up to {dollar_text(cap.spent)}"
            say(f"Stopped at --max-dollars, having spent {spent}.{cut} {advice} to go on.")
        if waiting := journal.count("sent") + journal.count("sending"):
            say(
                f"{waiting:,} earlier calls still wait in Kafka, and were not made here. Run this again to collect "
                "their answers. If Kafka has lost them, --resend makes them again, and they may then be billed twice."
            )
        return journal.count("answered") == journal.count()

    def _catch_up_with_kafka(self, journal: RunJournal) -> None:
        """An earlier run went through Kafka, where its calls may have been paid for since."""
        import asyncio

        from milena.topics.exceptions import SetupError

        run = self._pipeline(journal)
        try:
            asyncio.run(run.catch_up())
            asyncio.run(run.read_ledger())
        except SetupError as error:
            say(f"Cannot look for the answers to an earlier run in Kafka: {error}")
            if self.resend:
                journal.forget_unanswered("sent")
                journal.forget_unanswered("sending")

    def _pipeline(self, journal: RunJournal) -> PipelineRun:
        from milena.workers.transfer.running import PipelineRun

        return PipelineRun(self.config, self.route, journal, self.headers, self.resend)

    def _kept(self, journal: RunJournal) -> KeptAnswers:
        from milena.workers.transfer.kept_answers import KeptAnswers

        return KeptAnswers(self.config, self.route, journal, self.journal_path)


def say(line: str) -> None:
    click.echo(line, err=True)


@contextmanager
def stopping_gently(run: PipelineRun | LocalRun | Judging) -> Iterator[None]:
    """Within it Ctrl-C lets the calls under way end, and is raised after that."""
    import signal

    def stop(*_: object) -> None:
        """An answer that is paid for is safe only once it is in the journal."""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run.is_stopping = True
        with suppress(OSError):  # The terminal may be gone.
            click.echo("Stopping once the calls that were sent have their answers. Ctrl-C again stops now.", err=True)

    signal.signal(signal.SIGINT, stop)
    unwind_on_signals()
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if run.is_stopping:
        raise KeyboardInterrupt


@contextmanager
def _progress(run: PipelineRun | LocalRun, journal: RunJournal) -> Iterator[Callable[[int], None]]:
    """Gives what counts answers."""
    import sys
    import time

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    total, done = journal.count(), journal.count("answered")
    on_terminal, said_at = sys.stderr.isatty(), time.monotonic()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not on_terminal)
    with stopping_gently(run), bar:
        task = bar.add_task("answers", total=total, completed=done)

        def advance(answers: int) -> None:
            nonlocal done, said_at
            done += answers
            bar.update(task, completed=done)
            if not on_terminal and time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                said_at = time.monotonic()
                click.echo(f"{done:,} of {total:,} answers", err=True)

        yield advance
