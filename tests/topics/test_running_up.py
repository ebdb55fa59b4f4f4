"""Commands and programs find a running `milena up --dir` with no flags."""

import click
import pytest
from click.testing import CliRunner

from milena.topics.config import load_config
from milena.topics.config.running_up import RunningUp, announce
from milena.workers.cli._kafka import kafka_options, kafka_options_or_ups

LOGIN = 'security.protocol = "SASL_PLAINTEXT"\nsasl = { mechanism = "PLAIN", username = "up", password = "secret" }'


@pytest.fixture
def up(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "kafka.toml").write_text(LOGIN)
    (tmp_path / "m.toml").write_text('routes.night.requests = "night.in"')
    return RunningUp(str(tmp_path / "m.toml"), "llm", "workers", str(tmp_path / "kafka.toml"))


@pytest.mark.parametrize(
    ("servers", "password"),
    [
        (None, "secret"),
        ("127.0.0.1", "secret"),
        ("localhost:9093", None),
        ("kafka.example.com:9092", None),
        ("localhost:9092,kafka.example.com:9092", None),
    ],
)
def test_its_login_goes_to_its_own_broker_alone(up, servers, password):
    with announce(up, 9092):
        assert load_config(bootstrap_servers=servers).kafka.sasl_password == password


def test_a_login_of_the_users_own_stays(up):
    with announce(up, 9092):
        kafka = load_config(environment={"MILENA_KAFKA_SECURITY_PROTOCOL": "SSL"}).kafka
    assert (kafka.security_protocol, kafka.sasl_password) == ("SSL", None)


def test_the_note_of_a_killed_one_is_passed_over(up, tmp_path):
    with announce(up, 9092):
        (note,) = tmp_path.glob("milena/*.json")
        left = note.read_bytes()
    assert not note.exists()
    note.write_bytes(left)
    assert load_config().kafka.sasl_password is None


@pytest.mark.parametrize(
    ("options", "flags", "expected"),
    [
        (kafka_options_or_ups, [], "llm workers True secret"),
        (kafka_options_or_ups, ["--prefix", "other"], "other other False secret"),
        (kafka_options_or_ups, ["-b", "localhost:9093"], "milena milena False None"),
        (kafka_options, [], "milena milena False secret"),
    ],
)
def test_a_command_that_looks_into_it_takes_its_configuration(up, options, flags, expected):
    @click.command()
    @options
    def command(config):
        print(config.prefix, config.group_id, "night.in" in config.inputs, config.kafka.sasl_password)

    with announce(up, 9092):
        assert CliRunner().invoke(command, flags, catch_exceptions=False).stdout.strip() == expected
