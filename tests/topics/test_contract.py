"""Headers, loss reports and dead letters."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from milena.topics.contract import HEADERS, CallFacts, Envelope, read_envelope, require_key
from milena.topics.exceptions import ContractError
from milena.topics.reports import DeadLetter, LossReport, ReportError, original_headers


def test_every_header_is_written_and_read_back():
    envelope = Envelope(
        "end", "anthropic", ("openai-chat", "ir"), 0, 2, "modèle", False, 429, 1.5, "v1.e30=", ("a", "b"), "cut"
    )
    envelope.others = [("traceparent", b"00-ab"), ("empty", None), ("llm-future", b"\xff")]
    envelope.call = CallFacts("c1", reply_partition=3, branch="a/m", provider="a", losses=("setting", "media"))
    envelope.provider_model, envelope.provider_ms, envelope.rejected = "m", 7, "gap"
    envelope.request_id, envelope.keep_first, envelope.account = "req_1", True, b"{}"
    call = CallFacts("c1", deadline=5, priority="batch", fallbacks=("a", "b/x/y"), origin="t/0/1")
    request = Envelope("failover", to=("a/m",), call=call, execute=False, failure=b"{}")
    request.operation = "embeddings"
    assert HEADERS.issubset(dict(envelope.headers() + request.headers()))
    assert read_envelope(envelope.headers()) == envelope
    assert read_envelope(request.headers(), providers={"a", "b"}) == request


def test_the_last_of_a_repeated_header_counts_and_records_win_over_defaults():
    headers = [("llm-kind", b"request"), ("llm-kind", b"chunk"), ("llm-model", b""), ("llm-to", b"ir, anthropic,ir")]
    envelope = read_envelope(headers, defaults={"llm-model": b"m", "llm-to": b"openai-chat"})
    assert (envelope.kind, envelope.model, envelope.to) == ("chunk", "m", ("ir", "anthropic"))


@pytest.mark.parametrize(
    ("side", "headers", "kind"),
    [
        ("requests", {}, "request"),
        ("responses", {}, "response"),
        ("responses", {"llm-status": b"200"}, "response"),
        ("responses", {"llm-status": b"429"}, "error"),
        ("responses", {"llm-seq": b"0"}, "chunk"),
    ],
)
def test_a_missing_kind_follows_from_the_topic_and_the_other_headers(side, headers, kind):
    assert read_envelope(headers.items(), side).kind == kind


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [
        ("llm-format", b"secret", "unknown-format"),
        ("llm-to", b"anthropic,secret", "unknown-format"),
        ("llm-kind", b"secret", "bad-header"),
        ("llm-seq", b"-1", "bad-header"),
        ("llm-seq", b"\x00\x00\x00\x01", "bad-header"),
        ("llm-seq", b"9" * 5000, "bad-header"),
        ("llm-attempt", "\N{ARABIC-INDIC DIGIT ONE}".encode(), "bad-header"),
        ("llm-status", b"600", "bad-header"),
        ("llm-stream", b"secret", "bad-header"),
        ("llm-model", b"secret\xff", "bad-header"),
        ("llm-model", b"secret" * 1000, "bad-header"),
        ("llm-outcome", b"secret", "bad-header"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_header_is_named_and_not_quoted(name, value, code):
    with pytest.raises(ContractError, match=name) as caught:
        read_envelope([(name, value)])
    assert caught.value.code == code
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("value", [b"Wed, 21 Oct 2026 07:28:00 GMT", b"nan", b"inf", b"-3"])
def test_an_unreadable_retry_delay_does_not_cost_the_answer(value):
    assert read_envelope([("llm-retry-after", value)]).retry_after is None


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(sorted(HEADERS)), st.none() | st.binary(max_size=4))))
def test_any_headers_are_read_or_refused(headers):
    try:
        assert read_envelope(headers).others == []
    except ContractError as error:
        assert error.code in ("bad-header", "unknown-format")


def test_a_stream_needs_a_key():
    with pytest.raises(ContractError, match="stream's id"):
        require_key(b"", "chunk")


LOSS_REPORT_VERSION_1 = (
    b'{"version":1,"topic":"in","partition":2,"offset":7,"route":"default","kind":"request","source":"openai-chat",'
    b'"target":"anthropic","rejected":false,"losses":[{"path":"request.seed","code":"setting","class":"unsupported",'
    b'"severity":"advisory","detail":"d"}]}'
)
DEAD_LETTER_VERSION_1 = [
    ("traceparent", b"00-ab"),
    ("__milena.errors.version", b"1"),
    ("__milena.errors.code", b"too-large"),
    ("__milena.errors.message", b"why"),
    ("__milena.errors.topic", b"in"),
    ("__milena.errors.partition", b"2"),
    ("__milena.errors.offset", b"7"),
    ("__milena.errors.route", b"default"),
    ("__milena.errors.target", b"ir"),
    ("__milena.errors.omitted", b"true"),
]


def test_version_1_still_opens():
    report = LossReport.decode(LOSS_REPORT_VERSION_1)
    assert (report.offset, report.losses[0]["path"]) == (7, "request.seed")
    assert DeadLetter.from_headers(DEAD_LETTER_VERSION_1) == DeadLetter(
        code="too-large", message="why", topic="in", partition=2, offset=7, route="default", target="ir", omitted=True
    )


def test_a_newer_version_asks_for_an_upgrade():
    with pytest.raises(ReportError, match="upgrade"):
        LossReport.decode(b'{"version": 2, "shape": "unknown"}')
    with pytest.raises(ReportError, match="upgrade"):
        DeadLetter.from_headers([("__milena.errors.version", b"2")])


def test_a_record_that_fails_again_carries_only_its_new_cause():
    cause = msgspec.structs.replace(DeadLetter.from_headers(DEAD_LETTER_VERSION_1), target=None, omitted=False)
    headers = cause.headers(DEAD_LETTER_VERSION_1)
    assert DeadLetter.from_headers(headers) == cause
    assert original_headers(headers) == [("traceparent", b"00-ab")]
