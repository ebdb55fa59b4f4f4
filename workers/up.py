"""`milena up`: a broker, the topics and all three services on this machine."""

import asyncio
import os
import shlex
import tempfile
import time
import tomllib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from milena.topics.broker import LocalKafka
from milena.topics.config import Config, load_config
from milena.topics.config.kafka_settings import variable_for
from milena.topics.config.model import DEFAULT_ROUTE
from milena.topics.exceptions import SetupError
from milena.topics.provision.create import create_topics
from milena.workers.gateway.access import Access
from milena.workers.gateway.service import check_routing
from milena.workers.providers.credentials import credentials_for
from milena.workers.services import ServiceProcess


class _UsualProvider(NamedTuple):
    name: str
    format: str
    base_url: str
    variables: tuple[str, ...]
    models: tuple[str, ...]


_USUAL_PROVIDERS = (
    _UsualProvider(
        "openai",
        "openai-responses",
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        ("gpt-*", "o[1-9]*", "text-embedding-*"),
    ),
    _UsualProvider("anthropic", "anthropic", "https://api.anthropic.com", ("ANTHROPIC_API_KEY",), ("claude-*",)),
    _UsualProvider(
        "gemini",
        "gemini",
        "https://generativelanguage.googleapis.com",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        ("gemini-*", "gemma-*"),
    ),
    _UsualProvider("xai", "openai-chat", "https://api.x.ai/v1", ("XAI_API_KEY",), ("grok-*",)),
    _UsualProvider("deepseek", "openai-chat", "https://api.deepseek.com", ("DEEPSEEK_API_KEY",), ("deepseek-*",)),
    _UsualProvider("mistral", "openai-chat", "https://api.mistral.ai/v1", ("MISTRAL_API_KEY",), ("*stral-*",)),
    _UsualProvider("openrouter", "openai-chat", "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), ("*/*",)),
)


def usual_configuration(environment: Mapping[str, str]) -> str:
    """TOML for the providers whose usual key variables are set. Each model goes to its own maker."""
    tables, models = [], []
    for provider in _USUAL_PROVIDERS:
        if variable := next((name for name in provider.variables if environment.get(name, "").strip()), None):
            lines = [
                f'format = "{provider.format}"',
                f'base_url = "{provider.base_url}"',
                f'api_key.env = "{variable}"',
            ]
            tables.append("\n".join([f"[providers.{provider.name}]", *lines]))
            # A name with a slash is OpenRouter's, whatever else it looks like.
            models += [(glob != "*/*", f'"{glob}" = "{provider.name}"') for glob in provider.models]
    if not tables:
        variables = ", ".join(provider.variables[0] for provider in _USUAL_PROVIDERS)
        raise SetupError(f"Name your providers in a file with --config, or set one of {variables}.")
    return "\n\n".join([*tables, "\n".join(["[models]", *(line for _, line in sorted(models))])]) + "\n"


def run_up(
    config: Config,
    file: Path | None,
    names_a_broker: bool,
    port: int,
    metrics_port: int | None,
    say: Callable[[str], None],
) -> None:
    """Runs until KeyboardInterrupt. `config` is what `file` holds, with the command's flags laid over it."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="milena-up-")))
        servers = config.kafka.bootstrap_servers
        if file is None:
            file = folder / "milena.toml"
            file.write_text(usual_configuration(os.environ), encoding="utf-8")
            config = load_config(file, bootstrap_servers=servers, prefix=config.prefix, group=config.group)
        _check_before_starting(config)
        if not (names_a_broker or _file_or_environment_names_a_broker(file)):
            say("Starting Apache Kafka. Its data is deleted when this stops.")
            servers = stack.enter_context(LocalKafka(folder / "kafka")).bootstrap_servers
        config = load_config(file, bootstrap_servers=servers, prefix=config.prefix, group=config.group)
        asyncio.run(create_topics(config))

        shared = [
            f"--config={file}",
            f"--bootstrap-servers={servers}",
            f"--prefix={config.prefix}",
            f"--group={config.group_id}",
        ]
        commands = {"worker": shared, "execute": shared, "gateway": [*shared, f"--port={port}"]}
        services = [
            stack.enter_context(
                ServiceProcess(name, options, os.environ, folder / f"{name}.log", metrics_port and metrics_port + index)
            )
            for index, (name, options) in enumerate(commands.items())
        ]
        for service in services:
            service.page("/readyz")
        say(_banner(config, port, shared[:2], services))
        try:
            while all(service.is_running for service in services):
                time.sleep(0.2)
        except KeyboardInterrupt:
            say("Stopping. Calls under way may finish; press Ctrl-C again not to wait.")
            for service in reversed(services):
                service.stop()
            return
        raise next(service for service in services if not service.is_running).failure("stopped")


def _file_or_environment_names_a_broker(file: Path) -> bool:
    """Naming the default address counts too, so the loaded settings cannot tell."""
    kafka = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("kafka", {})
    return (
        "bootstrap" in kafka or "bootstrap.servers" in kafka or bool(os.environ.get(variable_for("bootstrap.servers")))
    )


def _check_before_starting(config: Config) -> None:
    if not config.providers:
        raise SetupError("The configuration names no provider. Add a [providers.NAME] table, and a [models] table.")
    for name, provider in config.providers.items():
        credentials_for(name, provider)
    check_routing(config, DEFAULT_ROUTE)
    Access(config, "127.0.0.1")


def _banner(config: Config, port: int, flags: list[str], services: list[ServiceProcess]) -> str:
    url = f"http://127.0.0.1:{port}"
    models = [f"  {model:<24}{', '.join(choices)}" for model, choices in config.models.items()]
    return "\n".join(
        [
            "Milena is up. Point a client at it" + ("." if config.gateway.keys else ", with any API key:"),
            f"  OPENAI_BASE_URL={url}/v1",
            f"  ANTHROPIC_BASE_URL={url}",
            f"  GOOGLE_GEMINI_BASE_URL={url}",
            f"  AWS_ENDPOINT_URL_BEDROCK_RUNTIME={url}",
            "Models, and who is asked for each:",
            *models,
            "Metrics: " + ", ".join(f"{each.name} on 127.0.0.1:{each.port}" for each in services),
            f"Logs: {services[0].log.parent}",
            f"For other commands, such as `milena run`: {shlex.join(flags)}",
            "Ctrl-C stops it all.",
        ]
    )
