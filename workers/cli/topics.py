"""`milena topics` and `milena topics create`"""

from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from milena.workers.cli._kafka import Config, kafka_options

_PARTITIONS = click.IntRange(1, 10_000)
_REPLICAS = click.IntRange(1, 100)


@kafka_options
@click.option(
    "--as",
    "form",
    type=click.Choice(["table", "json", "shell", "strimzi"]),
    default="table",
    help="`shell` is a script for Kafka's own tools, and `strimzi` YAML for Kubernetes.",
)
@click.option("--partitions", type=_PARTITIONS, default=4, metavar="N", help="Of each topic.")
@click.option("--replication-factor", "replicas", type=_REPLICAS, default=3, metavar="N", help="Copies of each.")
@click.option("--user", help="Whom the ACLs are for.  [default: sasl.username, else milena]")
@click.option(
    "--for",
    "service",
    type=click.Choice(["worker", "executor", "gateway", "caller"]),
    help="Whose ACLs to print.  [default: worker]",
)
@click.option("--caller", "--route", metavar="NAME", help="Print the ACLs for this one caller's topics. It is a route.")
@click.option("--cluster", default="kafka", help="Name of Strimzi's Kafka resource.")
@click.option("--managed", is_flag=True, help="Leave out the settings that managed Kafka services refuse.")
def _print_plan(config: Config, form: str, user: str | None, service: str | None, **sizing: Any) -> None:
    from milena.topics.provision.printing import WRITERS, Sizing

    caller = sizing["caller"]
    if caller and service not in (None, "caller"):
        raise click.UsageError(f"--caller does not go with --for {service}.")
    if caller in config.gateway.keys and caller not in config.all_routes:
        raise click.UsageError(f"{caller} calls through the gateway, and needs no ACL. `--for gateway` prints those.")
    sizing["service"] = service or ("caller" if caller else "worker")
    click.echo(WRITERS[form](config, Sizing(user=user or config.kafka.sasl_username or "milena", **sizing)))


@click.group(
    invoke_without_command=True,
    params=click.command(_print_plan).params,
    short_help="Print the topics and ACLs needed, or create the topics.",
)
@click.pass_context
def command(context: click.Context, /, **options: Any) -> None:
    """Print the topics and ACLs that the services need. This contacts no broker."""
    if context.invoked_subcommand is None:
        _print_plan(**options)
    elif any(context.get_parameter_source(name) is ParameterSource.COMMANDLINE for name in options):
        # Ignoring them would create topics on another cluster than the one meant.
        raise click.UsageError(f"Put the options after `{context.invoked_subcommand}`.")


@command.command()
@kafka_options
@click.option("--partitions", type=_PARTITIONS, metavar="N", help="[default: as many as an existing input has, else 4]")
@click.option(
    "--replication-factor", type=_REPLICAS, metavar="N", help="[default: 3, or the number of brokers if fewer]"
)
@click.option(
    "--wait", type=click.FloatRange(0), default=0, metavar="SECONDS", help="Wait this long for Kafka to come up."
)
def create(config: Config, partitions: int | None, replication_factor: int | None, wait: float) -> None:
    """Create the topics that are missing. Those that exist are left as they are."""
    import asyncio
    import time

    from milena.topics.exceptions import Unreachable
    from milena.topics.kafka.serving_group import with_serving_group
    from milena.topics.provision.create import create_topics
    from milena.topics.provision.plan import all_topics

    deadline = time.monotonic() + wait
    while True:
        try:
            config = asyncio.run(with_serving_group(config))
            created = asyncio.run(create_topics(config, partitions, replication_factor, partial(click.echo, err=True)))
            break
        except Unreachable:
            if time.monotonic() >= deadline:
                raise
            time.sleep(1)
    for topic in all_topics(config):
        click.echo(f"{'created' if topic.name in created else 'exists '}  {topic.name}")
