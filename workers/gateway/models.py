"""The list of models, and one model. A caller is shown only what a call of its own would be allowed to reach."""

from collections.abc import Iterable

from aiohttp import web

from milena.topics import Config
from milena.topics.config.providers import choices_for, split_target
from milena.topics.contract import Envelope
from milena.workers.calls.choosing import choices_by_target
from milena.workers.calls.permissions import why_forbidden
from milena.workers.gateway.endpoints import Endpoint, Visit
from milena.workers.gateway.exceptions import UnknownModel

_START = "^(?:/openai)?(?:/v1(?:alpha|beta1?)?)?(?:/publishers/google)?"
_LIST = _START + "/models"
# A name may hold slashes and colons. What ends in one of Gemini's methods is a call that was not sent with POST.
_ONE = _START + r"/(?:models/|(?=tunedModels/))(?!.*:\w{1,20}(?:Contents?|Tokens)$)(?P<name>.{1,512}?)"


class Models:
    def __init__(self, config: Config, route_targets: tuple[str, ...]) -> None:
        self._config, self._route_targets = config, route_targets

    def endpoints(self) -> list[Endpoint]:
        """They go before all others, since a model's name may end as any path does."""
        return [
            Endpoint(method, path, None, serve)
            for method in ("GET", "HEAD")
            for path, serve in ((_LIST, self._list), (_ONE, self._one))
        ]

    async def _list(self, visit: Visit) -> web.Response:
        names = [name for name in self._known_names(visit.caller) if self._serves(visit.caller, name)]
        models = [_model(name) for name in names]
        ends = {"first_id": names[0] if names else None, "last_id": names[-1] if names else None}
        return web.json_response({"object": "list", "data": models, "models": models, "has_more": False, **ends})

    async def _one(self, visit: Visit) -> web.Response:
        if not self._serves(visit.caller, visit.path["name"]):
            raise UnknownModel("This gateway has no such model for this caller.")
        return web.json_response(_model(visit.path["name"]))

    def _known_names(self, caller: str) -> Iterable[str]:
        """A glob cannot be listed. But the caller's own `models` may spell out names that one serves."""
        rules = self._config.callers.get(caller)
        own = [name for name in (rules and rules.models) or () if split_target(name)[0] not in self._config.providers]
        names = [name for name in self._config.models if choices_for(self._config.models, name)]
        return dict.fromkeys(name for name in (*names, *own) if not set(name) & set("*?["))

    def _serves(self, caller: str, name: str) -> bool:
        by_target = choices_by_target(self._config, self._route_targets, Envelope("request"), lambda: name)
        choices = next(iter(by_target.values()), ())
        return bool(choices) and not why_forbidden(self._config, caller, self._route_targets, name, choices)


def _model(name: str) -> dict[str, object]:
    """One object that OpenAI's, Anthropic's and Google's SDKs each find their own members in."""
    of_openai = {"id": name, "object": "model", "created": 0, "owned_by": "milena"}
    of_anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    of_google = {
        "name": name if name.startswith("tunedModels/") else f"models/{name}",
        "displayName": name,
        "supportedGenerationMethods": ["generateContent"],
    }
    return of_openai | of_anthropic | of_google
