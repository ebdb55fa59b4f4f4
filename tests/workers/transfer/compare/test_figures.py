"""What `milena compare` makes of a run's output."""

import gzip
import json
import stat

import pytest

from milena.workers.transfer.compare.intervals import difference_interval, interval
from milena.workers.transfer.run_output import Answer, Totals
from tests.support.provider import WIRES
from tests.workers.files.support import milena
from tests.workers.transfer.compare.lines import answer, call, compare, failure, raw, write_output
from tests.workers.transfer.compare.shop import OPTIONS

FIND, TRACK = ("find_order", '{"order": 1, "with_items": true}'), ("track_parcel", '{"order": 1}')


@pytest.fixture
def report(tmp_path):
    return lambda *calls, **options: compare(write_output(tmp_path / "out.jsonl", calls, **options))


@pytest.fixture
def figures(report):
    return lambda *calls, **options: report(*calls, **options)["targets"]["new"]


@pytest.mark.parametrize(
    ("parts", "same_tools", "same_arguments", "valid"),
    [
        ([TRACK, "I will look.", FIND], 1, 1, 1),
        ([("find_order", '{"with_items":true,"order":1.0}'), TRACK], 1, 1, 1),
        ([("find_order", '{"order": 1, "with_items": 1}'), TRACK], 1, 0, 0),
        ([("find_order", '{"order": 2, "with_items": true}'), TRACK], 1, 0, 1),
        ([("find_order", TRACK[1]), ("track_parcel", FIND[1])], 1, 0, 1),
        ([("find_order", '{"order": 1'), TRACK], 1, 0, 0),
        ([FIND, TRACK, TRACK], 0, 0, 1),
        ([FIND, ("made_up", "{}")], 0, 0, 0),
        (["I cannot look."], 0, 0, None),
    ],
)
def test_tool_calls_are_compared_as_values_in_any_order(figures, parts, same_tools, same_arguments, valid):
    got = figures(call(answer(FIND, TRACK), answer(*parts)))
    assert (got["same_tools"], got["same_arguments"], got["valid_arguments"]) == (same_tools, same_arguments, valid)


@pytest.mark.parametrize("format", WIRES)
def test_every_format_gives_the_same_figures(figures, format):
    news = [answer(TRACK, FIND), answer(("find_order", '{"order": "one"}')), answer("The", finish="length")]
    got = figures(*(call(answer(FIND, TRACK), new, format=format) for new in news))
    assert (got["same_arguments"], got["valid_arguments"], got["cut"], got["failed"]) == (1 / 3, 1 / 2, 1, 0)


def test_the_two_shares_are_of_answered_calls_whose_logged_answer_called_a_tool(figures):
    got = figures(
        call(answer(FIND), answer(FIND)),
        call(answer(FIND), answer(finish="content_filter")),
        call(answer(FIND), failure()),
        call(answer(FIND), Answer()),
        call(answer("Hello."), answer(FIND)),
        call(failure(), answer(FIND)),
        call(None, answer()),
    )
    counts = {"calls": 6, "failed": 1, "refused": 1, "empty": 1, "not_made": 1, "same_without_tools": 0}
    assert {name: got[name] for name in counts} == counts
    assert (got["shares"]["same_tools"]["count"], got["shares"]["same_tools"]["of"]) == (1, 2)


def test_structured_answers_are_checked_against_their_schema(figures):
    logged = '{"team": "a", "urgent": true}'
    texts = ['{"urgent":true,"team":"a"}', '{"team": "b", "urgent": true}', '{"team": "a"}', f"```json\n{logged}\n```"]
    got = figures(*(call(answer(logged), answer(text), **OPTIONS[1]) for text in texts))
    assert (got["valid_structure"], got["same_structure"]) == (2 / 4, 1 / 4)
    assert [got["outcomes"][name] for name in ("same", "differs", "broke")] == [1, 1, 2]


@pytest.mark.parametrize(
    ("schema", "fits"),
    [
        ({"$ref": "urn:elsewhere:order"}, None),
        ({"type": "no such type"}, None),
        ({"type": "OBJECT", "properties": {"order": {"type": "STRING", "nullable": True}}}, 1),
    ],
)
def test_a_schema_that_cannot_be_used_leaves_the_fit_unknown(figures, schema, fits):
    tools = [{"type": "function", "function": {"name": "find_order", "parameters": schema}}]
    assert figures(call(None, answer(("find_order", '{"order": null}')), tools=tools))["valid_arguments"] == fits


def test_intervals_are_the_published_ones():
    assert interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert difference_interval(0, 0, 38) == pytest.approx((-0.049, 0.049), abs=1e-4)


@pytest.mark.parametrize(
    ("same", "text", "different", "failed", "verdict"),
    [
        (34, 0, 0, 0, "unclear"),
        (35, 0, 0, 0, "move"),
        (39, 0, 0, 1, "unclear"),
        (0, 40, 0, 0, "unjudged"),
        (30, 0, 10, 0, "differs"),
        (30, 0, 0, 10, "stay"),
    ],
)
def test_a_verdict_claims_no_more_than_the_sample_shows(figures, same, text, different, failed, verdict):
    calls = [call(answer(FIND), answer(FIND))] * same + [call(answer("Yes."), answer("No."))] * text
    calls += [call(answer(FIND), answer(TRACK))] * different + [call(answer(FIND), failure())] * failed
    assert figures(*calls)["verdict"] == verdict


def test_calls_that_a_cap_left_out_are_not_taken_to_move(figures):
    calls = [call(answer(FIND), answer(FIND))] * 40 + [call(answer(FIND), Answer())] * 8
    assert (figures(*calls)["not_made"], figures(*calls)["verdict"]) == (8, "unclear")


@pytest.mark.parametrize("new", [answer("Other."), answer(TRACK), failure()])
def test_no_verdict_rests_on_the_few_calls_that_a_cap_let_through(figures, new):
    calls = [call(answer("Text."), new)] * 40
    assert figures(*calls)["verdict"] != "unclear"
    assert figures(*calls, *[call(answer("Text."), Answer())] * 400)["verdict"] == "unclear"


def test_nothing_is_projected_from_the_calls_that_a_cap_let_through(report):
    cheap, dear = call(answer("a", cost=1), answer("a", cost=1)), call(answer("a", cost=90), Answer(), system="Other.")
    got = report(cheap, dear, log_totals=Totals(calls=2, priced=2, cost_dollars=91))
    assert got["logged"]["projected"]["cost_dollars"] == 91
    assert set(got["targets"]["new"]["projected"].values()) == {None}


def test_the_whole_logs_cost_is_the_sum_of_its_workloads(report):
    same, dearer = (
        call(answer("a", cost=1), answer("a", cost=1)),
        call(answer("a", cost=1), answer("a", cost=9), system="B."),
    )
    same.group_totals = Totals(calls=90, priced=90, cost_dollars=90)
    dearer.group_totals = Totals(calls=10, priced=10, cost_dollars=10)
    got = report(same, dearer, log_totals=Totals(calls=100, priced=100, cost_dollars=100))
    assert got["targets"]["new"]["projected"]["cost_dollars"] == 90 + 90
    with_others = report(same, log_totals=Totals(calls=100, priced=100, cost_dollars=500))
    assert with_others["targets"]["new"]["projected"]["cost_dollars"] == 500


def test_a_large_workload_does_not_hide_a_small_one(report):
    got = report(*[call(answer(FIND), answer(FIND))] * 120, *[call(answer(FIND), failure(), system="Other.")] * 4)
    assert [group["targets"]["new"]["verdict"] for group in got["groups"]] == ["move", "stay"]
    assert got["targets"]["new"]["verdict"] == "partly"


def test_a_fault_that_the_log_has_too_is_counted_but_breaks_nothing(figures):
    got = figures(call(answer("Once", finish="length"), answer("Upon", finish="length")))
    assert (got["cut"], got["outcomes"]["broke"], got["outcomes"]["unchecked"]) == (1, 0, 1)


def test_a_request_that_was_invalid_in_the_log_too_breaks_nothing(figures):
    def invalid():
        return Answer(status=400, response=raw({"error": {"message": "No.", "type": "invalid_request_error"}}))

    got = figures(call(invalid(), invalid()), call(invalid(), failure()), call(failure(), invalid()))
    assert (got["failed"], got["outcomes"]["broke"]) == (3, 2)


@pytest.mark.parametrize(("x", "same"), [(1, 1), (2, 0)])
def test_calls_of_built_in_tools_are_compared(figures, x, same):
    def click(x, call_id):
        item = {"type": "computer_call", "id": call_id, "call_id": call_id, "action": {"type": "click", "x": x, "y": 1}}
        body = {"id": "r", "object": "response", "status": "completed", "model": "m", "output": [item]}
        return Answer(status=200, response=raw(body))

    line = call(click(1, "a"), click(x, "b"))
    line.format, line.request = "openai-responses", raw({"model": "m", "input": "Go.", "tools": [{"type": "computer"}]})
    got = figures(line)
    assert (got["same_tools"], got["same_arguments"], got["empty"]) == (1, same, 0)


def test_a_spoken_answer_and_a_call_that_awaits_approval_are_not_empty(figures):
    message = {"role": "assistant", "content": None, "audio": {"id": "a", "data": "AA==", "transcript": "Hello."}}
    spoken = Answer(status=200, response=raw({"choices": [{"message": message, "finish_reason": "stop"}]}))
    item = {"type": "mcp_approval_request", "id": "a", "server_label": "s", "name": "find", "arguments": "{}"}
    asking = Answer(status=200, response=raw({"object": "response", "status": "completed", "output": [item]}))
    line = call(asking, asking)
    line.format, line.request = "openai-responses", raw({"model": "m", "input": "Go."})
    got = figures(call(spoken, spoken), line)
    assert (got["empty"], got["failed"], got["same_tools"]) == (0, 0, 1)


def test_workloads_that_divide_a_group_divide_its_calls(report):
    calls = [call(answer(FIND), answer(FIND), system=system) for system in ["Be brief."] * 3 + ["Be kind."]]
    for each in calls:
        each.group = "one"
    assert [group["log_calls"] for group in report(*calls)["groups"]] == [3, 1]


def test_unknown_costs_are_null_and_like_calls_are_compared(report):
    got = report(
        call(answer("a", cost=4), answer("a", cost=1)),
        call(answer("a", cost=100), answer("a", cost=None)),
        call(answer("a", cost=100), failure()),
        call(answer("a", cost=None), answer("a", cost=50)),
    )
    new = got["targets"]["new"]
    assert new["cost_dollars"] is got["logged"]["cost_dollars"] is new["projected"]["cost_dollars"] is None
    assert new["like_calls"] == {"calls": 1, "cost_dollars": 1, "logged_cost_dollars": 4, "cost_ratio": 0.25}


def test_a_target_that_only_fails_has_no_cost(figures):
    got = figures(call(answer("a"), failure()))
    assert got["cost_dollars"] is got["projected"]["cost_dollars"] is got["median_ms"] is got["same_tools"] is None


def test_the_projection_follows_the_logs_own_total_or_else_the_mean(report):
    calls = [call(answer("a", cost=4), answer("a", cost=1)), call(answer("a", cost=4), failure())]
    priced = report(*calls, log_totals=Totals(calls=100, priced=100, cost_dollars=1000))
    assert priced["logged"]["projected"]["cost_dollars"] == 1000
    assert priced["targets"]["new"]["projected"] == {
        "cost_dollars": 250,
        "input_tokens": 1000,
        "output_tokens": 500,
        "total_ms": 10_000,
    }
    assert report(*calls, log_totals=Totals(calls=100))["targets"]["new"]["projected"]["cost_dollars"] == 100


def test_calls_that_failed_in_the_log_do_not_make_the_target_look_dearer(report):
    calls = [call(answer("a", cost=4), answer("a", cost=3)), call(failure(), answer("a", cost=3))]
    got = report(*calls, log_totals=Totals(calls=100, priced=100, cost_dollars=200))
    assert [side["projected"]["cost_dollars"] for side in (got["logged"], got["targets"]["new"])] == [200, 150]


def test_prompts_that_differ_in_dates_are_one_workload(report):
    dates = ["2027-01-02T09:15:00Z", "2027-02-03T23:59:01Z"]
    days = ["Monday, January 4, 2027, 9:05 AM", "Friday, May 21st, 2027, 11:30 PM"]
    systems = [*(f"It is {now}. Help." for now in dates), *(f"Today is {day}." for day in days), "Team 1.", "Team 2."]
    got = report(*(call(None, answer("a"), system=system) for system in systems))
    assert [group["calls"] for group in got["groups"]] == [2, 2, 1, 1]


def test_prompts_that_all_differ_are_put_together(report):
    openings = ["You are the assistant of a bicycle shop. The user is", "You translate the letters that are written by"]
    calls = [call(None, answer("a"), system=f"{opening} {name}.") for opening in openings for name in "ABCDEFGHIJ"]
    got = report(*calls, log_totals=Totals(calls=1000))
    assert [(group["name"], group["log_calls"]) for group in got["groups"]] == [
        (f"10 system prompts that begin: {opening}", 500) for opening in openings
    ]


def test_a_log_with_no_answers_or_tools_still_shows_faults_and_cost(tmp_path):
    embedding = call(None, Answer(status=200, response=raw({"data": []}), cost_dollars=0.5))
    embedding.operation = "embeddings"
    calls = [call(None, answer("a"), tools=None), call(None, failure(), tools=None), embedding]
    output = write_output(tmp_path / "out.jsonl", calls)
    got = compare(output)
    assert (got["targets"]["new"]["failed"], got["targets"]["new"]["cost_dollars"]) == (1, 0.51)
    assert got["logged"]["cost_dollars"] is None
    assert b"The log holds no answers" in milena("compare", output, "--html", tmp_path / "page.html").out


def test_the_logs_text_stays_text_and_private(tmp_path):
    text = "</script><img src=x>\x1b[2J\x9b[bold]{{ 7 * 7 }}"
    output = write_output(tmp_path / "out.jsonl", [call(answer(text), failure(text), system=text, prompt=text)])
    output.chmod(0o600)
    printed = milena("compare", output, "--html", tmp_path / "page.html").out.decode()
    page = (tmp_path / "page.html").read_text()
    assert "[bold]" in printed and not set(printed + page) & {"\x1b", "\x9b"}
    assert "<img" not in page and page.count("</script>") == 2 and "This page holds prompts" in page
    assert stat.S_IMODE((tmp_path / "page.html").stat().st_mode) == 0o600


def test_a_file_as_users_save_it_gives_the_same_figures(tmp_path):
    output = write_output(tmp_path / "out.jsonl", [call(answer(FIND), answer(FIND))] * 2)
    saved = tmp_path / "saved.jsonl.gz"
    saved.write_bytes(gzip.compress(b"\xef\xbb\xbf" + output.read_bytes().replace(b"\n", b"\r\n\r\n")))
    assert compare(saved) == compare(output)


def test_bad_input_is_refused_with_its_place(tmp_path):
    output = write_output(tmp_path / "out.jsonl", [call(None, answer("a"))])
    good = output.read_bytes()
    other_run = write_output(output, [call(None, answer("a"))] * 2).read_bytes()
    for data, message in [
        (b"", "holds no calls"),
        (good + good[:50], "out.jsonl:2: "),
        (good + other_run, "out.jsonl:2: this line is from another run"),
        (json.dumps({"messages": []}).encode(), "out.jsonl:1: not a line from `milena run`"),
    ]:
        output.write_bytes(data)
        done = milena("compare", output)
        assert done.status == 2 and message in done.err
    assert "also an input" in milena("compare", output, "--html", output).err


def test_a_request_that_cannot_be_read_is_named(tmp_path):
    calls = [call(answer("Yes."), answer("Yes.")), call(answer("Yes."), answer("Yes."), messages=[{"role": "User."}])]
    output = write_output(tmp_path / "out.jsonl", calls)
    got = compare(output)
    assert (got["unreadable_lines"], got["targets"]["new"]["outcomes"]["unchecked"]) == ([2], 1)
    assert b"the request cannot be read: line 2." in milena("compare", output).out
