"""The file job at scale: peak memory, two cores against one, and the same bytes twice.

python -m tests.benchmarks.files          # everything; writes 4 GB to the temporary folder
python -m tests.benchmarks.files cores    # about six minutes, and needs a quiet machine
python -m tests.benchmarks.files memory-log memory-batch memory-array
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

MB = 1_000_000
COMMAND = [sys.executable, "-m", "milena.workers", "translate", "--to", "anthropic", "--model", "claude-sonnet-4-5"]
SENTENCE = "The night tram leaves the depot at a quarter past, crosses the river twice and waits at the square. "
SCHEMA = {"type": "object", "properties": {"stop": {"type": "string"}, "limit": {"type": "integer"}}}


def exchange(number):
    """An agent's turn of 1 to 8 tool calls so far. Every fourth answer is a stream of 40 chunks."""
    messages = [{"role": "system", "content": SENTENCE * 5}, {"role": "user", "content": f"{number}: {SENTENCE}"}]
    for step in range(1 + number % 8):
        call = {"id": f"call_{step}", "type": "function", "function": {"name": "f0", "arguments": '{"stop":"Anděl"}'}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": SENTENCE * 3})
    tools = [
        {"type": "function", "function": {"name": f"f{n}", "description": SENTENCE, "parameters": SCHEMA}}
        for n in range(4)
    ]
    request = {"model": "gpt-4.1", "max_tokens": 500, "seed": 7, "messages": messages, "tools": tools}
    line = {"id": f"run/{number}", "format": "openai-chat", "request": request}
    head = {"id": f"chatcmpl-{number}", "created": 1, "model": "gpt-4.1"}
    if number % 4:
        choice = {"index": 0, "message": {"role": "assistant", "content": SENTENCE * 2}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 900, "completion_tokens": 50, "total_tokens": 950}
        return line | {"response": head | {"object": "chat.completion", "choices": [choice], "usage": usage}}
    choices = [{"index": 0, "delta": {"content": f"{word} "}} for word in (SENTENCE * 2).split()[:39]]
    choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    return line | {"chunks": [*(head | {"object": "chat.completion.chunk", "choices": [c]} for c in choices), "[DONE]"]}


def write_log(path, size, as_array=False):
    count = 0
    with path.open("w") as file:
        file.write("[" * as_array)
        while size > 0:
            size -= file.write("," * (as_array and count > 0) + json.dumps(exchange(count)) + "\n" * (not as_array))
            count += 1
        file.write("]" * as_array)
    return count


def run(*arguments):
    """Seconds, CPU seconds, and the peak resident MB of the largest process. A parent's figures cover its children."""
    started = time.perf_counter()
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, f"milena exited with {process.returncode}"
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MB
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak


def memory(folder, options, *, as_batch=False, as_array=False):
    log, peaks = folder / "log", []
    layout = ("--as", "batch", "-o", folder / "batch.json") if as_batch else ()
    for size in (100 * MB, 1000 * MB):
        write_log(log, size, as_array)
        peaks.append(run("-j", 2, *layout, log)[2])
    small, large = peaks
    route = f"{'one-line JSON array' if as_array else 'JSON Lines'} to a {'batch' if as_batch else 'log'}"
    print(f"peak memory, {route}: {small:.0f} MB at 100 MB, {large:.0f} MB at 1 GB, ratio {large / small:.2f}")
    return large < 300 and large / small < 1.2


def run_twice_at_once(folder, log):
    """Two virtual cores may be one real one, so two cores do not always hold twice the work."""
    with ThreadPoolExecutor() as pool:
        return max(pool.map(lambda name: run("-j", 1, "-o", folder / name, log)[0], ("a.jsonl", "b.jsonl")))


def cores(folder, options):
    log, out = folder / "log", folder / "out.jsonl"
    count = write_log(log, options.megabytes * MB)
    runs, side_by_side, digests = {1: [], 2: []}, [], set()
    for jobs in (1, 2) * options.rounds:
        for earlier in folder.glob("*.jsonl"):
            earlier.unlink()  # or the run would be charged for deleting a file of this size
        runs[jobs].append(run("-j", jobs, "-o", out, log))
        with out.open("rb") as file:
            digests.add(hashlib.file_digest(file, "sha256").digest())
        if jobs == 2:
            side_by_side.append(run_twice_at_once(folder, log))
    seconds = {jobs: statistics.median(wall for wall, _, _ in runs[jobs]) for jobs in runs}
    for jobs, wall in seconds.items():
        cpu = statistics.median(cpu for _, cpu, _ in runs[jobs])
        speed = f"{options.megabytes / wall:.1f} MB/s, {count / wall:,.0f} exchanges/s"
        print(f"--jobs {jobs}: {wall:.1f} s ({cpu:.1f} s of CPU), {speed}")
    rounds = ", ".join(f"{one[0] / two[0]:.2f}" for one, two in zip(runs[1], runs[2], strict=True))
    print(f"two cores against one: {seconds[1] / seconds[2]:.2f} times as fast (by round: {rounds})")
    limit = 2 * seconds[1] / statistics.median(side_by_side)
    print(f"the machine's limit, two separate runs at once: {limit:.2f} times as fast")
    print(f"{2 * options.rounds} runs gave {'the same' if len(digests) == 1 else 'DIFFERENT'} bytes")
    return len(digests) == 1


def main():
    parts = {
        "memory-log": memory,
        "memory-batch": partial(memory, as_batch=True),
        "memory-array": partial(memory, as_array=True),
        "cores": cores,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[*parts, "all"], default="all")
    parser.add_argument("--megabytes", type=int, default=1000, help="size of the log for cores")
    parser.add_argument("--rounds", type=int, default=5, help="runs with each number of cores; the median counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = [
            part(Path(folder), options)
            for name, part in parts.items()
            if name in options.parts or "all" in options.parts
        ]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
