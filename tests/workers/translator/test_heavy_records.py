"""A record that goes by way of a helper process comes out just as it would have in the worker."""

import pytest

from milena.workers.translator import partition
from tests.workers.translator.offline_worker import OfflineWorker
from tests.workers.translator.test_any_records import mangled_traffic
from tests.workers.translator.traffic import anthropic_stream, chat_request, stream_records


@pytest.mark.parametrize("restarting", [False, True])
@pytest.mark.uncompiled
@pytest.mark.parametrize("seed", range(5))
def test_it_makes_no_difference_which_records_are_heavy(seed, restarting, monkeypatch):
    def results(worker):
        by_key = {topic: sorted(found, key=lambda record: record.key or b"") for topic, found in worker.written.items()}
        return by_key, worker.outcomes, worker.states.open_streams

    records = mangled_traffic(seed)
    expected = results(OfflineWorker().send(*records))
    monkeypatch.setattr(partition, "is_heavy", lambda record: record.offset % 3 == 0)
    monkeypatch.setattr(partition, "LIGHT_BYTES", 0)
    worker = OfflineWorker().send(*records, restarting=restarting)
    assert worker.heavy_records and results(worker) == expected
    worker.fall_silent(8 * 24 * 3600)
    assert (worker.load, worker.stored) == ((0, 0), {})


def test_a_record_is_heavy_by_its_bytes_or_by_its_values():
    def heavy(value):
        headers = {"llm-format": "openai-chat", "llm-to": "anthropic"}
        return OfflineWorker(topic="milena.requests").send(("k", value, headers)).heavy_records

    many = chat_request() | {"messages": [{"role": "user", "content": "a"}] * 6000}
    assert [heavy(chat_request("x" * 500_000)), heavy(chat_request("x" * 2_000_000)), heavy(many)] == [0, 1, 1]


def test_a_stream_keeps_its_content_through_a_heavy_chunk():
    pieces = ["before ", "x" * 2_000_000, " after"]
    headers = {"llm-format": "anthropic", "llm-to": "openai-responses"}
    worker = OfflineWorker().send(*stream_records("s", anthropic_stream("s", pieces), headers), restarting=True)
    assert worker.answers("openai-responses")[-2].json["response"]["output"][0]["content"][0]["text"] == "".join(pieces)
    assert (worker.heavy_records, list(worker.stored)) == (1, [b"hs"])
