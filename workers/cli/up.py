"""`milena up`"""

from pathlib import Path

import click

from milena.workers.cli._kafka import Config, kafka_options, unwind_on_signals
from milena.workers.cli._service import GATEWAY_PORT


@click.command(short_help="Start a whole pipeline on this machine.")
@kafka_options
@click.option("--port", type=click.IntRange(1, 65535), default=GATEWAY_PORT, help="The gateway's port.")
@click.option(
    "--metrics-port",
    type=click.IntRange(1, 65533),
    help="The worker's. The executor and the gateway take the next two.  [default: free ones]",
)
@click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Folder that keeps the topics and logs between runs.  [default: a temporary one]",
)
@click.option(
    "--broker-port",
    type=click.IntRange(1, 65535),
    help="The local Kafka's.  [default: with --dir 9092, where other commands look; otherwise a free one]",
)
def command(
    config: Config, port: int, metrics_port: int | None, directory: Path | None, broker_port: int | None
) -> None:
    """Start a local Kafka, the topics, a worker, an executor and a gateway, and print the base URLs.

    With no --config, it uses the providers whose usual key variables are set, such as ANTHROPIC_API_KEY, at the
    addresses that their SDKs would use, such as ANTHROPIC_BASE_URL. If a broker is named, that one is used. The local
    one needs Java 17 or later, and Maven the first time.
    """
    from milena.workers.up import run_up

    given = click.get_current_context().params
    names_a_broker = given["bootstrap_servers"] is not None
    unwind_on_signals()
    try:
        run_up(
            config,
            given["config"],
            given["kafka_config"],
            names_a_broker,
            port,
            metrics_port,
            directory,
            broker_port,
            click.echo,
        )
    except KeyboardInterrupt:
        raise SystemExit(130) from None
