"""Where the workers will send a run's requests, going by the run's own copy of the configuration."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from milena.ir import Operation
from milena.topics.config import Config
from milena.topics.config.providers import split_target
from milena.topics.connection import Connection
from milena.workers.calls.choosing import choices_by_target


class Choice(NamedTuple):
    provider: str
    model: str | None  # None if the provider is asked for the request's own.


class RunChoices:
    def __init__(self, config: Config, route: str, headers: Mapping[str, bytes]) -> None:
        self.providers: set[str] = set()
        """Every one that `of` has named."""
        self.of = lru_cache(maxsize=1024)(self._of)
        self._config, self._route, self._headers = config, route, headers

    def _of(self, target: str, format_name: str, operation: Operation, model: str | None) -> tuple[Choice, ...]:
        """The first choice and the fallbacks."""
        config, connection = self._config, Connection(self._config, format_name, route=self._route)
        request = connection.envelope(target, None, self._headers, stream=False, operation=operation)
        asked = model or request.model
        choices = []
        for listed in choices_by_target(config, connection.input.to, request, lambda: asked).values():
            for choice in listed:
                renamed = config.request_translator(self._route, format_name, choice).provider_model(asked)
                choices.append(Choice(split_target(choice)[0], None if renamed == model else renamed))
        self.providers.update(choice.provider for choice in choices if choice.provider in config.providers)
        return tuple(choices)
