"""Anthropic's tool runner opens each conversation by asking for a thread, which other formats cannot give."""

import pytest

from tests.support.pipeline import provider_table
from tests.workers.translator.offline_worker import OfflineWorker


@pytest.mark.parametrize(
    ("member", "headers", "letters"),
    [
        ({"thread": {"type": "create"}}, {"llm-deadline": str(2**42)}, []),
        ({"thread": {"type": "create"}}, {}, ["loss-denied"]),
        ({"container": "c"}, {"llm-deadline": str(2**42)}, ["loss-denied"]),
    ],
)
def test_the_refusal_is_no_dead_letter_if_a_caller_waits_and_will_ask_again(tmp_path, member, headers, letters):
    (tmp_path / "m.toml").write_text(provider_table("p", "http://127.0.0.1:1"))
    request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}], **member}
    headers = {"llm-kind": "request", "llm-format": "anthropic", "llm-to": "p", **headers}
    worker = OfflineWorker(tmp_path / "m.toml").send(("key", request, headers))
    (error,) = worker.answers("anthropic")
    assert (b"thread_unsupported_request" in error.value, worker.reasons) == ("thread" in member, letters)
