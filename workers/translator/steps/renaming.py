"""Lets a renamed step go on where it was. To start afresh would pay for all its events again, and write them twice.

A step with no state has been renamed if the changelog holds the state of one that has left the configuration, with the
same input and the same output. Each task moves its own part of that state, in its first commit. So while workers have
different configurations, a part simply takes the name that its present owner knows.

The calls that are out are answered in the old name's topic (former_steps.py). The position there moves with the state,
so the task reads on. If that topic has gone, their events become dead letters.
"""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from milena.topics.exceptions import SetupError
from milena.topics.kafka.records import Partition
from milena.workers.steps import stored
from milena.workers.translator.driver.changelog_topic import ChangelogWriter
from milena.workers.translator.driver.task import LoopResources

Changelog = Mapping[str, Mapping[bytes, bytes]]  # one partition's entries, by the topic that they belong to

log = logging.getLogger(__name__)


class FormerState(NamedTuple):
    home: Partition
    entries: Mapping[bytes, bytes]

    def move_to(self, writer: ChangelogWriter, shared: LoopResources) -> None:
        former = ChangelogWriter(shared.outbox, shared.worker.config.changelog_topic, self.home)
        former.write((key, None) for key in self.entries)
        writer.write(self.entries.items())


def former_state(home: Partition, changelog: Changelog, shared: LoopResources) -> FormerState | None:
    """None also if several steps of these two topics have come or gone, since nothing says which is which."""
    config = shared.worker.config
    ends = {
        topic: (config.steps[name].input, config.steps[name].output) for topic, name in config.steps_by_answers.items()
    }
    new = [topic for topic in ends if ends[topic] == ends[home.topic] and not changelog.get(topic)]
    if new != [home.topic]:
        return None
    unknown = changelog.keys() - ends.keys() - config.inputs.keys()
    layouts = {topic: stored.read_layout(changelog[topic]) for topic in unknown if topic.endswith(".answers")}
    gone = [(topic, each) for topic, each in layouts.items() if each and (each.input, each.output) == ends[home.topic]]
    if len(gone) != 1:
        return None
    topic, layout = gone[0]
    if 0 < shared.cluster.partition_count(home.topic) < layout.owners:
        raise SetupError(f"{home.topic} needs {layout.owners} partitions, as the step had under its former name")
    log.info("a renamed step goes on where it was", extra={"topic": topic, "partition": home.partition})
    entries = stored.with_calls_answered_in(changelog[topic], topic)
    return FormerState(Partition(topic, home.partition), entries)


async def usable_former_topics(home: Partition, entries: Mapping[bytes, bytes], shared: LoopResources) -> list[str]:
    """Those in which calls that the step made under earlier names can still be answered."""
    calls = (event.call for event in stored.read_events(entries) if event.call and not event.is_done)
    topics = list({call.answered_in for call in calls} - {"", home.topic})
    usable = list(await shared.cluster.usable_topics(topics, "Read")) if topics else []
    if usable:
        await shared.cluster.refresh_metadata(usable)
    return usable
