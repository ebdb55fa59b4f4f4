"""`milena up`"""

import os
import signal
import subprocess

import openai
import pytest

from milena.topics import load_config
from milena.topics.broker import free_port
from milena.topics.config.providers import choices_for
from milena.workers.up import usual_configuration
from tests.support.kafka import MILENA, PATIENCE, milena
from tests.support.pipeline import Scripted, provider_table


@pytest.mark.kafka
def test_one_command_starts_it_all_and_ctrl_c_leaves_nothing(tmp_path):
    scratch, port = tmp_path / "scratch", free_port()
    scratch.mkdir()
    with Scripted() as provider:
        (tmp_path / "m.toml").write_text(provider_table("p", provider.url) + '[models]\n"*" = "p"')
        command = [*MILENA, "up", "--config", "m.toml", "--port", str(port)]
        options = {"stdout": subprocess.PIPE, "text": True, "cwd": tmp_path, "start_new_session": True}
        with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, **options) as up:
            try:
                url = next(line.partition("=")[2].strip() for line in up.stdout if "OPENAI_BASE_URL" in line)
                with openai.OpenAI(base_url=url, api_key="any", max_retries=0) as sdk:
                    assert sdk.responses.create(model="m", input="Echo").output_text == "Echo"
            finally:
                os.killpg(up.pid, signal.SIGINT)
            assert up.wait(PATIENCE) == 0
    assert subprocess.run(["pgrep", "--session", str(up.pid)], check=False).returncode == 1
    assert list(scratch.iterdir()) == []


def test_with_no_file_each_model_goes_to_its_maker_if_the_key_is_set(tmp_path):
    keys = dict.fromkeys(("ANTHROPIC_API_KEY", "GOOGLE_API_KEY", "OPENROUTER_API_KEY", "MISTRAL_API_KEY"), "hunter2")
    (tmp_path / "m.toml").write_text(text := usual_configuration(keys | {"OPENAI_API_KEY": ""}))
    models = load_config(tmp_path / "m.toml").models
    asked = ("claude-opus-5", "gemini-3.8-flash", "mistralai/mistral-large", "gpt-6-sol")
    assert [choices_for(models, model) for model in asked] == [("anthropic",), ("gemini",), ("openrouter",), ()]
    assert "hunter2" not in text


def test_with_no_file_and_no_key_it_says_what_to_set():
    refused = milena(
        "up", check=False, env={name: value for name, value in os.environ.items() if "API_KEY" not in name}
    )
    assert (refused.returncode, "ANTHROPIC_API_KEY" in refused.stderr) == (1, True)
