"""The executor's table, and seeded runs of whole calls with a crash between any two writes.

A run has the real `decide`, the real progress format and a real worker. Only Kafka and the providers are made up. A
crash keeps what was written or saved, and loses the rest. A mark that is not awaited is saved later, or never.
"""

import math
import random
from collections import Counter

import pytest

from milena.ir import ErrorClass
from milena.workers.executor import state_machine
from milena.workers.executor.progress import PartitionProgress, Stage, Started
from milena.workers.executor.state_machine import Action, CallState, Event, Failed, Phase, Remedy, decide
from tests.workers.translator.offline_worker import OfflineWorker
from tests.workers.translator.traffic import anthropic_message, anthropic_stream, chat_request, encode, stream_records

PROVIDERS = "abc"
ERROR = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}
LOST = {Stage.ANSWERING: Event.LOST_WHILE_ANSWERING, Stage.FAILING_OVER: Event.LOST_WHILE_FAILING_OVER}


class Crash(Exception):
    pass


class World:
    """One call's way through the providers. The crashes fall before the steps whose numbers are in `crashes`."""

    def __init__(self, config_file, seed, crashes, failing=0.7):
        self.chance, self.crashes, self.steps, self.failing = random.Random(seed), crashes, 0, failing
        self.body = chat_request(stream=self.chance.random() < 0.5)
        self.worker = OfflineWorker(config_file)
        self.answers_given = self.crashes_in_calls = 0
        self.kinds_written = set()

    def run(self):
        headers = {"llm-kind": "request", "llm-format": "openai-chat", "llm-to": "a/m", "llm-fallbacks": "b/m,c/m"}
        self.worker.send(("key", self.body, headers))
        for provider in PROVIDERS:
            served = 0
            while unserved := self.worker.requests(provider)[served:]:  # A call may be handed back to where it was.
                self.serve(unserved[0])
                served += 1
        return self

    def serve(self, request):
        self.request, self.saved = request, PartitionProgress(0, False, 1, 0, {0: None}).encode()
        while (progress := PartitionProgress.decode(self.saved)).unfinished:
            progress.epoch += 1
            self.progress, self.saved, mark = progress, progress.encode(), progress.unfinished[0]
            self.epoch = mark.epoch if mark and mark.stage in LOST else progress.epoch
            self.state = CallState(3, 120, math.inf, "llm-fallbacks" in request.headers, self.body["stream"])
            self.records, self.is_in_call = [], False
            event = LOST.get(mark and mark.stage, Event.TAKEN_UP)
            try:
                while event:
                    event = self.handle(event)
                self.step()
                self.saved = progress.encode()
            except Crash:
                self.crashes_in_calls += self.is_in_call

    def step(self):
        self.steps += 1
        if self.steps in self.crashes:
            raise Crash
        if self.chance.random() < 0.3:
            self.saved = self.progress.encode()

    def handle(self, event):
        self.state, actions = decide(self.state, event)
        following = None
        for action in actions:
            self.step()
            following = self.perform(action)
        return following

    def perform(self, action):
        unfinished, pick = self.progress.unfinished, self.chance.choices
        match action:
            case Action.AWAIT_PERMIT:
                return pick([Event.PERMITTED, Event.TURNED_AWAY, Event.STOPPED], [20, 4, 1])[0]
            case Action.BACK_OFF:
                return pick([Event.RESTED, Event.PARTITION_LOST, Event.STOPPED], [20, 4, 1])[0]
            case Action.AWAIT_PROVIDER:
                return pick([Event.PROVIDER_IS_BACK, Event.STOPPED], [20, 1])[0]
            case Action.FETCH_ORIGINAL:
                return pick([Event.ORIGINAL_FOUND, Event.ORIGINAL_MISSING], [9, 1])[0]
            case Action.ATTEMPT:
                unfinished[0] = Started(self.epoch)
                return self.attempt()
            case Action.MARK_WAITING:
                unfinished[0] = None
            case Action.FINISH:
                del unfinished[0]
            case Action.SAVE_ANSWERING | Action.SAVE_FAILING_OVER:
                unfinished[0] = Started(self.epoch, Stage[action.name.removeprefix("SAVE_")])
                self.saved = self.progress.encode()
                if action is Action.SAVE_FAILING_OVER:
                    return pick([Event.MARK_SAVED, Event.PARTITION_LOST], [9, 1])[0]
            case Action.SAVE_FINISHED:
                self.saved = self.progress.encode()
            case Action.WRITE_ENDING:
                self.write(*self.records or [("key", ERROR, {"llm-kind": "error", "llm-status": "529"})])
            case Action.WRITE_CUT:
                self.write(("key", b"", {"llm-kind": "end", "llm-outcome": "cut"}))
            case Action.WRITE_FAILOVER:
                headers = {"llm-kind": "failover"}
                if self.state.has_fallback:
                    headers["llm-fallbacks"] = self.request.headers["llm-fallbacks"]
                if self.state.without_fallback is Phase.ENDED:
                    headers |= {"llm-failure": encode(ERROR), "llm-status": "529"}
                self.write(("key", self.body, headers))
        return None

    def attempt(self):
        assert not self.worker.answers(), "the caller has had some of its answer, and the call is made again"
        if self.chance.random() < self.failing:
            error_class = self.chance.choice([ErrorClass.RATE_LIMIT, ErrorClass.OVERLOADED])
            remedy = self.chance.choices([Remedy.RETRY, Remedy.FAIL_OVER, Remedy.NONE], [6, 3, 1])[0]
            is_fault = error_class is ErrorClass.OVERLOADED
            is_lost = is_fault and self.chance.random() < 0.3
            return Failed(error_class, remedy, None, is_fault, self.steps, self.chance.random(), is_lost)
        self.answers_given, self.is_in_call = self.answers_given + 1, True
        self.records = [("key", anthropic_message(), {"llm-kind": "response"})]
        if self.body["stream"]:
            self.records = stream_records("key", anthropic_stream("s", ["It ", "is."]), {})
            self.handle(Event.CONTENT_CAME)
            self.write(*self.records[:3])
            self.records = self.records[3:]
        return Event.ANSWERED

    def write(self, *records):
        copied = {name: self.request.headers[name] for name in ("llm-context", "llm-format")}
        for key, value, headers in records:
            self.step()
            self.kinds_written.add(headers["llm-kind"])
            self.worker.send(
                (key, value, copied | headers | {"llm-attempt": str(self.epoch)}), restarting=self.steps % 5 == 0
            )


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("simulation") / "m.toml"
    file.write_text(
        "".join(f'[providers.{name}]\nformat = "anthropic"\nbase_url = "http://127.0.0.1:1"\n' for name in PROVIDERS)
    )
    return file


@pytest.mark.parametrize("seed", range(25))
def test_wherever_crashes_fall_a_call_ends_once_and_an_answered_one_is_not_made_again(config_file, seed):
    steps, chance = World(config_file, seed, ()).run().steps, random.Random(seed)
    several = [chance.sample(range(1, 2 * steps), 3) for _ in range(8)]
    for crashes in [(), *([step] for step in range(1, steps + 1)), *several]:
        world = World(config_file, seed, crashes).run()
        kinds = Counter(answer.headers["llm-kind"] for answer in world.worker.answers())
        assert kinds["response"] + kinds["error"] + kinds["end"] == 1, crashes
        assert world.answers_given <= 1 + world.crashes_in_calls, crashes
        *handed_on, at_last_choice = (len(world.worker.requests(provider)) for provider in PROVIDERS)
        assert max(handed_on) <= 1 and at_last_choice <= 1 + len(crashes), crashes
        assert not world.worker.dead_letters, crashes


@pytest.mark.parametrize("streams", [False, True])
def test_a_crash_ends_a_call_in_an_error_only_if_its_stream_has_begun(config_file, streams):
    class Healthy(World):
        def perform(self, action):
            return {Action.AWAIT_PERMIT: Event.PERMITTED, Action.FETCH_ORIGINAL: Event.ORIGINAL_FOUND}.get(
                action
            ) or super().perform(action)

    def endings(crashes):
        world = Healthy(config_file, 1, crashes, failing=0)
        world.body = chat_request(stream=streams)
        last = world.run().worker.answers()[-1]
        is_good = last.headers["llm-kind"] == "response" or last.headers.get("llm-outcome") == "complete"
        return "good" if is_good else "begun" if "chunk" in world.kinds_written else "error"

    assert {endings([step]) for step in range(20)} == ({"good", "begun"} if streams else {"good"})


def failed(error_class=ErrorClass.SERVER, remedy=Remedy.RETRY, retry_after=None, faults=1):
    return Failed(error_class, remedy, retry_after, faults, now=0, jitter=1)


@pytest.mark.parametrize(
    ("changes", "event", "phase", "delay"),
    [
        ({}, failed(), Phase.BACKING_OFF, 0.25),
        ({"failures": 30}, failed(), Phase.BACKING_OFF, 20),
        ({}, failed(retry_after=10), Phase.BACKING_OFF, 11),
        ({}, failed(retry_after=200), Phase.ENDED, 220),
        ({"is_batch": True}, failed(ErrorClass.RATE_LIMIT, retry_after=10), Phase.BACKING_OFF, 11),
        ({"is_batch": True}, failed(ErrorClass.RATE_LIMIT, retry_after=86_400), Phase.BACKING_OFF, 27.5),
        ({"is_batch": True}, failed(retry_after=60), Phase.BACKING_OFF, 27.5),
        ({"give_up_at": 0.1}, failed(), Phase.ENDED, 0.25),
        ({"faults": 2}, failed(), Phase.ENDED, 0.25),
        ({"faults": 2}, failed(ErrorClass.RATE_LIMIT, faults=0), Phase.BACKING_OFF, 0.25),
        ({}, failed(remedy=Remedy.FAIL_OVER), Phase.ENDED, 0.25),
        ({}, failed(ErrorClass.QUOTA, Remedy.FAIL_OVER), Phase.ENDED, 0.25),
        ({"is_batch": True}, failed(ErrorClass.QUOTA, Remedy.FAIL_OVER, 3600, 0), Phase.BACKING_OFF, 0.25),
        ({"is_batch": True}, failed(ErrorClass.NOT_FOUND, Remedy.FAIL_OVER), Phase.ENDED, 0.25),
        (
            {"is_batch": True, "has_fallback": True},
            failed(ErrorClass.QUOTA, Remedy.FAIL_OVER),
            Phase.FAILING_OVER,
            0.25,
        ),
        ({"has_fallback": True}, failed(), Phase.BACKING_OFF, 0.25),
        ({"has_fallback": True, "failures": 1}, failed(), Phase.FAILING_OVER, 0.5),
        ({"has_fallback": True}, failed(retry_after=10), Phase.FAILING_OVER, 11),
        ({"has_fallback": True}, failed(remedy=Remedy.FAIL_OVER), Phase.FAILING_OVER, 0.25),
        ({"has_fallback": True}, failed(remedy=Remedy.NONE), Phase.ENDED, 0.25),
    ],
)
def test_what_follows_a_failure(changes, event, phase, delay):
    state, _ = decide(CallState(3, 120, math.inf, False, phase=Phase.CALLING)._replace(**changes), event)
    assert (state.phase, state.delay) == (phase, pytest.approx(delay))


def test_every_phase_event_and_action_stands_in_the_written_table():
    assert [each.name for each in (*Phase, *Event, *Action) if each.name not in state_machine.__doc__] == []
