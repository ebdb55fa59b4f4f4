"""Each test runs a process of its own, because configuring logs changes the whole interpreter."""

import json
import subprocess
import sys
import textwrap

import pytest

SECRET = "sk-SECRET-1234"
PRELUDE = f"""
import asyncio, collections, logging, threading, warnings
from milena.workers.monitoring.logs import at, configure_logging
configure_logging("debug", names=["milena.requests"])
ours, theirs = logging.getLogger("milena.workers.test"), logging.getLogger("aiokafka.consumer")
secret = {SECRET!r}
def fail(): raise ValueError(secret)
"""


def logged(code):
    stderr = subprocess.run([sys.executable, "-c", PRELUDE + textwrap.dedent(code)], capture_output=True).stderr
    assert stderr.isascii()
    return [json.loads(line) for line in stderr.splitlines()]


def test_a_line_names_its_record():
    [line] = logged('ours.warning("dead letter", extra=at("milena.requests", 3, 41, reason="invalid-json"))')
    assert line.pop("time").endswith("+00:00")
    assert line == {
        "level": "warning",
        "logger": "milena.workers.test",
        "message": "dead letter",
        "topic": "milena.requests",
        "partition": 3,
        "offset": 41,
        "reason": "invalid-json",
    }


@pytest.mark.parametrize(
    "code",
    [
        'theirs.error("cannot send %r", secret.encode())',
        'theirs.error("bad password %s", secret)',
        'theirs.error("record %s", {"key": secret})',
        'theirs.error("records %s", [("header", secret)])',
        'theirs.error("count %d %d", secret)',
        'theirs.error(f"cannot send {secret.encode()!r}")',
        'theirs.error(f"cannot send Record(key={secret})")',
        'theirs.error("failed", extra={"data": secret})',
        "theirs.error(ValueError(secret))",
        'ours.error("failed", extra={"error": OSError(2, secret, secret), "value": secret.encode()})',
        'try: fail()\nexcept ValueError: ours.exception("failed")',
        "try: fail()\nexcept ValueError as error: raise KeyError(secret) from error",
        "threading.Thread(target=fail).start()",
        "warnings.warn(secret)",
        "class Doomed:\n    def __del__(self): fail()\nDoomed()",
        "async def task(): fail()\nasync def main(): asyncio.ensure_future(task()); await asyncio.sleep(0)\n"
        "asyncio.run(main())",
        "async def main(): asyncio.get_running_loop().call_soon(int, secret); await asyncio.sleep(0)\n"
        "asyncio.run(main())",
    ],
)
def test_a_failure_is_logged_without_its_data(code):
    lines = logged(code)
    assert lines
    assert "SECRET" not in json.dumps(lines)


def test_an_exception_keeps_its_class_and_place():
    [line] = logged("fail()")
    assert line["error"] == "ValueError"
    assert line["stack"][-1].endswith(" fail")


def test_a_library_line_keeps_what_is_safe():
    [line] = logged("""
        partition = collections.namedtuple("TopicPartition", "topic partition")("milena.responses", 2)
        theirs.warning("%s, %s on node %d: %r", "milena.requests", {partition}, 1, ConnectionRefusedError(111, "x"))
    """)
    assert line["message"].startswith("milena.requests, ['milena.responses[2]'] on node 1: ConnectionRefusedError: ")


def test_no_level_turns_on_the_libraries_debugging():
    lines = logged('theirs.setLevel("DEBUG"); theirs.debug(secret); theirs.info(secret); ours.debug("shown")')
    assert [line["message"] for line in lines] == ["shown"]


def test_control_characters_stay_text():
    [line] = logged(r'ours.info("x", extra={"topic": "a\n\x1b[2J\x9b\ud800"})')
    assert line["topic"] == "a\n\x1b[2J\x9b\ud800"


def test_a_flood_of_one_kind_is_bounded_and_counted_and_hides_no_other_kind():
    lines = logged("""
        from milena.workers.monitoring.logs import LimitedLog
        now = 0
        limited = LimitedLog(ours, clock=lambda: now)
        for number in range(500):
            limited.warning("failed", "common", {"number": number})
        limited.warning("failed", "rare", {"number": -1})
        now = 61
        limited.warning("failed", "common", {"number": 500})
    """)
    assert [line["number"] for line in lines] == [*range(10), -1, 500]
    assert [line.get("skipped") for line in lines[-3:]] == [None, None, 490]
