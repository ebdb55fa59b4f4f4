"""A folder of exports becomes a table, people select from it with their own tools, and translate what they chose."""

import sys
from pathlib import Path

import pandas
import pytest

from tests.workers.exchanges import logs
from tests.workers.exchanges.test_origins import MEMBERS, span
from tests.workers.files.support import chat_request, chat_response, exchange, load, milena, save, translate


def test_a_file_of_unknown_records_gets_one_message():
    rows = [{"sold": number, f"shop_{'abcdefg'[number % 7]}": 1} for number in range(138)]
    files = save("a.jsonl", *rows), save("b.jsonl", rows)
    *messages, more_a, more_b, totals, _ = translate("anthropic", *files).err.splitlines()
    assert [message.partition(": found")[0] for message in messages] == [
        f"{file}:1: rejected (unknown-envelope): this is not a kind of record that Milena reads" for file in files
    ]
    assert [more_a, more_b] == [f"137 more records rejected (unknown-envelope) like {file}:1" for file in files]
    assert "276 rejected" in totals
    assert milena("inspect", *files).out.count(b"unknown-envelope") == 2


def test_many_unknown_files_hide_no_other_cause():
    files = [save(f"{number}.jsonl", {"sold": 1}) for number in range(210)]
    Path("z.jsonl").write_text('{"request": \n')
    assert b"invalid-json" in milena("inspect", *files, "z.jsonl").out


def test_a_table_of_calls_always_has_the_columns_to_choose_by():
    """Where there is no column `user`, DuckDB takes the name for its own function, and matches nothing in silence."""
    import pyarrow.parquet

    translate("openai-chat", save("plain.jsonl", exchange()), "-o", "plain.parquet")
    translate("openai-chat", save("spans.jsonl", logs.otlp(span())), "-o", "spans.parquet")
    plain, spans = map(pyarrow.parquet.read_schema, ("plain.parquet", "spans.parquet"))
    assert [plain.field(name) for name in MEMBERS] == [spans.field(name) for name in MEMBERS]
    assert translate("openai-chat", "plain.parquet").out == translate("openai-chat", "plain.jsonl").out


def test_flags_that_pandas_made_numbers_are_flags():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}]
    lines = [
        {"format": "openai-chat", "training": True, "request": {"messages": turns}},
        {"format": "gemini", "model": "m", "stream": True, "request": {"contents": [{"parts": [{"text": "Hi"}]}]}},
    ]
    pandas.read_json(save("log.jsonl", *lines), lines=True).to_json("chosen.jsonl", orient="records", lines=True)
    translate("openai-chat", "chosen.jsonl", "--as", "fine-tuning", "-o", "examples.jsonl")
    assert load("examples.jsonl") == [{"messages": turns}]
    translate("openai-chat", "chosen.jsonl", "-o", "out.jsonl")
    assert load("out.jsonl")[1]["request"]["stream"] is True


def test_members_that_a_table_holds_as_json_text_are_values_again():
    facts = {"not_saved": ["tool_choice"], "scores": {"helpful": 1}}
    line = {"request": chat_request(), "response": chat_response(), **facts}
    translate("openai-chat", save("log.jsonl", line), "-o", "calls.parquet")
    pandas.read_parquet("calls.parquet").to_json("chosen.jsonl", orient="records", lines=True, date_format="iso")
    translate("openai-chat", "chosen.jsonl", "-o", "out.jsonl")
    (written,) = load("out.jsonl")
    assert {name: written[name] for name in facts} == facts
    assert "earlier_losses" not in written


def night(hours, *options):
    Path("spans.jsonl").unlink(missing_ok=True)
    spans = save("spans.jsonl", *[logs.otlp(span(hour + 1, hour)) for hour in hours])
    return translate("openai-chat", spans, "-o", "out/", *options)


def test_a_folder_takes_a_since_that_moves_on():
    assert "2 written" in night([0, 1, 2], "--since", "2027-01-02T13:00").err
    assert "1 written" in night([1, 2, 3], "--since", "2027-01-02T14:00").err
    assert [line["time"][11:13] for part in sorted(Path("out").glob("part-*")) for line in load(part)] == [
        "13",
        "14",
        "15",
    ]


@pytest.mark.parametrize("options", [(), ("--since", "2027-01-02T12:00")])
def test_a_folder_refuses_a_since_that_moves_back(options):
    night([0, 1], "--since", "2027-01-02T13:00")
    assert "has passed over the calls before 2027-01-02T13:00" in night([0, 1], *options).err


def test_a_folder_with_no_parts_takes_an_earlier_since():
    night([0], "--since", "2027-01-02T13:00")
    assert "1 written" in translate("openai-chat", "spans.jsonl", "-o", "out/").err


def test_a_missing_extra_names_the_file_that_needs_it(monkeypatch):
    translate("openai-chat", save("log.jsonl", exchange()), "-o", "calls.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "calls.parquet: reading " in translate("anthropic", "log.jsonl", "calls.parquet").err
