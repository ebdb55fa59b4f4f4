"""Runs the steps' real tasks on topics in memory, with a model that a test scripts in place of the calls' path."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import suppress
from types import SimpleNamespace

from milena.ir import ErrorClass, error_result
from milena.topics.config import load_config
from milena.topics.kafka.internals.record_batches import FetchedBatch, RecordBatch
from milena.topics.kafka.records import FetchedRecord, Partition, hash_key, pack_headers
from milena.topics.kafka.transactional import EARLIEST, OFFSET_METADATA, GroupOffset
from milena.topics.reports import DeadLetter
from milena.workers.steps.event_table import EventTable
from milena.workers.translator.driver.outbox import Outbox
from milena.workers.translator.driver.preflight import destinations_for
from milena.workers.translator.driver.task import LoopResources
from milena.workers.translator.steps import inputs
from milena.workers.translator.steps.resources import Steps
from milena.workers.translator.steps.task import StepTask
from milena.workers.translator.translator_cache import Translators

PROVIDER = '[providers.local]\nformat = "openai-chat"\nbase_url = "http://127.0.0.1:9/v1"\n'


def step_table(name="triage", source="tickets", output="triaged", more="", prompt="{{ event.text }}"):
    return f'[steps.{name}]\ninput = "{source}"\noutput = "{output}"\nmodel = "local/m"\nprompt = "{prompt}"\n{more}\n'


class Call:
    """A request that a step has committed."""

    def __init__(self, simulation, step, record):
        self._simulation, self.step, self.key, self.headers = simulation, step, record.key, dict(record.headers)
        body = json.loads(record.value)
        if "request" in body:
            self.texts = [body["request"]["messages"][0]["parts"][0]["text"]]
            self.is_repair = len(body["request"]["messages"]) > 1
        else:
            self.texts = [each["parts"][0]["text"] for each in body["embedding_request"]["inputs"]]
        self.is_chat, self.text = "request" in body, self.texts[0]

    def answer(self, text=None):
        """By default a chat is answered with its prompt in capitals, and each input with its length."""
        if self.is_chat:
            message = {"role": "assistant", "content": self.text.upper() if text is None else text}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            body = {"id": "c", "object": "chat.completion", "model": "m", "choices": [choice]}
        else:
            data = [
                {"object": "embedding", "index": at, "embedding": [len(each)]} for at, each in enumerate(self.texts)
            ]
            body = {"object": "list", "model": "m", "data": data, "usage": {"prompt_tokens": 1, "total_tokens": 1}}
        translated = self._simulation.to_ir.response(json.dumps(body), operation=self.headers["llm-operation"].decode())
        self._reply(translated.data, {"llm-kind": "response", "llm-status": "200"})

    def fail(self, status, **more):
        body = error_result("ir", "the cause", ErrorClass.INVALID_REQUEST).data
        self._reply(body, {"llm-kind": "error", "llm-status": str(status), "llm-call-id": "c1", **more})

    def _reply(self, body, headers):
        simulation = self._simulation
        with suppress(ValueError):  # It may be answered twice.
            simulation.calls.remove(self)
        topic = simulation.config.step_topic(self.step, "answers")
        simulation.produce(topic, self.key, body, headers, int(self.headers["llm-reply-partition"]))


class Simulation:
    """One worker that owns every partition. It is also that worker's cluster."""

    def __init__(self, folder, monkeypatch, toml, widths=None, limits=None, compacted=()):
        self._file, self.limits, self.compacted = folder / "milena.toml", limits or {}, set(compacted)
        self.widths = defaultdict(lambda: 2, widths or {})
        self.logs, self.changelog, self.group = defaultdict(list), defaultdict(dict), {}
        self.calls, self.asked, self.counts = [], Counter(), Counter()
        self.tasks, self._written, self._loop = [], defaultdict(list), asyncio.new_event_loop()
        monkeypatch.setattr(inputs, "read_changelog", self._read_changelog)
        monkeypatch.setattr(inputs, "_FIRST_PAUSE", 0)
        monkeypatch.setattr(inputs, "_OFFSETS_PAUSE", 0)
        self.configure(toml)

    def close(self):
        for task in self.tasks:
            task.close()
        self._loop.run_until_complete(self.steps.decoder.close())
        self._loop.run_until_complete(asyncio.sleep(0))
        self._loop.close()

    def configure(self, toml):
        self._file.write_text(toml + PROVIDER)
        self.config = load_config(self._file, environment={})
        self.to_ir = self.config.translator("default", "openai-chat", "ir")
        self.steps = Steps(self.config, EventTable.in_memory(), Translators(self.config))
        self.crash()

    def crash(self):
        """All that was not committed is lost."""
        for task in self.tasks:
            task.close()
        self.steps.unload()
        self.outbox = Outbox(destinations_for(self.config))
        self._refresh()
        metrics = SimpleNamespace(input_jumped=lambda cause: self.counts.update([cause]))
        worker = SimpleNamespace(config=self.config, steps=self.steps, metrics=metrics)
        shared = LoopResources(worker, self, self.outbox, {}, asyncio.Event(), {})
        self.tasks = []
        for topic in self.config.steps_by_answers:
            for number in range(min(self.widths[topic], self.widths[self.config.changelog_topic])):
                home = Partition(topic, number)
                entries = {name: dict(own) for (name, at), own in self.changelog.items() if at == number}
                self.tasks.append(
                    self._loop.run_until_complete(StepTask.recover(home, entries, self.group.get(home), shared))
                )
                self.tasks[-1].restore_events(entries)

    def _refresh(self):
        destinations = self.outbox.destinations
        destinations.compacted = self.compacted
        for topic in destinations.topics:
            destinations.set(topic, self.widths[topic], self.limits.get(topic, self.config.limits.message_bytes))

    # The cluster.

    def partition_count(self, topic):
        return self.widths[topic]

    async def usable_topics(self, topics, operation):
        return {topic: self.widths[topic] for topic in topics if self.widths[topic]}

    async def refresh_metadata(self, topics):
        pass

    def topic_id(self, topic):
        return b"id"

    async def offsets(self, partitions, which):
        return {each: 0 if which == EARLIEST else len(self.logs[each]) for each in partitions}

    async def committed(self, group, partitions, stable):
        return {each: self.group[each] for each in partitions if each in self.group}

    async def _read_changelog(self, cluster, partition, isolation):
        return {topic: dict(entries) for (topic, number), entries in self.changelog.items() if number == 0}

    # Its users.

    def produce(self, topic, key, value, headers=None, partition=None):
        key = key.encode() if isinstance(key, str) else key
        value = json.dumps(value).encode() if isinstance(value, dict) else value
        number = hash_key(key or b"") % self.widths[topic] if partition is None else partition
        packed = pack_headers([(name, text.encode()) for name, text in (headers or {}).items()])
        self._append(Partition(topic, number), FetchedRecord(0, 1, key, value, packed))

    def _append(self, partition, record):
        record.offset = len(self.logs[partition])
        self.logs[partition].append(record)
        self._written[partition.topic].append(record)

    def records(self, topic):
        """In the order of their writing."""
        return self._written[topic]

    def values(self, topic="triaged"):
        return [record.value and json.loads(record.value) for record in self.records(topic)]

    @property
    def letters(self):
        return [DeadLetter.from_headers(record.headers) for record in self.records("milena.dead-letters")]

    def call(self, text):
        (found,) = [call for call in self.calls if call.text == text]
        return found

    # The commit loop.

    def turn(self, room=1 << 20, fetched=1000, commits=True):
        """Gives whether anything was committed."""
        self._refresh()
        self._loop.run_until_complete(self._serve(room, fetched))
        offsets = {partition: offset for task in self.tasks for partition, offset in task.save().items()}
        transaction = self.outbox.take()
        assert offsets or not transaction.batches, "a transaction with no offsets is not fenced"
        if not commits:
            self.crash()
            return True
        for partition, offset in offsets.items():
            self.group[partition] = offset if isinstance(offset, GroupOffset) else GroupOffset(offset, OFFSET_METADATA)
        for counts in transaction.stats.steps.values():
            self.counts.update(enriched=counts.enriched, passed=counts.passed, repairs=counts.repairs)
        for partition, batches in transaction.batches.items():
            for batch in batches:
                assert batch.size <= self.outbox.destinations.batch_bytes(partition.topic)
                for record in FetchedBatch(batch.sealed(), 0, False).unpack(0):
                    self._commit_record(partition, record)
        return bool(offsets)

    def settle(self):
        """Until nothing more happens without an answer."""
        idle = 0
        while idle < 4:
            idle = 0 if self.turn() else idle + 1
        return self

    def answer_all(self):
        while self.settle().calls:
            for call in list(self.calls):
                call.answer()
        return self

    async def _serve(self, room, fetched):
        for task in self.tasks:
            for _, partition, cursor in [(None, task.partition, task.cursor), *task.cursors_to_fetch()]:
                if not cursor.paused and (records := self.logs[partition][cursor.position :][:fetched]):
                    batch = RecordBatch("none")
                    for record in records:
                        batch.add(record.key, record.value, record.packed_headers)
                    cursor.batches.append(FetchedBatch(cursor.position.to_bytes(8) + batch.sealed()[8:], 0, False))
                    cursor.position, cursor.paused = cursor.position + len(records), True
            piece = await task.next_slice(room) if task.has_work else task.tick()
            task.run(piece.room)
            await asyncio.sleep(0)

    def _commit_record(self, partition, record):
        step = self.config.inputs[partition.topic].route if partition.topic in self.config.inputs else None
        if step:
            self.calls.append(Call(self, step, record))
            self.asked.update((step, text) for text in self.calls[-1].texts)
        elif partition.topic == self.config.changelog_topic:
            topic, _, key = record.key.partition(b"\0")
            entries = self.changelog[topic.decode(), partition.partition]
            entries.pop(key, None) if record.value is None else entries.update({key: record.value})
        else:
            self._append(partition, record)
