"""Loads the TOML configuration, and refuses anything that would only go wrong once records flow."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from milena import ir
from milena.topics.config.callers import Caller, check_callers
from milena.topics.config.kafka_settings import KafkaSettings, read_settings, suggestion
from milena.topics.config.model import DEFAULT_ROUTE, LOG_FIELDS, SIDES, Config, Limits, Route, Target, as_names
from milena.topics.config.origins import checked_origins
from milena.topics.config.providers import Choices, Gateway, Provider, check_models, checked_provider, split_target
from milena.topics.config.running_up import running_up
from milena.topics.config.steps import SchemaRegistry, Step, check_steps, checked_registry, checked_step
from milena.topics.config.store import URL_VARIABLE, StoreSettings, checked_store
from milena.topics.contract import read_envelope
from milena.topics.exceptions import ContractError, SetupError

_TOPIC_NAME = re.compile(r"(?!\.{1,2}$)[A-Za-z0-9._-]{1,249}")
_TOPIC_RULE = "1 to 249 letters, digits, dots, dashes and underscores"
_PASTED = re.compile("[\u00a0\u2018\u2019\u201c\u201d]")  # From web pages, and hard to tell from what TOML wants.

_Section = TypeVar("_Section", bound=msgspec.Struct)


def load_config(
    path: Path | str | None = None,
    *,
    bootstrap_servers: str | None = None,
    prefix: str | None = None,
    group: str | None = None,
    kafka_config: Path | str | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Config:
    """The arguments win over the environment, which wins over the file. Raises SetupError.

    The environment is read as the commands read it: MILENA_CONFIG, MILENA_PREFIX, MILENA_GROUP, MILENA_STORE_URL
    and MILENA_KAFKA_*. `kafka_config` is a file of further Kafka settings, written as they are under `[kafka]`. If the
    broker is that of the user's own `milena up --dir`, its login is found without that.
    """
    path = path or environment.get("MILENA_CONFIG")
    table = _read(Path(path)) if path else {}
    folder = Path(path).parent if path else Path()
    for key, variable, argument in (("prefix", "MILENA_PREFIX", prefix), ("group", "MILENA_GROUP", group)):
        if argument is not None:
            table[key] = argument
        elif environment.get(variable):
            table[key] = environment[variable]
    kafka_overrides = _kafka_file(Path(kafka_config)) if kafka_config else {}
    if bootstrap_servers is not None:
        kafka_overrides["bootstrap.servers"] = bootstrap_servers
    try:
        kafka_table = _table(table.pop("kafka", {}), "kafka")
        kafka = KafkaSettings.load(kafka_table, folder=folder, environment=environment, overrides=kafka_overrides)
        if kafka.security_protocol == "PLAINTEXT" and (up := running_up(kafka)) and up.kafka_config:
            kafka_overrides |= _kafka_file(Path(up.kafka_config))
            kafka = KafkaSettings.load(kafka_table, folder=folder, environment=environment, overrides=kafka_overrides)
        if url := environment.get(URL_VARIABLE):
            table["store"] = _store(_table(table.get("store", {}), "store") | {"url": url}, Path())
        elif "store" in table:
            table["store"] = _store(table["store"], folder)
        config = _build(table, folder, kafka)
        _check_formats(config.output_formats, "formats")
        callers = [*config.gateway.keys, *dict.fromkeys([DEFAULT_ROUTE, *config.routes])]
        if config.former_steps:
            raise SetupError("former_steps cannot be set: workers find those by their topics")
        check_steps(config.steps, config.models, config.providers, callers)
        _check_topics(config)
        for name in config.all_routes:
            _check_route(config, name)
        _check_providers(config)
        check_callers(config.callers, [*callers, *config.steps])
    except SetupError as error:
        raise SetupError(f"{path}: {error}" if path else str(error)) from None
    return config


def _kafka_file(path: Path) -> dict[str, Any]:
    return read_settings(_read(path), path.parent)


def _build(table: dict[str, Any], folder: Path, kafka: KafkaSettings) -> Config:
    """Each section is converted on its own, and msgspec then takes it as it is."""
    table["kafka"], table["limits"] = kafka, _convert(table.get("limits", {}), Limits, "limits")
    table["routes"] = {name: _route(name, route) for name, route in _table(table.get("routes", {}), "routes").items()}
    providers = _table(table.get("providers", {}), "providers").items()
    table["providers"] = {name: _provider(name, provider, folder) for name, provider in providers}
    models = _table(table.get("models", {}), "models").items()
    table["models"] = {model: _choices(model, choices) for model, choices in models}
    callers = _table(table.get("callers", {}), "callers").items()
    table["callers"] = {name: _convert(caller, Caller, f"callers.{name}") for name, caller in callers}
    gateway = _convert(table.get("gateway", {}), Gateway, "gateway")
    keys = {name: key.anchored(f"gateway.keys.{name}", folder) for name, key in gateway.keys.items()}
    origins = checked_origins(gateway.origins, bool(keys))
    table["gateway"] = msgspec.structs.replace(gateway, keys=keys, origins=origins)
    steps = _table(table.get("steps", {}), "steps").items()
    table["steps"] = {name: checked_step(name, _convert(step, Step, f"steps.{name}"), folder) for name, step in steps}
    if "schema_registry" in table:
        table["schema_registry"] = _registry(table["schema_registry"], folder)
    config = _convert(table, Config, "")
    return msgspec.structs.replace(config, profiles=config.profiles and str(folder / config.profiles))


def _read(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path}: not UTF-8 text; save it as UTF-8, which TOML requires") from None
    except tomllib.TOMLDecodeError as error:
        pasted = _PASTED.search(text)
        hint = f"; the file holds a {unicodedata.name(pasted[0]).lower()}, which may be why" if pasted else ""
        raise SetupError(f"{path}: not valid TOML: {error}{hint}") from None
    except RecursionError:
        raise SetupError(f"{path}: nested too deeply") from None


def _table(value: object, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        is_by_name = place.endswith(("routes", "targets", "providers", "callers", "steps"))
        example = f"[{place}.NAME]" if is_by_name else f"[{place}]"
        raise SetupError(f"{place} must be a table, written {example}")
    return dict(value)


def _convert(value: object, section: type[_Section], place: str) -> _Section:
    """Sections are converted one by one, because msgspec's paths leave out the keys of a table."""
    table = _table(value, place)
    prefix = f"{place}." if place else ""
    for key in table:
        if key not in section.__struct_fields__:
            raise SetupError(f"unknown key {prefix + key!r}{suggestion(key, section.__struct_fields__)}")
    try:
        return msgspec.convert(table, section)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        if not key:
            raise SetupError(f"{place}: {problem}") from None
        if key.endswith("[...]`") and problem.endswith("got `object`"):
            problem = 'a name with a dot needs quotes, as in "gpt-4.1"'
        raise SetupError(f"{prefix}{key.rstrip('`').removesuffix('[...]')}: {problem}") from None


def _route(name: str, value: object) -> Route:
    place = f"routes.{name}"
    if not _TOPIC_NAME.fullmatch(name):
        raise SetupError(f"the route name {name!r} must be {_TOPIC_RULE}")
    table = _table(value, place)
    targets = {
        target: _convert(policy, Target, f"{place}.targets.{target}")
        for target, policy in _table(table.pop("targets", {}), f"{place}.targets").items()
    }
    return msgspec.structs.replace(_convert(table, Route, place), targets=targets)


def _choices(model: str, value: object) -> Choices:
    try:
        return msgspec.convert(value if isinstance(value, list) else [value], Choices)
    except msgspec.ValidationError:
        raise SetupError(
            f'models.{model}: a choice is a target, or weights as in {{ "a/x" = 95, "b/y" = 5 }}; '
            'a name with a dot needs quotes, as in "gpt-4.1"'
        ) from None


def _provider(name: str, value: object, folder: Path) -> Provider:
    place = f"providers.{name}"
    table = _table(value, place)
    if isinstance(table.get("api_key"), str):
        raise SetupError(f'{place}.api_key: keep the key out of this file, with api_key.env = "NAME" or api_key.file')
    return checked_provider(name, _convert(table, Provider, place), folder)


def _registry(value: object, folder: Path) -> SchemaRegistry:
    table = _table(value, "schema_registry")
    for key in ("password", "token"):
        if isinstance(table.get(key), str):
            raise SetupError(f'schema_registry.{key}: keep it out of this file, with {key}.env = "NAME" or {key}.file')
    return checked_registry(_convert(table, SchemaRegistry, "schema_registry"), folder)


def _store(value: object, folder: Path) -> StoreSettings:
    return checked_store(_convert(value, StoreSettings, "store"), folder)


def _check_providers(config: Config) -> None:
    check_models(config.models, config.providers)
    if config.providers and not config.answers_topic(DEFAULT_ROUTE):
        raise SetupError("providers need a route with an input topic for `responses`")
    for name, provider in config.providers.items():
        if any(route.targets.get(name, Target()).requests for route in config.routes.values()):
            raise SetupError(f"providers.{name} reads {config.provider_topic(name)}, so no route can move its requests")
        try:
            config.request_translator(DEFAULT_ROUTE, provider.format, name).check_profile()
        except ir.TranslationError as error:
            raise SetupError(f"providers.{name}: {error}") from None


def _check_formats(names: tuple[str, ...], place: str) -> None:
    formats = ir.format_names()
    for name in names:
        if name not in formats:
            raise SetupError(f"{place}: unknown format {name!r}; the formats are {', '.join(formats)}")


def _check_topics(config: Config) -> None:
    """Each topic has a legal name and one role. An output that is also an input would feed the worker for ever."""
    roles = [
        (config.losses_topic, "the losses topic"),
        (config.dead_letters_topic, "the dead-letter topic"),
        (config.ledger_topic, "the ledger"),
        (config.receipts_topic, "the receipts of retries"),
        (config.changelog_topic, "the changelog"),
    ]
    if config.providers:
        roles += [(config.cancellations_topic, "the cancellations"), (config.handovers_topic, "the handovers")]
        roles.append((config.quotas_topic, "the quotas"))
    # Routes and targets may share an output, so each is listed once.
    roles += dict.fromkeys((topic, f"an output for {side}") for (_, _, side), topic in config.outputs.items())
    for name, route in config.all_routes.items():
        for side in (*SIDES, "logs"):
            roles += [(topic, f"an input in routes.{name}.{side}") for topic in as_names(getattr(route, side))]
        if route.interactive and not route.requests:
            raise SetupError(f"routes.{name}.interactive needs `requests` beside it")
        if topic := config.interactive_topics.get(name):
            roles.append((topic, f"an input in routes.{name}.interactive"))
    roles += [(topic, f"the gateway's {side}") for side in SIDES for topic in config.gateway_topics(side)]
    roles += [(config.step_topic(name, "replays"), f"the replays of steps.{name}") for name in config.steps]
    # Steps may share topics with each other. `check_steps` finds a cycle.
    ends = [(name, step, end) for name, step in config.steps.items() for end in ("input", "output")]
    roles += {getattr(step, end): f"the {end} of steps.{name}" for name, step, end in ends}.items()
    if not _TOPIC_NAME.fullmatch(config.prefix):
        raise SetupError(f"the prefix {config.prefix!r} must be {_TOPIC_RULE}")
    seen: dict[str, str] = {}
    for topic, role in roles:
        if not _TOPIC_NAME.fullmatch(topic):
            raise SetupError(f"{topic!r}, {role}, is not a topic name: Kafka takes {_TOPIC_RULE}")
        if topic in seen:
            raise SetupError(f"the topic {topic} is both {seen[topic]} and {role}")
        seen[topic] = role


def _check_route(config: Config, name: str) -> None:
    route, place = config.all_routes[name], f"routes.{name}"
    inputs = [topic for topic in config.inputs.values() if topic.route == name]
    if not inputs:
        raise SetupError(f"{place} reads nothing: name its input topics in `requests`, `responses` or `logs`")
    _check_logs(config, route, place)
    targets = (*(name for name in as_names(route.to) if split_target(name)[0] not in config.providers), *route.targets)
    _check_formats(targets, place)
    if unused := [target for target in targets if target not in config.output_formats]:
        raise SetupError(f"{place} has the target {unused[0]}: add it to `formats`")
    try:
        read_envelope((), inputs[0].side, inputs[0].defaults, config.providers)
    except ContractError as error:
        raise SetupError(f"{place}.headers: {error}") from None
    # With nothing configured there is no policy to be wrong, and no format has to be loaded.
    if name in config.routes or config.profiles:
        _check_policy(config, name)


def _check_logs(config: Config, route: Route, place: str) -> None:
    if route.fields and not route.logs:
        raise SetupError(f"{place}.fields is for the topics in `logs`, and it has none")
    for name, path in route.fields.items():
        if not path or not (name in LOG_FIELDS or name.startswith("request.")):
            raise SetupError(f'{place}.fields takes a path for {", ".join(LOG_FIELDS)} or "request.MEMBER"')
    if route.logs and not (route.to and set(as_names(route.to)) <= set(config.output_formats)):
        raise SetupError(f"{place} has `logs`, and so needs `to`, with formats that are in `formats` and no provider")


def _check_policy(config: Config, name: str) -> None:
    """A translator checks its own options, so one is made for each target that the route names, or else for any."""
    route = config.all_routes[name]
    default_targets = [name for name in as_names(route.to) if split_target(name)[0] not in config.providers]
    for target in (*default_targets, *route.targets) or tuple(ir.format_names())[:1]:
        # A route's own profile also reaches the callers' formats, which get only answers and need not fit it.
        gets_requests = (route.requests or route.logs) and target in default_targets
        has_own_profile = route.targets.get(target, Target()).profile
        try:
            translator = config.translator(name, target, target)
            if gets_requests or has_own_profile:
                translator.check_profile()
        except (ir.TranslationError, OSError) as error:
            raise SetupError(f"routes.{name}, for {target}: {error}") from None
