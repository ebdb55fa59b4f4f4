"""On real Kafka: a piece of an answer never passes for the whole, and a whole answer is not lost."""

import pytest

from tests.support.kafka import milena, wait_for
from tests.workers.translator.outputs import by_key, heard
from tests.workers.translator.process import make_topics
from tests.workers.translator.site import TO_CHAT, text_stream
from tests.workers.translator.traffic import (
    anthropic_message,
    anthropic_stream,
    bedrock_stream,
    chat_stream,
    stream_records,
    words,
)

FROM_CHAT = TO_CHAT | {"llm-format": "openai-chat"}


def unnumbered(key, *pieces, headers=FROM_CHAT):
    """In Chat, whose chunks do not show which is the first."""
    return stream_records(key, chat_stream(key, pieces or ["Do NOT ", "delete the database."]), headers, numbered=False)


def answers_to(site, key, partition):
    """All that the worker makes of what has been sent, which is known once a later stream has come through."""
    last = f"after {key}"
    site.send("responses", text_stream(last, 1), partition=partition)
    site.read("openai-chat.responses", until=lambda seen: last in by_key(seen))
    return heard(by_key(site.read("openai-chat.responses"))[key])


def test_the_tail_of_a_stream_that_timed_out_is_no_answer_however_much_passes_between(site):
    with site.worker("--idle-timeout", 1):
        site.send("responses", unnumbered("s")[:2], partition=0)
        site.streams(1)
        others = [(f"other {number}", anthropic_message(), TO_CHAT | {"llm-to": "ir"}) for number in range(5001)]
        site.send("responses", [*others, *unnumbered("s")[2:]], partition=0)
        assert answers_to(site, "s", 0) == [("timeout", "Do NOT ")]


def test_a_replay_sends_a_whole_stream_back_but_not_the_tail_of_one(site):
    head, tail = unnumbered("s")[:2], unnumbered("s")[2:]
    refused = unnumbered("whole", "Keep ", "it.", headers={"llm-format": "openai-chat"})
    with site.worker() as worker:
        site.send("responses", [*head, ("s", b"{", head[0][2]), *tail, *refused], partition=0)
        wait_for(lambda: len(by_key(site.read("dead-letters"))["whole"]) == len(refused))
        worker.stop()
    # As once the failed stream has been forgotten.
    site.send("changelog", [(site.topic("responses") + "\0hs", None, {})], partition=0)
    flags = ["-b", site.servers, "--prefix", site.prefix, "-H", "llm-to=openai-chat"]
    run = milena("dead-letters", "replay", *flags, "--code", "chunk-after-end", "--code", "no-target", check=False)
    with site.worker():
        assert answers_to(site, "s", 0) == [("error", "Do NOT ")]
        assert answers_to(site, "whole", 0) == [("complete", "Keep it.")]
    assert run.returncode == 1 and "the chunks before it are not being replayed" in run.stderr


@pytest.mark.parametrize("running", [True, False], ids=["under a worker", "with a backlog"])
def test_streams_that_added_partitions_split_are_not_complete_and_new_streams_are(site, running):
    tails = {"to an old partition": 1, "to a new partition": 4}
    with site.worker() as worker:
        worker.await_ready()
        if not running:
            worker.stop()
        site.send("responses", [record for key in tails for record in unnumbered(key)[:2]], partition=0)
        site.widen("changelog", 6)
        site.widen("responses", 6)
        for key, partition in tails.items():
            site.send("responses", [*unnumbered(key)[2:], *unnumbered(f"new {key}", "Whole.")], partition=partition)
        with worker if running else site.worker(name="later"):
            ends = site.read("openai-chat.responses", until=lambda seen: sum(not one.value for one in seen) == 4)
    outcomes = {record.key.decode(): record.headers["llm-outcome"] for record in ends if not record.value}
    assert outcomes == dict.fromkeys(tails, "gap") | {f"new {key}": "complete" for key in tails}


def test_an_open_stream_ends_on_the_topic_that_it_began_on(site):
    records = text_stream("open", 5)
    with site.worker() as worker:
        site.send("responses", records[:4])
        wait_for(lambda: worker.metric("milena_streams_open") == 1)
        worker.stop()
    toml = f"routes.default.targets.openai-chat.responses = '{site.topic('elsewhere')}'"
    (site.folder / "moved.toml").write_text(toml)
    make_topics(site.servers, site.prefix, config=site.folder / "moved.toml")
    with site.worker(toml=toml) as worker:
        site.send("responses", [*records[4:], *text_stream("new", 1)])
        wait_for(lambda: worker.metric("milena_streams_total") == 2)
    assert list(site.streams(1, "elsewhere")) == ["new"]
    assert heard(site.streams(1)["open"]) == [("complete", "".join(words("open", 5)))]


def test_answers_that_begin_with_the_same_bytes_are_kept_apart_across_a_restart(site):
    def bedrock(*pieces):
        return stream_records("s", bedrock_stream(pieces), TO_CHAT | {"llm-format": "bedrock"})

    retry = bedrock("No, ", "do not ", "send money.")
    with site.worker() as worker:
        site.send("responses", [*bedrock("Yes, ", "you may ", "pay it.")[:3], retry[0]], partition=0)
        wait_for(lambda: worker.metric("milena_records_total", outcome="duplicate"))
        worker.stop()
    with site.worker():
        site.send("responses", [*retry[1:], *bedrock("Anything ", "else?")], partition=0)
        assert answers_to(site, "s", 0) == [
            ("cut", "Yes, you may "),
            ("complete", "No, do not send money."),
            ("complete", "Anything else?"),
        ]


def test_keep_alives_do_not_end_a_stream(site):
    chunks = [value for chunk in anthropic_stream("s", ["Still ", "here."]) for value in (b"", b" ", b": ping", chunk)]
    site.send("responses", stream_records("s", chunks, {"llm-to": "openai-chat"}))
    with site.worker():
        assert heard(site.streams(1)["s"]) == [("complete", "Still here.")]
    assert site.read("dead-letters") == []
