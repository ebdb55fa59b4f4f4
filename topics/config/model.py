"""What a deployment is: its topics, routes, limits and Kafka settings. loading.py reads and checks one.

Each struct is a table of the TOML file, and each field a key, with its type, its bounds and its default. `Config` also
derives what the worker looks up for each record: `inputs`, from a topic to its route, and `outputs`, from a route and a
target to a topic.
"""

from __future__ import annotations

from functools import cached_property
from itertools import product
from typing import Annotated, Final, Literal

import msgspec
from msgspec import Meta, Struct

from milena import ir
from milena.topics.config.callers import Caller
from milena.topics.config.kafka_settings import KafkaSettings
from milena.topics.config.providers import Choices, Gateway, Provider, split_target
from milena.topics.config.steps import SchemaRegistry, Step
from milena.topics.config.store import StoreSettings
from milena.topics.contract import HEADERS, Header, Side
from milena.topics.exceptions import SetupError

DEFAULT_ROUTE: Final = "default"
SIDES: Final[tuple[Side, Side]] = ("requests", "responses")
LOG_FIELDS: Final = ("id", "request", "response", "chunks", "status", "model", "stream", "format", "record")
MIB: Final = 1024 * 1024

_LEAST_MESSAGE_BYTES: Final = 1_000_000  # just below Kafka's default cap

OutputKind = Side | Literal["exchanges"]
Names = str | tuple[str, ...]
_Positive = Annotated[int, Meta(gt=0)]


def as_names(names: Names) -> tuple[str, ...]:
    """A setting that takes a list also takes one name, or several with commas."""
    return tuple(name.strip() for name in names.split(",") if name.strip()) if isinstance(names, str) else names


class Limits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    record_bytes: Annotated[int, Meta(ge=1024, le=64 * MIB)] = 32 * MIB  # One record's key, value and headers.
    record_seconds: Annotated[float, Meta(gt=0, le=3600)] = 60.0  # CPU time to translate one record.
    stream_bytes: _Positive = 16 * MIB  # Content that one stream may hold back.
    open_streams: _Positive = 100_000  # In one worker.
    state_bytes: _Positive = 1024 * MIB  # Saved state of all the open streams in one worker.
    finished_streams: _Positive = 5_000  # That ended well, remembered in each input partition to know their repeats.

    @property
    def message_bytes(self) -> int:
        """The topics' `max.message.bytes`: a record at the limit still fits with a dead letter's headers."""
        return max(self.record_bytes + min(self.record_bytes // 32, MIB), _LEAST_MESSAGE_BYTES)

    @property
    def largest_batch_bytes(self) -> int:
        """The most that is written to a topic at once, however much the topic would take."""
        return self.record_bytes + MIB


class Target(ir.Options, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A route's options for one target format, and output topics in place of the standard ones."""

    requests: str | None = None
    responses: str | None = None
    exchanges: str | None = None


class Route(ir.Options, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Input topics that share default headers, default targets and the options of a translation."""

    requests: Names = ()
    interactive: str | None = None  # The input for interactive calls; read `Config.interactive_topics`.
    responses: Names = ()
    logs: Names = ()  # Topics of logged calls, in any layout that one record of a file may have.
    fields: dict[str, str] = msgspec.field(default_factory=dict)  # For `logs`, as --field.
    to: Names = ()
    headers: dict[str, str | int | bool] = msgspec.field(default_factory=dict)
    targets: dict[str, Target] = msgspec.field(default_factory=dict)


class InputTopic(Struct, frozen=True):
    """One input topic, with its route's settings in the form that each record needs."""

    topic: str
    side: Side
    route: str
    to: tuple[str, ...]
    defaults: dict[str, bytes]  # Contract headers, for `read_envelope`.
    extra_headers: tuple[Header, ...]  # The route's other headers, for records that lack them.
    providers: dict[str, str]  # The format of each.
    routes_served: dict[str, str]  # For the route that an answer's context names, the route that it takes here.
    logged: bool = False  # One of a route's `logs`, whose side only says how its headers are read.
    interactive: bool = False  # An input for interactive calls, without which a deployment works too.
    of_gateway: bool = False  # Only gateways write to it, so its records may name their caller.

    @property
    def id_scope(self) -> str:
        """For `call_id`. A gateway's record that is copied to another input gets another id."""
        return self.topic if self.of_gateway else self.route


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, dict=True):
    prefix: str = "milena"
    group: str = ""  # Empty means the prefix; read `group_id`.
    idle_timeout: Annotated[float, Meta(gt=0, le=7 * 24 * 3600)] = 300.0  # Seconds of silence that end a stream.
    stall_timeout: Annotated[float, Meta(gt=0)] = 60.0  # Seconds of lag without progress that fail /healthz.
    gather_seconds: Annotated[float, Meta(ge=0, le=1)] = 0.1  # For which a busy executor may hold chunks back.
    formats: Names = ()  # Empty means every installed one; read `output_formats`.
    profiles: str | None = None
    limits: Limits = Limits()
    kafka: KafkaSettings = KafkaSettings()
    routes: dict[str, Route] = {}
    providers: dict[str, Provider] = {}
    models: dict[str, Choices] = {}
    callers: dict[str, Caller] = {}
    gateway: Gateway = Gateway()
    steps: dict[str, Step] = {}
    former_steps: tuple[str, ...] = ()  # Renamed or removed. Their calls may still be out.
    schema_registry: SchemaRegistry | None = None
    store: StoreSettings | None = None

    @property
    def group_id(self) -> str:
        return self.group or self.prefix

    @property
    def transactional_id_prefix(self) -> str:
        """Every transactional id starts with this, which is what the printed ACLs allow."""
        return f"{self.group_id}-"

    @property
    def batch_prefix(self) -> str:
        """With a batch's id, it names that batch's transactional id and its group."""
        return f"{self.transactional_id_prefix}batches."

    @cached_property
    def losses_topic(self) -> str:
        return f"{self.prefix}.losses"

    @property
    def dead_letters_topic(self) -> str:
        return f"{self.prefix}.dead-letters"

    @property
    def ledger_topic(self) -> str:
        return f"{self.prefix}.calls"

    @property
    def receipts_topic(self) -> str:
        """Which calls `milena calls retry` has made again."""
        return f"{self.prefix}.retried-calls"

    @property
    def changelog_topic(self) -> str:
        """Named after the group, because stream state belongs with the offsets that it reflects."""
        return f"{self.group_id}.changelog"

    @property
    def output_formats(self) -> tuple[str, ...]:
        """The formats that have output topics. Steps make their calls in the IR."""
        formats = as_names(self.formats) or tuple(ir.format_names())
        return (*formats, "ir") if self.step_routes and "ir" not in formats else formats

    def standard_output(self, target: str, side: OutputKind) -> str:
        return f"{self.prefix}.{target}.{side}"

    @property
    def cancellations_topic(self) -> str:
        return f"{self.prefix}.cancellations"

    @property
    def handovers_topic(self) -> str:
        """Where executors tell each other of the calls that outlive a rebalance."""
        return f"{self.group_id}.handovers"

    @property
    def quotas_topic(self) -> str:
        """Where executors tell each other what the callers have used of their budgets and rates."""
        return f"{self.prefix}.quotas"

    @property
    def has_quotas(self) -> bool:
        return any(caller.has_quota for caller in self.callers.values())

    def gateway_topic(self, route: str, side: Side) -> str:
        """For the calls of the gateway's keys, and for their answers in every format. No `Client` shares it."""
        return f"{self.prefix}.gateway.{route}.{side}"

    def gateway_topics(self, side: Side) -> list[str]:
        return [self.gateway_topic(topic.route, side) for topic in self.inputs.values() if topic.of_gateway]

    @property
    def optional_inputs(self) -> list[str]:
        return [name for name, topic in self.inputs.items() if topic.interactive or topic.route in self.former_steps]

    def step_topic(self, step: str, kind: Literal["requests", "answers", "replays"]) -> str:
        """A step's own: for its calls, for their answers, and for its dead letters when they are replayed."""
        return f"{self.prefix}.steps.{step}.{kind}"

    def step_of(self, topic: str) -> str | None:
        """The step whose requests go to this topic, whether or not that step is configured."""
        name = topic.removeprefix(f"{self.prefix}.steps.").removesuffix(".requests")
        return name if self.step_topic(name, "requests") == topic else None

    @cached_property
    def step_routes(self) -> tuple[str, ...]:
        return (*self.steps, *self.former_steps)

    @cached_property
    def steps_by_answers(self) -> dict[str, str]:
        """Each step's name, by the topic of its answers."""
        return {self.step_topic(name, "answers"): name for name in self.steps}

    @property
    def step_inputs(self) -> list[str]:
        """The topics on which steps find events."""
        replays = [self.step_topic(name, "replays") for name in self.steps]
        return [*dict.fromkeys(step.input for step in self.steps.values()), *replays]

    def provider_topic(self, provider: str) -> str:
        return f"{self.prefix}.{provider}.requests"

    def executor_group(self, provider: str, settings: Provider | None = None) -> str:
        return (settings or self.providers[provider]).executor_group or f"{self.group_id}.executor.{provider}"

    def answers_topic(self, route: str) -> str | None:
        """Where an executor writes the answers to a route's requests: the route's own input, if it has one."""
        if own := as_names(self.all_routes[route].responses):
            return own[0]
        return next((topic for each in self.all_routes.values() for topic in as_names(each.responses)), None)

    def take_providers_of(self, newer: Config) -> None:
        """Replace `[providers]`, `[models]` and `[callers]` for all that hold this. The topics do not follow."""
        self.providers.clear()
        self.providers.update(newer.providers)
        self.models.clear()
        self.models.update(newer.models)
        self.callers.clear()
        self.callers.update(newer.callers)

    def add_routes_of(self, newer: Config) -> None:
        """For an executor. It keeps the routes that `newer` lacks, since their calls may still be waiting."""
        self.inputs.update(newer.inputs)
        self.all_routes.update(newer.all_routes)

    def format_of(self, target: str) -> str:
        provider = self.providers.get(split_target(target)[0])
        return provider.format if provider else target

    @cached_property
    def all_routes(self) -> dict[str, Route]:
        """The configured routes, one for each step, and the default one, which by default has the standard topics."""
        default = self.routes.get(DEFAULT_ROUTE, Route())
        if not default.requests and not default.responses:
            standard = {side: f"{self.prefix}.{side}" for side in SIDES}
            default = msgspec.structs.replace(default, **standard)
        configured = {name: route for name, route in self.routes.items() if name != DEFAULT_ROUTE}
        of_steps = {name: self._route_of_step(name) for name in self.step_routes}
        return {DEFAULT_ROUTE: default} | configured | of_steps

    def _route_of_step(self, step: str) -> Route:
        """A route makes a step a caller like any other, whose requests and answers no other shares."""
        answers = Target(responses=self.step_topic(step, "answers"))
        return Route(requests=self.step_topic(step, "requests"), interactive="", targets={"ir": answers})

    @cached_property
    def interactive_topics(self) -> dict[str, str]:
        """For each route that has one, the input that no backlog shares. A default name never takes another input's."""
        routes, topics = self.all_routes, {}
        taken = {name for each in routes.values() for key in (*SIDES, "logs") for name in as_names(getattr(each, key))}
        for name, route in routes.items():
            default = next((f"{topic}.interactive" for topic in as_names(route.requests)), None)
            if route.interactive:
                topics[name] = route.interactive
            elif route.interactive is None and default and default not in taken:
                topics[name] = default
        return topics

    @cached_property
    def inputs(self) -> dict[str, InputTopic]:
        """Every topic that a worker reads, by name."""
        inputs = {}
        formats = {name: provider.format for name, provider in self.providers.items()}
        for name, route in self.all_routes.items():
            headers = {header: _header_value(value) for header, value in route.headers.items()}
            defaults = {header: value for header, value in headers.items() if header in HEADERS}
            extra = tuple((header, value) for header, value in headers.items() if header not in HEADERS)
            to = as_names(route.to)
            for side in SIDES:
                for topic in as_names(getattr(route, side)):
                    served = self._routes_served(name, side)
                    inputs[topic] = InputTopic(topic, side, name, to, defaults, extra, formats, served)
            for topic in as_names(route.logs):
                inputs[topic] = InputTopic(topic, "responses", name, to, defaults, extra, formats, {}, logged=True)
            if interactive := self.interactive_topics.get(name):
                ordinary = inputs[as_names(route.requests)[0]]
                inputs[interactive] = msgspec.structs.replace(ordinary, topic=interactive, interactive=True)
            if self.gateway.keys and as_names(route.requests) and name not in self.step_routes:
                ordinary, own = inputs[as_names(route.requests)[0]], self.gateway_topic(name, "requests")
                inputs[own] = msgspec.structs.replace(ordinary, topic=own, interactive=True, of_gateway=True)
        return inputs

    def _routes_served(self, reader: str, side: Side) -> dict[str, str]:
        """A context comes from outside, so only the input that all routes share lets it choose another route.

        On any other input an answer takes that input's route, unless its own route keeps its answers apart.
        """
        is_shared = side == "responses" and self.answers_topic(reader) == self.answers_topic(DEFAULT_ROUTE)
        served = {}
        for name, route in self.all_routes.items():
            if is_shared or name == reader:
                served[name] = name
            elif not any(target.responses for target in route.targets.values()):
                served[name] = reader
        return served

    @cached_property
    def outputs(self) -> dict[tuple[str, str, OutputKind], str]:
        """The topic for each (route, target format, side). Nothing in a record can add to this table."""
        outputs: dict[tuple[str, str, OutputKind], str] = {}
        for name, route in self.all_routes.items():
            for target, side in product(self.output_formats, SIDES):
                configured = getattr(route.targets.get(target), side, None)
                outputs[name, target, side] = configured or self.standard_output(target, side)
            for provider in self.providers:
                outputs[name, provider, "requests"] = self.provider_topic(provider)
            for target in as_names(route.to) if route.logs else ():
                configured = route.targets.get(target, Target()).exchanges
                outputs[name, target, "exchanges"] = configured or self.standard_output(target, "exchanges")
        return outputs

    def route(self, name: str) -> Route:
        """For a name that a person typed. Only the workers call as a step."""
        names = [route for route in self.all_routes if route not in self.step_routes]
        if name not in names:
            raise SetupError(f"There is no route {name!r}; the routes are {', '.join(names)}.")
        return self.all_routes[name]

    def output_topic(self, route: str, target: str, side: Side) -> str:
        """Like `outputs`, for names that a person typed."""
        self.route(route)
        if target not in ir.format_names():
            raise SetupError(f"There is no format {target!r}; the formats are {', '.join(ir.format_names())}.")
        if target not in self.output_formats:
            raise SetupError(f"The format {target} has no topics, because `formats` leaves it out.")
        return self.outputs[route, target, side]

    def translator(self, route: str, source: str, target: str) -> ir.Translator:
        """A new translator with the route's options, overridden by the route's options for `target`."""
        general = self.all_routes[route]
        options = general.arguments() | general.targets.get(target, Target()).arguments()
        return ir.Translator(
            source, target, profiles=self._profiles, max_kept_bytes=self.limits.stream_bytes, **options
        )

    def request_translator(self, route: str, source: str, target: str) -> ir.Translator:
        """For a target that may also be `provider` or `provider/model`. A provider's options override the route's."""
        name, model = split_target(target)
        if name not in self.providers:
            return self.translator(route, source, target)
        provider, general = self.providers[name], self.all_routes[route]
        options = general.arguments() | general.targets.get(provider.format, Target()).arguments()
        options |= {"profile": None} | provider.arguments()  # A profile describes one server, and not a route.
        if model:
            options["model"] = model
        return ir.Translator(source, provider.format, profiles=self._profiles, **options)

    @cached_property
    def _profiles(self) -> ir.Profiles | None:
        return ir.Profiles.load(self.profiles) if self.profiles else None


def _header_value(value: str | int | bool) -> bytes:
    return (str(value).lower() if isinstance(value, bool) else str(value)).encode()
