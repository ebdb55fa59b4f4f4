"""The TOML file and the environment."""

import json
import re
from pathlib import Path

import pytest
from rich.pretty import pretty_repr

from milena.ir import LossError
from milena.topics import SetupError, load_config
from milena.topics.config import Config
from milena.topics.config.kafka_settings import KafkaSettings
from milena.topics.config.model import Limits, Route, Target
from milena.topics.kafka.security import connection_options
from tests.topics.samples import AUDIO, chat_request

DOCS = Path(__file__).parents[2] / "docs"
SASL = '[kafka]\nsecurity.protocol = "SASL_SSL"\nsasl.mechanism = "PLAIN"\nsasl.username = "u"\n'


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, encoding="utf-8", **options):
        (tmp_path / "milena.toml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "milena.toml", **options)

    return write_and_load


def test_a_script_reads_the_variables_that_the_commands_read(tmp_path, monkeypatch):
    (tmp_path / "named.toml").write_text('prefix = "file"\n[kafka]\nbootstrap.servers = "127.0.0.1:19092"\n')
    (tmp_path / "other.toml").write_text('prefix = "other"\n')
    named = load_config(tmp_path / "named.toml")
    monkeypatch.setenv("MILENA_CONFIG", str(tmp_path / "named.toml"))
    monkeypatch.setenv("MILENA_PREFIX", "")
    assert load_config() == named != load_config(environment={})
    assert load_config(tmp_path / "other.toml").prefix == "other"

    monkeypatch.setenv("MILENA_PREFIX", "variable")
    monkeypatch.setenv("MILENA_GROUP", "workers")
    assert (load_config().prefix, load_config().group_id) == ("variable", "workers")
    given = load_config(prefix="argument", group="mine")
    assert (given.prefix, given.group_id) == ("argument", "mine")


def test_the_defaults_are_the_standard_topics():
    config = load_config(prefix="acme")
    assert list(config.inputs) == ["acme.requests", "acme.responses", "acme.requests.interactive"]
    assert config.outputs["default", "anthropic", "requests"] == "acme.anthropic.requests"
    assert (config.group_id, config.losses_topic, config.dead_letters_topic) == (
        "acme",
        "acme.losses",
        "acme.dead-letters",
    )


def test_a_route_has_its_own_topics_headers_and_policy_for_each_target(load):
    config = load(
        """
        [routes.support]
        requests = ["Support_In", "more"]
        to = "anthropic, ir"
        headers = { llm-format = "openai-chat", llm-stream = false, team = "help" }
        model = "fallback"

        [routes.support.targets.anthropic]
        model = { "gpt-*" = "claude-sonnet-4-5" }
        allow_loss = ["all"]
        requests = "claude-calls"
        """
    )
    source = config.inputs["Support_In"]
    assert (source.route, source.side, source.to) == ("support", "requests", ("anthropic", "ir"))
    assert source.defaults == {"llm-format": b"openai-chat", "llm-stream": b"false"}
    assert source.extra_headers == (("team", b"help"),)
    assert config.outputs["support", "anthropic", "requests"] == "claude-calls"
    assert config.outputs["support", "anthropic", "responses"] == "milena.anthropic.responses"

    body = chat_request([*AUDIO, {"type": "text", "text": "What is this?"}])
    assert config.translator("support", "openai-chat", "anthropic").request(body).model == "claude-sonnet-4-5"
    assert config.translator("support", "openai-chat", "ir").request(body).model == "fallback"
    with pytest.raises(LossError):
        config.translator("default", "openai-chat", "anthropic").request(body)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prefx = 'a'", "unknown key 'prefx'; did you mean prefix?"),
        ("prefix = 'a b'", "the prefix 'a b' must be"),
        ("group = 'a/b'", "'a/b.changelog', the changelog, is not a topic name"),
        ("idle_timeout = '5m'", "idle_timeout: Expected `float`, got `str`"),
        ("idle_timeout = nan", "idle_timeout: Expected `float` > 0.0"),
        ("profiles = 'absent.toml'", "absent.toml"),
        ("prefix =\u00a0'a'", "(at line 1, column 9); the file holds a no-break space"),
        ("prefix = ", "not valid TOML"),
        ("formats = ['claude']", "formats: unknown format 'claude'"),
        ("formats = ['ir']\nroutes.default.to = 'anthropic'", "has the target anthropic: add it to `formats`"),
        ("[limits]\nopen_streams = 0", "limits.open_streams: Expected `int` >= 1"),
        ("[[routes]]\nname = 'a'", "routes must be a table, written [routes.NAME]"),
        ("[routes.a]\nto = 'anthropic'", "routes.a reads nothing"),
        (
            "[routes.a]\nrequests = 'x'\nallow-loss = 'all'",
            "unknown key 'routes.a.allow-loss'; did you mean allow_loss?",
        ),
        ("[routes.a]\nrequests = 'x'\nto = 'claude'", "routes.a: unknown format 'claude'"),
        ("[routes.a]\nrequests = 'milena.requests'", "is both an input in routes.default.requests and an input"),
        ("[routes.a]\nrequests = 'milena.anthropic.requests'", "is both an output for requests and an input"),
        ("[routes.default.targets.ir]\nrequests = 'milena.changelog'", "is both the changelog and an output"),
        ("[routes.default.targets.ir]\nmodl = 'm'", "unknown key 'routes.default.targets.ir.modl'"),
        ("[routes.default]\nheaders = { llm-kind = 'prompt' }", "routes.default.headers: header llm-kind must be"),
        ("[routes.default]\nallow_loss = 'no-such-code'", "no-such-code"),
        ("[routes.default.targets.anthropic]\nprofile = 'no-such-profile'", "no-such-profile"),
        ("[routes.default.targets.gemini]\nprofile = 'claude-vertex'", "is for anthropic, not for gemini"),
        ("[routes.default]\nto = ['anthropic', 'gemini']\nprofile = 'claude-vertex'", "not for gemini"),
        ("[routes.default]\nmodel = { gpt-4.1 = 'a' }", "routes.default.model: a name with a dot needs quotes"),
        ("[routes.default]\nto = ['ir', 1]", "routes.default.to[1]: Expected `str`"),
        (SASL + "ssl.ca.location = ''", "ssl.ca.location must be the path of a file"),
        ("[kafka]\nbootstrap.server = 'a:1'", "did you mean bootstrap.servers?"),
        ("[kafka]\ngroup.id = 'g'", "the top-level key `group`"),
        ("[kafka]\nbootstrap.servers = 'kafka://u:hunter2@a:1'", "must be host:port"),
        ("[kafka]\nbootstrap.servers = 'a:99999'", "must be host:port"),
        ("[kafka]\nsecurity.protocol = 'TLS'", "expected one of PLAINTEXT, SSL, SASL_PLAINTEXT, SASL_SSL"),
        ("[kafka]\nsasl.password = 'hunter2'", "sasl.password is set, but security.protocol is PLAINTEXT"),
        ("[kafka]\nssl.ca.location = 'ca.pem'", "ssl.ca.location is set, but security.protocol is PLAINTEXT"),
        (SASL.replace("SASL_SSL", "SASL_PLAINTEXT") + "ssl.ca.location = 'ca.pem'", "Set it to SSL or SASL_SSL"),
        (SASL, "needs sasl.password: set it under [kafka], or as MILENA_KAFKA_SASL_PASSWORD"),
        (SASL + "sasl.password = ['hunter2']", "sasl.password: Expected"),
        (SASL + "sasl.password.file = 'absent'", "sasl.password.file: cannot read"),
        (SASL.replace("PLAIN", "OAUTHBEARER"), "needs exactly one of"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(SetupError, match=re.escape(message)) as caught:
        load(text)
    assert "milena.toml" in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_a_file_from_windows_reads_the_same_or_says_why_not(load):
    text = "prefix = 'a'\n[routes.default]\nmodel = 'modèle'\n"
    assert load(text.replace("\n", "\r\n"), "utf-8-sig") == load(text)
    for encoding in ("utf-16", "cp1252"):
        with pytest.raises(SetupError, match="save it as UTF-8"):
            load(text, encoding)


def test_arguments_win_over_the_environment_which_wins_over_the_file(load):
    text = '[kafka]\n"bootstrap.servers" = ["file:1", "file:2"]\nrequest.timeout.ms = 5'
    environment = {"MILENA_KAFKA_BOOTSTRAP_SERVERS": "variable:1", "MILENA_KAFKA_REQUEST_TIMEOUT_MS": "7"}
    assert load(text).kafka.servers == ["file:1", "file:2"]
    assert load(text, environment=environment).kafka.servers == ["variable:1"]
    kafka = load(text, environment=environment, bootstrap_servers="[::1]:1").kafka
    assert (kafka.servers, kafka.request_timeout_ms) == (["[::1]:1"], 7)


def test_a_misspelt_variable_is_refused_but_not_one_that_kubernetes_sets():
    with pytest.raises(SetupError, match="did you mean MILENA_KAFKA_SECURITY_PROTOCOL"):
        load_config(environment={"MILENA_KAFKA_SECURITY_PROTOCAL": "SSL"})
    links = {"MILENA_KAFKA_SERVICE_HOST": "10.0.0.1", "MILENA_KAFKA_BOOTSTRAP_PORT_9092_TCP": "tcp://10.0.0.1:9092"}
    assert load_config(environment=links).kafka == KafkaSettings()


def test_secrets_come_from_files_and_are_never_shown(load, tmp_path):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbf hunter2 \r\n")
    from_table = load(SASL + "sasl.password.file = 'secret'")
    from_variable = load(
        SASL + "sasl.password = 'old'", environment={"MILENA_KAFKA_SASL_PASSWORD_FILE": str(tmp_path / "secret")}
    )
    for config in (from_table, from_variable):
        assert connection_options(config.kafka)["sasl_plain_password"] == " hunter2 "
        assert "hunter2" not in repr(config) + pretty_repr(config) + json.dumps(config.kafka.describe())


def test_a_client_secret_never_travels_in_the_clear():
    settings = KafkaSettings(
        security_protocol="SASL_SSL",
        sasl_mechanism="OAUTHBEARER",
        sasl_oauthbearer_token_endpoint_url="http://login.example/token",
        sasl_oauthbearer_client_id="app",
        sasl_oauthbearer_client_secret="secret",
    )
    with pytest.raises(SetupError, match="must start with https://"):
        connection_options(settings)


def toml_examples():
    pages = ((DOCS / page).read_text(encoding="utf-8") for page in ("configuration.md", "kafka.md"))
    return [example for page in pages for example in re.findall(r"```toml\n(.*?)```", page, re.DOTALL)]


@pytest.mark.parametrize("example", toml_examples(), ids=lambda example: example[:30])
def test_the_documented_examples_load(load, tmp_path, example):
    for name in re.findall(r'\.file = "(.*)"', example):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("secret")
    assert load(example) != load_config()


def test_every_setting_and_header_is_documented():
    from milena.topics.config.providers import Gateway, Provider
    from milena.topics.contract import HEADERS

    keys = [field for section in (Config, Limits, Route, Target) for field in section.__struct_fields__]
    keys.remove("former_steps")  # Only workers set it.
    manual = (DOCS / "configuration.md").read_text(encoding="utf-8")
    assert [
        key for key in (*keys, *KafkaSettings.__struct_encode_fields__) if not re.search(rf"`\[?{key}\b", manual)
    ] == []
    for section, page in ((Provider, "providers.md"), (Gateway, "gateway.md")):
        manual = (DOCS / page).read_text(encoding="utf-8")
        assert [key for key in section.__struct_fields__ if f"`{key}" not in manual] == []
    assert [name for name in HEADERS if f"`{name}`" not in (DOCS / "kafka.md").read_text(encoding="utf-8")] == []
