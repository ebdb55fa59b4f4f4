"""What must be true of the topics before a worker may start."""

from collections.abc import Iterator, Mapping

from milena.topics.config import Config
from milena.topics.kafka.describe import TopicState, raise_problems, require_existing
from milena.topics.provision.plan import planned_topics


async def require_topics(config: Config) -> dict[str, TopicState]:
    """Every topic that a worker needs, or a SetupError that says what is wrong."""
    topics = await require_existing(config.kafka, (topic.name for topic in planned_topics(config)))
    raise_problems(setting_problems(config, topics))
    return topics


def setting_problems(config: Config, topics: Mapping[str, TopicState]) -> Iterator[str]:
    """Faults of existing topics that would lose records, or lose or misplace stream state."""
    for plan in planned_topics(config):
        if plan.role not in ("input", "changelog") and plan.name in topics and topics[plan.name].compacted:
            yield f"{plan.name} is compacted, so it would keep only a stream's last record. Set cleanup.policy=delete."
    name = config.changelog_topic
    if name not in topics:
        return
    policy = topics[name].settings.get("cleanup.policy", "compact")
    if "compact" not in policy:
        yield f"{name} has cleanup.policy={policy}, so it would forget open streams. Set cleanup.policy=compact."
    widest = widest_input(config, topics)
    if topics[name].partitions < widest:
        yield (
            f"{name} has {topics[name].partitions} partitions, and needs as many as the widest input topic, which has "
            f"{widest}. Add partitions to it."
        )


def widest_input(config: Config, topics: Mapping[str, TopicState]) -> int:
    return max((topics[name].partitions for name in config.inputs if name in topics), default=0)
