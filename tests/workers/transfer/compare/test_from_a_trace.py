"""From a real tracer's export to the page in two commands, against a real model, with no Java."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.forked import MILENA
from tests.support.llama import llama_server
from tests.support.pipeline import provider_table
from tests.support.provider.server import KEY, Provider

pytestmark = pytest.mark.end_to_end
COUNTRIES = {"Tokyo": "Japan", "Paris": "France", "Rome": "Italy"}


class TodaysModel(Provider):
    def _text(self, prompt):
        question = prompt.turns[0].parts[0].text
        return next(
            (json.dumps({"country": COUNTRIES[city]}) for city in COUNTRIES if city in question), "It is Paris."
        )


def test_two_commands_give_the_page(tool, tmp_path):
    (tmp_path / "no-programs").mkdir()
    environment = {"PATH": str(tmp_path / "no-programs"), "HOME": str(tmp_path), "LLAMA_KEY": KEY}
    environment |= {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with TodaysModel("openai-chat") as today:
        run(sys.executable, Path(__file__).with_name("traced_application.py"), today.url, KEY, "export.pb")
    with llama_server(tool("llama-server"), KEY, tmp_path / "llama.log") as url:
        more = (
            'api_key.env = "LLAMA_KEY"\nprofile = "llama-cpp"\nconcurrency = 2\nprices.smol = { input = 0, output = 0 }'
        )
        (tmp_path / "milena.toml").write_text(provider_table("llama", url, more=more))
        run(*MILENA, "run", "export.pb", "--local", "--config", "milena.toml", "--to", "llama/smol", "-o", "out.jsonl")
    report = json.loads(run(*MILENA, "compare", "out.jsonl", "--html", "page.html", "--json"))

    smol = report["targets"]["llama/smol"]
    assert (smol["calls"], smol["failed"], smol["cost_dollars"], smol["verdict"]) == (4, 0, 0, "unclear")
    assert (smol["shares"]["valid_structure"]["count"], smol["shares"]["same_structure"]["count"]) == (3, 3)
    assert smol["median_ms"] > 0 and smol["output_tokens"] > 0 and report["logged"]["cost_dollars"] > 0
    assert report["logged"]["median_ms"] > 0 and report["unreadable_lines"] == []
    assert [group["calls"] for group in report["groups"]] == [3, 1]
    page = (tmp_path / "page.html").read_text()
    assert "What is the capital of France?" in page and page.count("Paris") >= 3
