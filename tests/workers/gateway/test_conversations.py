"""Stored conversations, with no Kafka. tests/stored has them with the SDKs."""

import asyncio
import base64
import json

import pytest
from msgspec.structs import replace

from milena.ir import ErrorClass, LossError
from milena.topics import Answer
from milena.topics.contract import Envelope
from milena.topics.store import NotStored, StoreFull
from milena.workers.calls.record_errors import RecordError
from milena.workers.calls.shared_accounts import for_shared_account
from milena.workers.gateway.background.creating import BackgroundCalls
from milena.workers.gateway.conversations.items import with_distinct_ids
from milena.workers.gateway.conversations.references import forget_response
from milena.workers.gateway.exceptions import GatewayError
from tests.support.provider import WIRES
from tests.support.provider.talk import Text, Thought
from tests.workers.gateway.stored_calls import INTERACTIONS, RESPONSES, Calls

TOOLS = [{"type": "function", "name": "weather", "parameters": {"type": "object", "properties": {}}}]
UNKNOWN = "resp_" + "0" * 44
whole_and_streamed = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path)


def user(text):
    return {"role": "user", "content": text}


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


def result_for(response):
    return {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": "sunny"}


def only(items, kind):
    (item,) = [each for each in items if each["type"] == kind]
    return item


def texts(prompt):
    return [part.text for turn in prompt.turns for part in turn.all(Text)]


def refusal(action, *arguments, **body):
    with pytest.raises(GatewayError) as caught:
        action(*arguments, **body)
    return caught.value


@whole_and_streamed
@pytest.mark.parametrize("target", WIRES)
@pytest.mark.parametrize("way", ["previous id", "references", "whole items"])
def test_a_result_answers_a_stored_call_and_the_provider_gets_its_signature_back(calls, target, stream, way):
    first = calls.respond(target, input="Weather?", tools=TOOLS, stream=stream)
    earlier = {"previous id": [], "references": references(first), "whole items": first["output"]}[way]
    body = {"input": [user("Weather?"), *earlier, result_for(first)]}
    if not earlier:
        body = {"input": [result_for(first)], "previous_response_id": first["id"]}
    second = calls.respond(target, tools=TOOLS, stream=stream, **body)
    assert only(second["output"], "message")["content"][0]["text"] == "{} gave sunny"
    assert second["store"] is True
    assert second["previous_response_id"] == body.get("previous_response_id")
    assert calls.stored(second["id"]).answer == second


@whole_and_streamed
@pytest.mark.parametrize("target", [name for name in WIRES if name != INTERACTIONS])
def test_an_interaction_goes_on_from_a_stored_call(calls, target, stream):
    common = {"caller_format": INTERACTIONS, "tools": TOOLS, "stream": stream}
    first = calls.respond(target, input="Weather?", **common)
    call = calls.stored(first["id"]).answer["steps"][-1]
    result = {"type": "function_result", "call_id": call["id"], "name": "weather", "result": "sunny"}
    second = calls.respond(target, input=[result], previous_interaction_id=first["id"], **common)
    stored = calls.stored(second["id"]).answer
    assert only(stored["steps"], "model_output")["content"] == [{"type": "text", "text": "{} gave sunny"}]
    assert (stored["status"], stored["previous_interaction_id"]) == ("completed", first["id"])


def test_a_conversation_visits_other_providers_and_returns_with_its_signature(calls):
    previous = None
    for target in ("anthropic", RESPONSES, "gemini", "anthropic", RESPONSES):
        previous = calls.respond(target, input=f"To {target}.", previous_response_id=previous)["id"]
    for target, signed in (("anthropic", "anthropic-1"), (RESPONSES, "openai-responses-3")):
        thoughts = [each.text for turn in calls.providers[target].prompts[-1].turns for each in turn.all(Thought)]
        assert thoughts == [f"Thinking over {signed}."]


def test_instructions_do_not_carry_over_but_a_developers_message_does(calls):
    given = [{"role": "developer", "content": "Be kind."}, user("One.")]
    first = calls.respond("anthropic", instructions="Speak Czech.", input=given)
    calls.respond("anthropic", input="Two.", previous_response_id=first["id"])
    assert calls.providers["anthropic"].prompts[-1].system == "Be kind."


@pytest.mark.parametrize("target", ["anthropic", RESPONSES])
def test_every_event_has_the_ids_of_the_stored_response(calls, target):
    events = calls.events(target, input="Weather?", tools=TOOLS, stream=True)
    stored = calls.stored(events[0]["response"]["id"]).answer
    in_items = [event for event in events if "output_index" in event]
    assert len(in_items) > 10
    for event in in_items:
        assert (event.get("item_id") or event["item"]["id"]) == stored["output"][event["output_index"]]["id"]


def test_a_provider_that_repeats_its_ids_makes_no_collision(calls):
    answers = []
    for text in ("Same.", "Other."):
        call = calls.intercept(RESPONSES, {"input": "Hello."})
        items = [{"id": "msg_1", "type": "message", "role": "assistant", "content": each} for each in (text, text * 2)]
        whole = json.dumps({"id": "resp_1", "status": "completed", "output": items}).encode()
        answers += calls.deliver(call, [(Envelope("response"), Answer(whole))])
    call = calls.intercept(RESPONSES, {"input": references(answers[0]) + references(answers[1])})
    sent = [(item["id"], item["content"]) for item in json.loads(call.body)["input"]]
    assert sent == [("msg_1", text) for text in ("Same.", "Same.Same.", "Other.", "Other.Other.")]


@pytest.mark.parametrize(("kind", "member"), [("image_generation_call", "result"), ("reasoning", "encrypted_content")])
def test_an_item_that_comes_back_without_its_content_gets_it_from_the_store(calls, kind, member):
    item = {"id": "ig_1", "type": kind, member: "AAAA"}
    whole = json.dumps({"id": "resp_1", "status": "completed", "output": [item]}).encode()
    (first,) = calls.deliver(calls.intercept(RESPONSES, {"input": "Draw."}), [(Envelope("response"), Answer(whole))])
    again = {"input": [{"type": kind, "id": first["output"][0]["id"]}, user("Bluer.")]}
    assert json.loads(calls.intercept(RESPONSES, again).body)["input"][0] == item


def test_where_callers_share_an_account_a_turn_with_a_prompt_is_stored_and_the_next_names_it_again(calls):
    calls.config.gateway.keys.update(alice=None, bob=None)
    whole, prompt = json.dumps({"id": "resp_1", "status": "completed", "output": []}).encode(), {"id": "pmpt_1"}
    call = calls.intercept(RESPONSES, {"input": "One.", "prompt": prompt})
    (first,) = calls.deliver(call, [(Envelope("response"), Answer(whole))])
    sent = calls.intercept(RESPONSES, {"input": "Two.", "previous_response_id": first["id"]}).body
    assert (json.loads(sent)["prompt"], len(json.loads(sent)["input"])) == (prompt, 2)
    assert json.loads(for_shared_account(sent, "chat"))["store"] is False


@pytest.mark.parametrize(
    ("name", "pointer"), [(RESPONSES, "previous_response_id"), (INTERACTIONS, "previous_interaction_id")]
)
def test_where_callers_share_an_account_none_can_go_on_from_an_id_of_the_providers(calls, name, pointer):
    body = {"input": "Two.", pointer: "theirs"}
    assert json.loads(calls.intercept(name, body, name).body)[pointer] == "theirs"
    calls.config.gateway.keys.update(alice=None, bob=None)
    assert refusal(calls.intercept, name, body, name).error_class == ErrorClass.NOT_FOUND


@pytest.mark.parametrize("operation", ["chat", "count_tokens"])
@pytest.mark.parametrize(
    "pointer", [{"conversation": "c"}, {"previous_response_id": "r"}, {"input": [user("Hi"), {"id": "msg_1"}]}]
)
def test_no_request_names_what_a_shared_account_holds(operation, pointer):
    with pytest.raises(RecordError, match="several callers share"):
        for_shared_account(json.dumps({"input": "Hi"} | pointer).encode(), operation)


@pytest.mark.parametrize(
    "members",
    [
        {"background": True, "stream": True},
        {"previousInteractionId": "theirs"},
        {"input": ["Two."], "previous_interaction_id": "theirs"},
    ],
)
def test_no_interaction_is_left_to_an_account_that_callers_share(calls, members):
    def send():
        call = calls.intercept(INTERACTIONS, {"input": "Two."} | members, INTERACTIONS)
        asyncio.run(BackgroundCalls(calls.config, None)(call))

    send()
    calls.config.gateway.keys.update(alice=None, bob=None)
    assert refusal(send).error_class == ErrorClass.INVALID_REQUEST


def test_a_message_that_is_referred_to_for_each_of_its_parts_is_sent_once(calls):
    first = calls.respond("openai-chat", input="One.")
    calls.respond("openai-chat", input=[user("One."), *references(first) * 2, user("Two.")])
    said = first["output"][0]["content"][0]["text"]
    assert texts(calls.providers["openai-chat"].prompts[-1]) == ["One.", said, "Two."]


def test_what_a_client_sends_again_of_the_previous_response_is_not_doubled(calls):
    first = calls.respond("anthropic", input="Weather?", tools=TOOLS)
    call = {name: first["output"][-1][name] for name in ("type", "call_id", "name", "arguments")}
    sent = [
        calls.intercept("anthropic", {"previous_response_id": first["id"], "input": [*again, result_for(first)]}).body
        for again in ([], [references(first)[1], call])
    ]
    assert sent[0] == sent[1]
    later = [result_for(first), call, result_for(first)]  # Some providers give every call the same id.
    body = calls.intercept("anthropic", {"previous_response_id": first["id"], "input": later}).body
    assert json.loads(body)["input"][-3:] == later


def test_reasoning_that_led_to_no_item_is_not_sent_back(calls):
    call = calls.intercept(RESPONSES, {"input": "One."})
    thought = {"id": "rs_1", "type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}
    whole = json.dumps({"id": "resp_1", "status": "incomplete", "output": [thought]}).encode()
    (first,) = calls.deliver(call, [(Envelope("response"), Answer(whole))])
    sent = json.loads(calls.intercept(RESPONSES, {"input": "Two.", "previous_response_id": first["id"]}).body)
    assert [item.get("content") for item in sent["input"]] == ["One.", "Two."]


def test_items_that_share_an_id_are_listed_under_distinct_ones():
    listed = with_distinct_ids([user(text) | {"id": "msg_1"} for text in "abc"], UNKNOWN)
    assert (listed[0]["id"], len({item["id"] for item in listed})) == ("msg_1", 3)


def test_a_stored_response_has_its_time_though_its_provider_tells_none(calls):
    assert calls.respond("anthropic", input="Hi.")["created_at"] > 0


def by_reference(calls, turns):
    history, responses = [], []
    for number in range(turns):
        history.append(user(f"Turn {number}."))
        responses.append(calls.respond("anthropic", input=history))
        history += references(responses[-1])
    return history, responses


def test_reads_do_not_grow_with_the_conversation(calls):
    history, responses = by_reference(calls, 30)
    for body, reads in (({"input": [*history, user("Last.")]}, 2), ({"previous_response_id": responses[-1]["id"]}, 1)):
        calls.store.uses.clear()
        calls.respond("anthropic", **{"input": "Last."} | body)
        assert calls.store.uses["get"] == reads
        assert len(calls.providers["anthropic"].prompts[-1].turns) == 61


def test_a_deleted_responses_items_are_gone_though_a_later_turn_has_its_copy(calls):
    history, (first, _, third) = by_reference(calls, 3)
    asyncio.run(forget_response(calls.store, first["id"]))
    for given in (references(first), history):
        assert first["id"][5:] in str(refusal(calls.respond, "anthropic", input=given))
    calls.respond("anthropic", input=[*history[3:], user("Without it.")])
    calls.respond("anthropic", input="Go on.", previous_response_id=third["id"])
    assert texts(calls.providers["anthropic"].prompts[-1])[0] == "Turn 0."


def test_references_cannot_make_a_request_grow_past_the_limit(calls):
    calls.providers["openai-chat"].says = "long " * 2_000
    given = [each for _ in range(2) for each in references(calls.respond("openai-chat", input="Hello."))]
    calls.config = replace(calls.config, limits=replace(calls.config.limits, record_bytes=15_000))
    assert refusal(calls.intercept, "anthropic", {"input": given}).error_class is ErrorClass.TOO_LARGE


@pytest.mark.parametrize("unknown", [UNKNOWN, "resp_of_openai", "../x", 7])
def test_an_unknown_id_is_refused_in_the_apis_words(calls, unknown):
    error = refusal(calls.respond, "anthropic", input="Hello.", previous_response_id=unknown)
    assert (error.error_class, error.members["code"]) == (ErrorClass.NOT_FOUND, "previous_response_not_found")
    assert refusal(calls.respond, "anthropic", input=[{"id": unknown}]).members == {"param": "input"}


@whole_and_streamed
def test_with_store_false_a_turn_reads_and_writes_nothing_else(calls, stream):
    first = calls.respond("anthropic", input="One.")
    calls.store.uses.clear()
    second = calls.respond("anthropic", input="Two.", previous_response_id=first["id"], store=False, stream=stream)
    assert (second["store"], second["previous_response_id"]) == (False, first["id"])
    assert calls.store.uses == {"get": 1}


@pytest.mark.parametrize(
    ("target", "body"),
    [
        (RESPONSES, {"input": "Hi.", "previous_response_id": "resp_" + "a" * 50}),
        (RESPONSES, {"prompt": {"id": "pmpt_1", "variables": {"city": "Brno"}}}),
        (RESPONSES, {"input": "Hi.", "conversation": "conv_1", "store": True}),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_" + "1" * 50}], "store": False}),
        (INTERACTIONS, {"input": "Hi.", "previous_interaction_id": "v1_of_google"}),
    ],
)
def test_state_that_a_provider_of_the_callers_format_holds_is_left_to_it(calls, target, body):
    call = calls.intercept(target, body, target)
    assert (call.body, call.filters) == (json.dumps({"model": "m"} | body).encode(), [])


@pytest.mark.parametrize("has_store", [False, True])
@pytest.mark.parametrize(("own", "more"), [(INTERACTIONS, {}), (RESPONSES, {"conversation": "conv_1"})])
def test_a_background_stream_that_is_not_stored_is_left_to_a_provider_of_its_format(tmp_path, has_store, own, more):
    calls, body = Calls(tmp_path, has_store), {"input": "Hi.", "background": True, "stream": True} | more
    background = BackgroundCalls(calls.config, None)
    call = calls.intercept(own, body, own)
    asyncio.run(background(call))
    assert json.loads(call.body) == {"model": "m"} | body
    for call in (calls.intercept("anthropic", body, own), calls.intercept(own, body | {"stream": False}, own)):
        assert refusal(asyncio.run, background(call)).members == {"param": "background"}


def test_an_agent_gets_the_history_of_a_turn_that_google_did_not_answer(calls):
    first = calls.respond("anthropic", caller_format=INTERACTIONS, input="One.")
    body = {"previous_interaction_id": first["id"], "agent": "research", "input": "Two."}
    sent = json.loads(calls.intercept(INTERACTIONS, body, INTERACTIONS).body)
    assert "previous_interaction_id" not in sent
    assert [step["type"] for step in sent["input"]] == ["user_input", "thought", "model_output", "user_input"]


def test_a_cache_comparison_names_the_providers_own_response(calls):
    first = calls.respond(RESPONSES, input="One.")
    body = {"input": "Two.", "store": False, "prompt_cache_options": {"comparison_response_id": first["id"]}}
    sent = json.loads(calls.intercept(RESPONSES, body).body)["prompt_cache_options"]
    assert sent == {"comparison_response_id": calls.stored(first["id"]).provider_id}


def test_google_continues_a_decoding_from_its_own_id(calls):
    call = calls.intercept(INTERACTIONS, {"input": "Hi."}, INTERACTIONS)
    whole = b'{"id": "v1_own", "status": "requires_continuation", "continuation_token": "t", "steps": []}'
    (first,) = calls.deliver(call, [(Envelope("response"), Answer(whole, provider=INTERACTIONS))])
    body = {"previous_interaction_id": first["id"], "continuation_token": "t"}
    sent = json.loads(calls.intercept(INTERACTIONS, body, INTERACTIONS).body)
    assert sent == {"model": "m", "previous_interaction_id": "v1_own", "continuation_token": "t"}


@pytest.mark.parametrize(("model", "include"), [("gpt-5", ["reasoning.encrypted_content"]), ("gpt-4o", None)])
def test_only_a_model_that_reasons_is_asked_for_its_encrypted_reasoning(calls, model, include):
    assert json.loads(calls.intercept(RESPONSES, {"input": "Hi."}, model=model).body).get("include") == include


@pytest.mark.parametrize("breaks", ["cut", "error"])
@pytest.mark.parametrize("caller_format", [RESPONSES, INTERACTIONS])
def test_a_broken_stream_is_stored_as_failed_before_its_error_goes_out(calls, caller_format, breaks):
    calls.providers["anthropic"].breaks = breaks
    call = calls.intercept("anthropic", {"input": "Hi.", "stream": True}, caller_format)
    records = calls.records(call)
    error_at = next(at for at, (_, answer) in enumerate(records) if b'type":"error"' in answer.data)
    opening = calls.deliver(call, records[: error_at + 1])[0]
    assert calls.stored((opening.get("response") or opening["interaction"])["id"]).answer["status"] == "failed"


@pytest.mark.parametrize(
    ("error", "status"), [(None, "cancelled"), (GatewayError("Late.", ErrorClass.TIMEOUT), "failed")]
)
def test_a_stream_that_is_given_up_is_stored_with_its_finished_items(calls, error, status):
    call = calls.intercept("anthropic", {"input": "Hi.", "stream": True})
    opening = calls.deliver(call, calls.records(call)[:-5])[0]
    asyncio.run(call.filters[0].close(error))
    stored = calls.stored(opening["response"]["id"]).answer
    assert (stored["status"], [item["type"] for item in stored["output"]]) == (status, ["reasoning"])


@whole_and_streamed
@pytest.mark.parametrize("caller_format", [RESPONSES, INTERACTIONS])
def test_a_full_store_refuses_before_the_call_or_else_in_a_way_that_no_sdk_retries(calls, caller_format, stream):
    body = {"input": "Hi.", "stream": stream}
    call = calls.intercept("anthropic", body, caller_format)
    calls.store.failure = StoreFull("It is full.")
    assert refusal(calls.deliver, call, calls.records(call)).status == 424
    with pytest.raises(StoreFull):
        calls.intercept("anthropic", body, caller_format)
    assert calls.respond("anthropic", caller_format=caller_format, store=False, **body)["status"] == "completed"


@pytest.mark.parametrize("target", WIRES)
def test_any_provider_compacts_and_reads_the_summary_later(calls, target):
    first = calls.respond(target, input="Weather?", tools=TOOLS)
    body = {"previous_response_id": first["id"], "input": [result_for(first)], "tools": TOOLS}
    compacted = calls.respond(target, path="/v1/responses/compact", **body)
    assert [item["type"] for item in compacted["output"]] == ["message", "compaction"]
    calls.respond(target, input=[*compacted["output"], user("And?")], store=False)
    asked, summary, last = texts(calls.providers[target].prompts[-1])
    assert (asked, last) == ("Weather?", "And?")
    assert summary.endswith("{} gave sunny")


@pytest.mark.parametrize("kept", [slice(None), slice(-1, None)], ids=["all items", "the last alone"])
def test_a_system_message_comes_through_two_compactions_once(calls, kept):
    history = [{"role": "system", "content": "Be kind."}]
    for text in ("One.", "Two."):
        history = calls.respond("anthropic", path="/v1/responses/compact", input=[*history, user(text)])["output"][kept]
    calls.respond("anthropic", input=[*history, user("And?")])
    assert calls.providers["anthropic"].prompts[-1].system == "Be kind."


def test_half_a_summary_is_no_compaction(calls):
    call = calls.intercept("anthropic", {"input": "Hi."}, path="/v1/responses/compact")
    ((envelope, answer),) = calls.records(call)
    cut = json.dumps(answer.json() | {"status": "incomplete"}).encode()
    assert "no whole summary" in str(refusal(calls.deliver, call, [(envelope, Answer(cut))]))


@whole_and_streamed
def test_with_no_store_no_answer_claims_to_be_stored(tmp_path, stream):
    assert Calls(tmp_path, False).respond("anthropic", input="Hi.", store=True, stream=stream)["store"] is False


@pytest.mark.parametrize(
    "body",
    [
        {"input": "Hi.", "previous_response_id": UNKNOWN},
        {"input": [user("Hi."), {"type": "item_reference", "id": "msg_1"}]},
        {"input": "Hi.", "previous_interaction_id": "v1_a", "caller_format": INTERACTIONS},
    ],
)
def test_with_no_store_a_refusal_says_how_to_get_one(tmp_path, body):
    with pytest.raises(LossError, match=r"\[store\]"):
        Calls(tmp_path, False).respond("anthropic", **body)


SUMMARY_OF_VERSION_1 = "milena-summary:1:eyJ0ZXh0IjoiSXQgcmFpbmVkLiIsImluc3RydWN0aW9ucyI6W119"
TURN_OF_VERSION_1 = (
    "bWlsZW5hLXR1cm46MQootS/9IMh9AwDCBxcYoKcZA2QfbLGwtApZLjvZRvF6Q9sc+P+GrWgTRaWuU75WtAlkTAbG9+QeZHzvIatFlRikvpNA"
    "VLMwnumwMwG+K+1C30dumlRAxriuJavfgEHSVONHmeEqDXrILAUAUUmy6gCP8O9orjAmaAI="
)


def test_what_version_1_stored_opens_and_a_later_version_is_refused(calls):
    with pytest.raises(NotStored):
        calls.stored(UNKNOWN)
    asyncio.run(calls.store.put("responses", UNKNOWN, base64.b64decode(TURN_OF_VERSION_1)))
    summary = {"type": "compaction", "encrypted_content": SUMMARY_OF_VERSION_1}
    calls.respond("openai-chat", input=[summary], previous_response_id=UNKNOWN)
    asked, answered, shortened = texts(calls.providers["openai-chat"].prompts[-1])
    assert (asked, answered, shortened[-10:]) == ("Hi.", "Hello.", "It rained.")
    later = summary | {"encrypted_content": "milena-summary:2:SXQgcmFpbmVkLg=="}
    assert "later release" in str(refusal(calls.respond, "openai-chat", input=[later]))
    asyncio.run(calls.store.put("responses", UNKNOWN, b"milena-turn:2\n"))
    assert "later release" in str(refusal(calls.stored, UNKNOWN))
