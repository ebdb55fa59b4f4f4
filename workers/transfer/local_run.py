"""Gets the answers that a run's journal lacks from the providers themselves, with no Kafka.

The answers that come in one turn of the event loop are committed together at its end, so a kill costs only the calls
that were with their provider. Whatever else ends the run, it first waits for those: they are being paid for.
"""

import asyncio
import sqlite3
import time
from collections.abc import Callable

from milena.topics.connection import new_key
from milena.workers.files.exceptions import JobError
from milena.workers.files.wording import counted
from milena.workers.transfer.local_calls import LocalCaller
from milena.workers.transfer.run_journal import RunAnswer, RunJournal, RunLine

_MOST_BYTES_IN_HAND = 64 << 20
_LOOK_SECONDS = 0.1
_FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS = 10, 60
_SECONDS_FOR_A_FULL_DISK = 600


class LocalRun:
    def __init__(self, journal: RunJournal, timeout: float | None, say: Callable[[str], None]) -> None:
        """A `timeout` is of silence."""
        self.is_stopping = False
        self._journal, self._timeout, self._say = journal, timeout, say
        self._in_hand: dict[asyncio.Task[None], int] = {}  # with the size of each request
        self._bytes_in_hand = 0
        self._ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
        self._unsaved: list[tuple[RunLine, str, RunAnswer]] = []
        self._disk_error: sqlite3.Error | None = None
        self._has_given_up = False

    async def run(self, caller: LocalCaller, at_once: int, on_answers: Callable[[int], None]) -> bool:
        """False if it gave up waiting. A target that cannot be called raises SetupError before any call is made."""
        async with caller:
            for line, target in self._journal.unsent():
                await caller.check(line.format, line.body, target, line.model, line.operation)
            try:
                await self._ask_all(caller, at_once, on_answers)
            except Exception:
                caller.stop()
                await asyncio.gather(*self._in_hand, return_exceptions=True)
                raise
            finally:
                for task in self._in_hand:
                    task.cancel()
                await asyncio.gather(*self._in_hand, return_exceptions=True)
                self._save(caller)
            await self._await_room_on_disk(caller)
        return not self._has_given_up or next(self._journal.unsent(), None) is None

    async def _ask_all(self, caller: LocalCaller, at_once: int, on_answers: Callable[[int], None]) -> None:
        for line, target in self._journal.unsent():
            while len(self._in_hand) >= at_once or self._bytes_in_hand > _MOST_BYTES_IN_HAND:
                await self._await_ending(caller)
            if self.is_stopping or self._has_given_up or caller.cap.is_reached:
                break
            task = asyncio.create_task(self._ask(caller, line, target, on_answers))
            task.add_done_callback(self._ended.put_nowait)
            self._in_hand[task] = len(line.body)
            self._bytes_in_hand += len(line.body)
        while self._in_hand:
            await self._await_ending(caller)

    async def _ask(self, caller: LocalCaller, line: RunLine, target: str, on_answers: Callable[[int], None]) -> None:
        answer = await caller.ask(line.format, line.body, target, line.model, line.operation)
        if answer.status is not None:
            if not self._unsaved:
                asyncio.get_running_loop().call_soon(self._save, caller)
            self._unsaved.append((line, target, RunAnswer.of(answer)))
            on_answers(1)

    def _save(self, caller: LocalCaller) -> None:
        try:
            for line, target, answer in self._unsaved:
                self._journal.note_local_answer(line, target, new_key(), answer)
            self._journal.commit()
        except sqlite3.Error as error:
            if not self._disk_error:
                self._disk_error = error
                self._give_up(caller, f"Cannot write the journal: {error}. Make room, to save the answers in hand.")
        else:
            self._unsaved.clear()

    async def _await_room_on_disk(self, caller: LocalCaller) -> None:
        ends_at = time.monotonic() + (self._timeout or _SECONDS_FOR_A_FULL_DISK)
        while self._unsaved:
            if self.is_stopping or time.monotonic() > ends_at:
                lost = counted(len(self._unsaved), "answer")
                raise JobError(f"cannot write the journal: {self._disk_error}. The next run pays again for {lost}")
            await asyncio.sleep(_LOOK_SECONDS)
            self._save(caller)

    def _give_up(self, caller: LocalCaller, message: str) -> None:
        self._has_given_up = True
        caller.stop()
        self._say(message)

    async def _await_ending(self, caller: LocalCaller) -> None:
        """Of any one call."""
        began, speaks_after = time.monotonic(), _FIRST_WORD_SECONDS
        while True:
            if self.is_stopping:
                caller.stop()
            try:
                async with asyncio.timeout(_LOOK_SECONDS):
                    task = await self._ended.get()
            except TimeoutError:
                silence = time.monotonic() - began
                if self._timeout and silence > self._timeout and not self._has_given_up:
                    self._give_up(
                        caller,
                        f"No answer has come for {self._timeout:g} s. Stopping once the calls that a provider has are "
                        "over, since they may be billed. Ctrl-C twice stops now.",
                    )
                elif silence > speaks_after:
                    speaks_after += _NEXT_WORD_SECONDS
                    self._say(
                        f"Waiting for {len(self._in_hand):,} calls, and no answer has come for {silence:.0f} s. "
                        "They wait out an outage, an empty account or a refused key. Ctrl-C stops."
                    )
            else:
                self._bytes_in_hand -= self._in_hand.pop(task)
                return task.result()
