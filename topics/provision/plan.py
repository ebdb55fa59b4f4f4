"""The topics and ACLs that a configuration needs."""

from typing import Literal

from msgspec import Struct

from milena.topics.config import Config
from milena.topics.config.model import MIB

TopicRole = Literal["input", "output", "losses", "dead-letters", "changelog"]

CHANGELOG_RECORD_BYTES = 8 * MIB  # A worker cuts longer state into pieces, because a record must fit in a segment.

_DAY_MS = 24 * 3600 * 1000
_SET_BY_MANAGED_SERVICES = ("segment.bytes", "segment.ms", "min.insync.replicas")


class TopicPlan(Struct, frozen=True):
    name: str
    role: TopicRole
    settings: dict[str, str]

    def settings_for(self, replicas: int, managed: bool = False) -> dict[str, str]:
        """With three copies, two must hold a write: Kafka's default of one can lose a committed transaction."""
        settings = self.settings | ({"min.insync.replicas": "2"} if replicas >= 3 else {})
        return {name: value for name, value in settings.items() if not (managed and name in _SET_BY_MANAGED_SERVICES)}


class Acl(Struct, frozen=True):
    resource: Literal["topic", "group", "transactionalId"]
    name: str
    operations: tuple[str, ...]
    pattern: Literal["literal", "prefix"] = "literal"


def planned_topics(config: Config) -> list[TopicPlan]:
    size = {"max.message.bytes": str(config.limits.message_bytes)}
    # Only closed segments are compacted, and a new owner replays the rest: small segments keep recovery short.
    compacted = {"cleanup.policy": "compact", "segment.bytes": str(2 * CHANGELOG_RECORD_BYTES), "segment.ms": "600000"}
    return [
        *(TopicPlan(topic, "input", size) for topic in config.inputs),
        *(TopicPlan(topic, "output", size) for topic in dict.fromkeys(config.outputs.values())),
        TopicPlan(config.losses_topic, "losses", size),
        # Dead letters wait for a person, so they outlast Kafka's usual week.
        TopicPlan(config.dead_letters_topic, "dead-letters", size | {"retention.ms": str(30 * _DAY_MS)}),
        TopicPlan(config.changelog_topic, "changelog", size | compacted),
    ]


def worker_acls(config: Config) -> list[Acl]:
    """The least that a worker runs with. Read and Write each imply Describe."""
    operations = {"input": ("Read",), "changelog": ("Read", "Write")}
    return [
        # DescribeConfigs lets `milena check` and the worker see a topic's size limit and clean-up policy.
        *(
            Acl("topic", topic.name, (*operations.get(topic.role, ("Write",)), "DescribeConfigs"))
            for topic in planned_topics(config)
        ),
        Acl("group", config.group_id, ("Read",)),
        Acl("transactionalId", config.transactional_id_prefix, ("Write",), "prefix"),
    ]
