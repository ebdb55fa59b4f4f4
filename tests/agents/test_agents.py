"""Real coding agents hold streamed tool conversations through the gateway. `make agents` runs these."""

import contextlib
import uuid

import pytest

from tests.agents.programs import AGENTS, require_only_loopback
from tests.agents.reader import MODELS, PAUSE_SECONDS, REPORT, Reader, pointer_to
from tests.support.kafka import wait_for
from tests.support.pipeline import Pipeline, provider_table
from tests.support.provider import rules
from tests.support.provider.talk import Text

PAIRS = [
    (name, serving)
    for name, agent in AGENTS.items()
    for serving in [each for each in MODELS if each != agent.format][:2]
]
# An agent sends more when it knows the model, such as Codex's scripts and Claude Code's deferred tools.
USUAL_MODELS = {
    "claude": ("claude-*", "openai-responses"),
    "codex": ("gpt-*", "anthropic"),
    "gemini": ("gemini-*", "anthropic"),
}


@pytest.fixture(scope="module")
def readers():
    require_only_loopback()
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Reader(name)) for name in MODELS}


@pytest.fixture(scope="module")
def gateway(readers, kafka, tmp_path_factory):
    toml = "".join(provider_table(name, readers[name].url, name, 'api_key.env = "SCRIPTED_KEY"') for name in MODELS)
    models = {f"via-{name}": name for name in MODELS} | dict(USUAL_MODELS.values())
    toml += "[models]\n" + "".join(f'"{asked}" = "{name}/{MODELS[name]}"\n' for asked, name in models.items())
    toml += f"[gateway]\nkeep_alive = {PAUSE_SECONDS / 5}\n"
    with Pipeline(kafka, tmp_path_factory.mktemp("agents"), toml, partitions=1) as pipeline:
        services = [pipeline.start("worker"), pipeline.start("execute"), pipeline.start_gateway()]
        yield [service.ready() for service in services][-1]


@pytest.fixture
def meet(readers, gateway, tmp_path):
    """Gives a new agent, and the provider that will answer it."""

    def agent_and_reader(name, serving, model):
        agent, reader = AGENTS[name](tmp_path, gateway.url, model), readers[serving]
        reader.forget()
        reader.wants_every_signature = agent.keeps_signatures
        return agent, reader

    return agent_and_reader


def set_task(agent):
    """A prompt that leads to one file, which leads to another. Gives it, and a word that only the second file holds."""
    first, second, word = agent.project / "first.txt", agent.project / "second.txt", uuid.uuid4().hex
    first.write_text(f"{pointer_to(second)}\n")
    second.write_text(f"{word}\n")
    return pointer_to(first), word


def turns_of(reader):
    """A request with no tools is an errand of the agent's own, such as finding a title."""
    return [prompt for prompt in reader.prompts if prompt.tools]


def assert_reported(run, reader, word):
    assert (run.returncode, reader.refusals) == (0, []), run.stdout + run.stderr
    assert word in run.stdout.rpartition(REPORT)[2]


def converse(agent, reader):
    task, word = set_task(agent)
    assert_reported(agent.say(task), reader, word)
    assert [(len(rules.pair(turn)), turn.stream) for turn in turns_of(reader)] == [(0, True), (1, True), (2, True)]
    assert {prompt.model for prompt in reader.prompts} == {reader.model}

    reader.wants_every_signature = agent.saves_signatures
    assert_reported(agent.say("Say that again.", resume=True), reader, word)
    *_, report, question = turns_of(reader)[-1].turns
    assert word in "".join(part.text for part in report.all(Text))
    assert "Say that again." in "".join(part.text for part in question.all(Text))


@pytest.mark.parametrize(("name", "serving"), PAIRS)
def test_an_agent_holds_three_turns_and_resumes(meet, name, serving):
    converse(*meet(name, serving, f"via-{serving}"))


@pytest.mark.parametrize("name", USUAL_MODELS)
def test_another_provider_stands_in_for_an_agents_usual_model(meet, name):
    converse(*meet(name, USUAL_MODELS[name][1], None))


@pytest.mark.parametrize(("name", "serving"), PAIRS)
def test_an_agent_notices_a_cut_stream(meet, gateway, name, serving):
    """It must ask again, or fail. The cut comes after a tool's result, where Gemini CLI excuses a missing end."""
    agent, reader = meet(name, serving, f"via-{serving}")
    task, word = set_task(agent)

    def streams_cut():
        return gateway.metric("milena_gateway_requests_total", outcome="cut")

    reader.cuts_report, before = True, streams_cut()
    run = agent.say(task)
    # So the cut reached the agent, and it was not the executor that asked again.
    wait_for(lambda: streams_cut() == before + 1, "the gateway to count a cut stream", timeout=5)
    if agent.asks_again:
        assert [len(rules.pair(turn)) for turn in turns_of(reader)] == [0, 1, 2, 2], run.stdout + run.stderr
        assert_reported(run, reader, word)
    else:
        assert run.returncode != 0
        assert "The stream ended before the provider had finished" in run.stdout + run.stderr
