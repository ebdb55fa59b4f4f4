"""Stored conversations, with the official SDKs at their default settings."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.kafka import wait_for
from tests.support.provider.server import GREETING
from tests.support.provider.talk import Text

CLAUDE, GEMINI, CHAT, OPENAI = "via-anthropic", "via-gemini", "via-openai-chat", "via-openai-responses"
TOOLS = [{"type": "function", "name": "weather", "parameters": {"type": "object", "properties": {}}}]
REPORT = "{} gave sunny"


def last_texts(deployment, name):
    return [part.text for turn in deployment.providers[name].prompts[-1].turns for part in turn.all(Text)]


def result_for(response):
    return {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "sunny"}


def references(response):
    return [{"type": "item_reference", "id": item.id} for item in response.output]


def is_not_found(action, *arguments, **members):
    with pytest.raises(Exception, match="not found") as caught:
        action(*arguments, **members)
    return caught.value.status_code == 404 and "model_not_found" not in str(caught.value)


def test_conversations_go_on_across_a_killed_gateway_and_with_another_provider(deployment):
    with deployment.openai().responses.stream(model=CLAUDE, input="Weather?", tools=TOOLS) as stream:
        response = stream.get_final_response()
    events = list(deployment.google().interactions.create(model=CLAUDE, input="Rain?", tools=TOOLS, stream=True))
    deployment.kill(deployment.gateways[0])

    responses, interactions = deployment.openai(1).responses, deployment.google(1).interactions
    assert [item.id for item in responses.retrieve(response.id).output] == [item.id for item in response.output]
    second = responses.create(model=CLAUDE, previous_response_id=response.id, input=[result_for(response)], tools=TOOLS)
    assert (second.output_text, second.previous_response_id) == (REPORT, response.id)
    assert responses.retrieve(second.id) == second
    responses.create(model=GEMINI, previous_response_id=second.id, input="Thanks.")
    assert last_texts(deployment, "gemini") == ["Weather?", "Let me look.", REPORT, "Thanks."]

    first = interactions.get(events[-1].interaction.id)
    result = {"type": "function_result", "call_id": first.steps[-1].id, "name": "weather", "result": "sunny"}
    second = interactions.create(model=CLAUDE, previous_interaction_id=first.id, input=[result], tools=TOOLS)
    assert (first.status, second.output_text) == ("requires_action", REPORT)
    stored = interactions.get(second.id, include_input=True)
    assert [step.type for step in stored.input] == ["function_result"]
    assert (stored.steps, stored.output_text) == ([*stored.input, *second.steps], REPORT)
    assert list(interactions.get(second.id, stream=True))[-1].interaction.id == second.id
    interactions.create(model=CHAT, previous_interaction_id=second.id, input="Thanks.")
    assert last_texts(deployment, "openai-chat") == ["Rain?", "Let me look.", REPORT, "Thanks."]


@pytest.mark.parametrize("model", [GEMINI, OPENAI])
def test_items_are_replayed_by_their_ids_alone(deployment, model):
    history = [{"role": "user", "content": "Weather?"}]
    *_, ending = deployment.openai().responses.create(model=model, input=history, tools=TOOLS, stream=True)
    history += [*references(ending.response), result_for(ending.response)]
    assert deployment.openai(1).responses.create(model=model, input=history, tools=TOOLS).output_text == REPORT


def test_input_items_come_in_pages(deployment):
    responses = deployment.openai().responses
    first = responses.create(model=CHAT, input=[{"role": "user", "content": str(number)} for number in range(24)])
    second = responses.create(model=CHAT, input="Last.", previous_response_id=first.id)
    expected = [*map(str, range(24)), GREETING, "Last."]
    newest = responses.input_items.list(second.id)
    assert (len(newest.data), newest.has_more) == (20, True)
    assert [item.content[0].text for item in newest] == expected[::-1]
    assert [item.content[0].text for item in responses.input_items.list(second.id, order="asc", limit=7)] == expected
    with pytest.raises(openai.BadRequestError, match="from 1 to 100"):
        responses.input_items.list(second.id, limit=101)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The SDK's type for the output has no user's message.
def test_a_stored_conversation_is_counted_and_compacted(deployment):
    responses = deployment.openai().responses
    first = responses.create(model=CLAUDE, input="Tell me all about the long rivers of Bohemia.")
    alone = responses.input_tokens.count(model=CLAUDE, input="More.")
    with_history = responses.input_tokens.count(model=CLAUDE, input="More.", previous_response_id=first.id)
    assert with_history.input_tokens > alone.input_tokens

    deployment.providers["anthropic"].says = "We spoke of the Vltava."
    compacted = responses.compact(model=CLAUDE, previous_response_id=first.id)
    assert (compacted.object, compacted.usage.output_tokens) == ("response.compaction", 45)
    deployment.openai(1).responses.create(model=CHAT, input=[*compacted.output, {"role": "user", "content": "More."}])
    said = " ".join(last_texts(deployment, "openai-chat"))
    assert ("Bohemia" in said, "Vltava" in said, GREETING in said) == (True, True, False)


def test_only_its_caller_finds_a_stored_thing_and_only_until_it_is_deleted(deployment):
    responses, interactions = deployment.openai().responses, deployment.google().interactions
    response, interaction = (each.create(model=CLAUDE, input="One.") for each in (responses, interactions))
    later = responses.create(model=CLAUDE, input="Two.", previous_response_id=response.id)

    def assert_nothing_is_found(caller):
        theirs, their_interactions = deployment.openai(1, caller).responses, deployment.google(1, caller).interactions
        for action in (theirs.retrieve, theirs.input_items.list, theirs.delete):
            assert is_not_found(action, response.id)
        for action in (theirs.create, theirs.compact, theirs.input_tokens.count):
            for model in (CLAUDE, OPENAI):
                assert is_not_found(action, model=model, input="Two.", previous_response_id=response.id)
                assert is_not_found(action, model=model, input=references(response))
        for action in (their_interactions.get, their_interactions.delete):
            assert is_not_found(action, interaction.id)
        assert is_not_found(their_interactions.create, model=CLAUDE, input="?", previous_interaction_id=interaction.id)

    assert_nothing_is_found("bob")
    responses.delete(response.id)
    interactions.delete(interaction.id)
    assert_nothing_is_found("alice")
    assert sum(len(provider.prompts) for provider in deployment.providers.values()) == 3
    responses.create(model=CLAUDE, input="Three.", previous_response_id=later.id)
    assert last_texts(deployment, "anthropic")[::2] == ["One.", "Two.", "Three."]


def test_a_provider_that_several_callers_share_keeps_no_copy_for_another_to_name(deployment, monkeypatch):
    responses, provider, sent = deployment.openai().responses, deployment.providers["openai-responses"], []
    serve = provider.serve
    monkeypatch.setattr(provider, "serve", lambda incoming: sent.append(json.loads(incoming.body)) or serve(incoming))
    first = responses.create(model=OPENAI, input="Weather?", tools=TOOLS, store=True)
    second = responses.create(model=OPENAI, previous_response_id=first.id, input=[result_for(first)], tools=TOOLS)
    assert (second.output_text, responses.retrieve(second.id).store) == (REPORT, True)
    deployment.openai().chat.completions.create(model=OPENAI, messages=[{"role": "user", "content": "Hi"}], store=True)
    assert [body["store"] for body in sent] == [False] * 3


def test_nobody_can_name_what_a_shared_provider_holds(deployment):
    responses, provider = deployment.openai().responses, deployment.providers["openai-responses"]
    asked = len(provider.prompts)
    with pytest.raises(openai.PermissionDeniedError, match="`conversation` cannot go to a provider's account"):
        responses.create(model=OPENAI, input="And?", conversation="conv_1")
    assert is_not_found(responses.create, model=OPENAI, input="And?", previous_response_id="resp_of_the_provider")
    assert len(provider.prompts) == asked


def test_store_false_leaves_nothing(deployment):
    before = deployment.place.contents().keys()
    response = deployment.openai().responses.create(model=CLAUDE, input="Secret.", store=False)
    deployment.google().interactions.create(model=CLAUDE, input="Secret.", store=False)
    assert deployment.place.contents().keys() <= before
    assert is_not_found(deployment.openai().responses.retrieve, response.id)


def test_a_stream_that_its_caller_leaves_is_stored_as_cancelled(deployment):
    responses = deployment.openai().responses

    def stored_status():
        try:
            return responses.retrieve(response_id).status
        except openai.NotFoundError:
            return None

    with deployment.providers["openai-chat"].holding(after_chunks=2):
        with responses.create(model=CHAT, input="Hello.", stream=True) as stream:
            response_id = next(stream).response.id
        wait_for(stored_status, "the stream to be stored")
    assert stored_status() == "cancelled"


def test_a_store_that_goes_away_costs_no_second_bill_and_no_other_call(deployment):
    if deployment.place.server:
        pytest.skip("Other tests share the object store.")
    provider, folder = deployment.providers["anthropic"], deployment.place.folder
    responses, interactions = deployment.openai().responses, deployment.google().interactions
    with ThreadPoolExecutor() as pool:
        with provider.holding():
            calls = [pool.submit(each.create, model=CLAUDE, input="Hello.") for each in (responses, interactions)]
            calls.append(pool.submit(lambda: list(responses.create(model=CLAUDE, input="Hello.", stream=True))))
            provider.wait_until_held(3)
            away = folder.rename(folder.with_name("away"))
        try:
            assert ["could not be stored" in str(call.exception()) for call in calls] == [True] * 3
            with pytest.raises(openai.InternalServerError, match="503"):
                deployment.openai().with_options(max_retries=0).responses.create(model=CLAUDE, input="Hello.")
            assert len(provider.prompts) == 3
            assert responses.create(model=CLAUDE, input="Hello.", store=False).output_text == GREETING
        finally:
            away.rename(folder)
