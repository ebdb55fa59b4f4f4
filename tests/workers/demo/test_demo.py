"""`milena demo`"""

import os
import re
import subprocess

import pytest

from tests.support.forked import MILENA
from tests.support.kafka import PATIENCE, consume, milena
from tests.topics.samples import flags

pytestmark = pytest.mark.kafka


def start_demo(scratch):
    """In a process group of its own, so that the test can tell whether anything is left."""
    environment = os.environ | {"TMPDIR": str(scratch), "MILENA_PREFIX": "meant-for-another-cluster", "FORCE_COLOR": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    return subprocess.Popen([*MILENA, "demo"], cwd=scratch, env=environment, start_new_session=True, **pipes)


def assert_nothing_is_left(demo, scratch):
    with pytest.raises(ProcessLookupError):
        os.killpg(demo.pid, 0)
    assert list(scratch.iterdir()) == []


def test_the_demo_shows_each_step_and_cleans_up(tmp_path):
    with start_demo(tmp_path) as demo:
        output = demo.communicate(timeout=5 * PATIENCE)[0]
    assert demo.returncode == 0, output
    assert_nothing_is_left(demo, tmp_path)

    *on_kafka, step, retry, failover, crash = re.split(r"(?m)^\d+\. ", output)
    _, request, way_back, fan_out, streams, cut, lossy, rejected, bad, metrics = on_kafka
    assert "input_schema" in request
    assert "claude-opus-5" in request
    assert '"timetable.search"' in way_back
    assert "1040" in way_back
    assert all(word in fan_out for word in ("instructions", "functionDeclarations", "toolSpec"))
    assert streams.count("llm-outcome: complete") == 2
    assert "llm-outcome: cut" in cut
    assert "request.seed (setting, advisory)" in lossy
    assert "request.messages.0.content.1 (media, material)" in rejected
    assert "invalid-json, from milena.requests" in bad
    assert 'reason="invalid-json"' in metrics
    assert step.count('"urgency": 9') == 1 and "[steps.triage]" in step
    assert re.findall(r"triage: {urgency: (\d)}", step) == ["5", "1", "2"]
    assert (retry.count("answers 503"), "HTTP 200 from first/gpt-6-sol" in retry) == (1, True)
    assert (failover.count("answers 503"), "HTTP 200 from second/claude-opus-5" in failover) == (2, True)
    assert [crash.count(words) for words in ("night train", "SIGKILL", "Prague", "21:58", "STOP")] == [1] * 5


def test_an_interrupted_demo_leaves_nothing(tmp_path):
    with start_demo(tmp_path) as demo:
        assert any("The way back" in line for line in demo.stdout)
        demo.terminate()  # Unlike Ctrl-C, this reaches neither Kafka nor the worker.
        output = demo.communicate(timeout=PATIENCE)[0]
    assert demo.returncode == 130, output
    assert "Traceback" not in output
    assert_nothing_is_left(demo, tmp_path)


def test_the_samples_can_be_sent_to_a_running_cluster(served):
    milena("demo", "--traffic-only", *flags(served))
    letters = consume(served.kafka.bootstrap_servers, served.dead_letters_topic, count=2)
    assert {letter.headers["__milena.errors.code"] for letter in letters} == {"invalid-json", "loss-denied"}
