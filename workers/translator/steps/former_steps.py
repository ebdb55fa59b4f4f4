"""Finds the steps that have left the configuration, and whose topics are still there.

A worker goes on serving their routes. So their calls end in their own topics of answers, where the step finds them
under its new name, or when it returns.
"""

from aiokafka import errors
from msgspec.structs import replace

from milena.topics.config import Config
from milena.topics.exceptions import Unreachable
from milena.topics.kafka.security import connection_options
from milena.topics.kafka.transactional import Cluster


async def with_former_steps(config: Config) -> Config:
    config = replace(config, former_steps=())
    taken = {None, *config.all_routes, *config.gateway.keys}
    try:
        async with Cluster(connection_options(config.kafka), []) as cluster:
            topics = set(await cluster.topic_names()) - config.inputs.keys()
    except errors.KafkaError as error:
        raise Unreachable(f"Kafka cannot list its topics: {type(error).__name__}.") from None
    names = {config.step_of(topic) for topic in topics} - taken
    former = [name for name in names if name and config.step_topic(name, "answers") in topics]
    return replace(config, former_steps=tuple(sorted(former)))
