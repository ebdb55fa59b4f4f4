import json
from pathlib import Path

from tests.workers.files.support import (
    CLAUDE,
    IMAGE_BY_ID,
    batch_line,
    chat_chunks,
    chat_request,
    exchange,
    milena,
    save,
    translate,
    user,
)

PROMPT = "a private prompt"


def folder():
    redacted = {"call_type": "completion", "model_parameters": {}, "messages": [user("redacted-by-litellm")]}
    save("logs/a.jsonl", *(batch_line(name, chat_request(PROMPT, seed=7)) for name in "abcd"))
    with_file = chat_request(messages=[user([{"type": "text", "text": PROMPT}, IMAGE_BY_ID])], model="o3")
    embedding = redacted | {"call_type": "embedding"}
    save("logs/b.jsonl", exchange(request=with_file), redacted, exchange(chunks=chat_chunks()[:2]), embedding)
    return "logs"


def test_without_a_target_it_lists_the_contents():
    report = json.loads(milena("inspect", "--json", folder()).out)
    assert report["envelopes"] == {"openai-batch": 4, "log": 2}
    assert (report["formats"], report["models"]) == ({"openai-chat": 6}, {"gpt-4.1": 5, "o3": 1})
    (rejection,) = report["rejections"]
    assert (rejection["code"], rejection["samples"]) == ("not-replayable", [{"file": "logs/b.jsonl", "line": 2}])
    assert report["losses"] == []
    assert [note["records"] for note in report["source_notes"]] == [1]


def test_with_a_target_it_foretells_the_run_and_writes_nothing():
    options = ("--model", CLAUDE, "--as", "batch", folder())
    run = milena("inspect", "--to", "anthropic", "--json", *options)
    report = json.loads(run.out)
    assert (run.status, [path.name for path in Path().iterdir()]) == (0, ["logs"])
    losses = {loss["code"]: loss for loss in report["losses"]}
    assert (losses["media"]["severity"], losses["setting"]["records"]) == ("material", 4)
    assert [(sample["line"], sample["path"]) for sample in losses["setting"]["samples"]] == [
        (n, "request.seed") for n in (1, 2, 3)
    ]
    assert report["allow_loss"] == ["media"]
    assert [report[count] for count in ("read", "written", "rejected", "skipped")] == [8, 4, 2, 2]
    assert (
        "8 read = 4 written (4 with losses) + 2 rejected + 2 skipped"
        in translate("anthropic", "-o", "b.json", *options).err
    )


def test_the_tables_name_codes_and_places_but_no_prompt():
    tables = milena("inspect", "--to", "anthropic", folder()).out.decode()
    for expected in ("openai-batch", "request.seed", "logs/a.jsonl:1, 2, 3", "not-replayable", "--allow-loss media"):
        assert expected in tables
    assert PROMPT not in tables
