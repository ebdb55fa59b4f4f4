"""`milena worker`."""

from typing import TYPE_CHECKING

import click

from milena.workers.cli._kafka import kafka_options

if TYPE_CHECKING:
    from milena.topics.config import Config


@click.command()
@kafka_options
@click.option(
    "--metrics-port",
    type=click.IntRange(0, 65535),
    default=9464,
    show_default=True,
    help="Port of /metrics, /healthz and /readyz.",
)
@click.option(
    "--metrics-host", default="127.0.0.1", show_default=True, help="Address to serve them on; 0.0.0.0 is every one."
)
@click.option(
    "--idle-timeout",
    type=click.FloatRange(0, 7 * 24 * 3600, min_open=True),
    metavar="SECONDS",
    help="Silence that ends a stream with an error.  [default: 300]",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
    help="Logs are JSON lines on standard error, and hold no payload at any level.",
)
def command(config: "Config", metrics_port: int, metrics_host: str, idle_timeout: float | None, log_level: str) -> None:
    """Translate records on Kafka, exactly once and in order.

    Run as many workers as the input has partitions. SIGTERM commits what is under way and hands the partitions over.
    """
    import asyncio
    import logging

    import msgspec

    from milena.topics.provision.plan import planned_topics
    from milena.workers.monitoring.logs import configure_logging
    from milena.workers.translator.app import run_worker

    hosts = [server.rpartition(":")[0] or server for server in config.kafka.servers]
    configure_logging(log_level, [*(topic.name for topic in planned_topics(config)), config.group_id, *hosts])
    if log_level != "debug":
        # In an outage aiokafka logs every failed connection, many times a second. The driver says what matters.
        logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    if idle_timeout is not None:
        config = msgspec.structs.replace(config, idle_timeout=idle_timeout)
    asyncio.run(run_worker(config, metrics_host, metrics_port))
