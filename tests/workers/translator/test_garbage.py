"""A worker seldom collects garbage, so a reference cycle would keep thousands of records in memory."""

import gc

import pytest

from tests.workers.translator.offline_worker import OfflineWorker
from tests.workers.translator.traffic import anthropic_message, anthropic_stream, chat_request, stream_records

OUT = {"llm-format": "openai-chat", "llm-to": "anthropic"}
BACK = {"llm-format": "anthropic", "llm-to": "openai-chat"}
RECORDS = {
    "request": ("requests", lambda key: [(key, chat_request(), OUT)]),
    "two targets": ("requests", lambda key: [(key, chat_request(), OUT | {"llm-to": "anthropic,gemini"})]),
    "bad request": ("requests", lambda key: [(key, {"messages": 7}, OUT)]),
    "rejected request": ("requests", lambda key: [(key, chat_request(n=2), OUT)]),
    "answer": ("responses", lambda key: [(key, anthropic_message(), BACK)]),
    "bad answer": ("responses", lambda key: [(key, {"content": 7}, BACK)]),
    "stream": ("responses", lambda key: stream_records(key, anthropic_stream(key, ["a", "b"]), BACK)),
}


@pytest.mark.parametrize("kind", RECORDS)
def test_records_leave_no_reference_cycles(kind):
    side, records_of = RECORDS[kind]
    worker = OfflineWorker(topic=f"milena.{side}").send(*records_of("first"))
    records = [record for number in range(200) for record in records_of(f"call-{number}")]
    gc.freeze()  # or a collection would search all that earlier tests have left
    gc.disable()
    try:
        worker.send(*records)
        assert gc.collect() < 200
    finally:
        gc.enable()
