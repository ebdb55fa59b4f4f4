"""What must be true of the cluster before a worker joins its group."""

import asyncio
import logging

from milena.topics.config import Config
from milena.topics.exceptions import Unreachable
from milena.topics.provision.requirements import require_topics

log = logging.getLogger(__name__)


async def await_cluster(config: Config) -> None:
    """Waits for a cluster that is down, and raises SetupError for one that is wrongly set up."""
    pause = 0.25
    while True:
        try:
            await require_topics(config)
            return
        except Unreachable as error:
            log.warning("waiting for Kafka", extra={"cause": str(error)})
        await asyncio.sleep(pause)
        pause = min(pause * 2, 4)


def written_topics(config: Config) -> list[str]:
    outputs = dict.fromkeys(config.outputs.values())
    return [*outputs, config.losses_topic, config.dead_letters_topic, config.changelog_topic]
