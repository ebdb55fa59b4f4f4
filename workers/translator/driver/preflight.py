"""What must be true of the cluster before a worker joins its group."""

from milena.topics.config import Config
from milena.topics.kafka.serving_group import with_serving_group
from milena.topics.kafka.waiting import once_reachable
from milena.topics.provision.requirements import require_topics
from milena.workers.translator.driver.outbox import Destinations
from milena.workers.translator.steps.former_steps import with_former_steps


async def await_cluster(config: Config) -> Config:
    """Waits for a cluster that is down, and raises SetupError for one that is wrongly set up. Finds the group."""
    served = await once_reachable(lambda: with_serving_group(config, "worker"))
    await once_reachable(lambda: require_topics(served))
    return await once_reachable(lambda: with_former_steps(served))


def destinations_for(config: Config) -> Destinations:
    own_topics = [config.losses_topic, config.dead_letters_topic, config.changelog_topic]
    optional = [config.cancellations_topic] if config.providers else []
    optional += [*config.gateway_topics("responses"), config.ledger_topic]
    outputs = [*config.outputs.values(), *(step.output for step in config.steps.values())]
    outputs += [config.step_topic(name, "requests") for name in config.steps]
    return Destinations(outputs, own_topics, config.limits.largest_batch_bytes, optional)
