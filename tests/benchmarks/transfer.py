"""`milena send`, `tail` and `run` beside `translate` on the same log: python -m tests.benchmarks.transfer. Linux only.

Each figure is the command's own CPU time. The workers, the executor and the broker are left out.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from aiohttp import web

from milena.topics.broker import LocalKafka
from tests.benchmarks.files import MB, run, write_log
from tests.support.pipeline import Pipeline, Scripted, provider_table
from tests.workers.translator.traffic import anthropic_message

MILENA = [sys.executable, "-m", "milena.workers"]


async def answer(call):
    return web.json_response(anthropic_message("The night tram waits at the square."))


def cpu_seconds(*arguments):
    return run(*arguments, command=MILENA)[1]


def measure(kafka, provider_url, size):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        log, out = folder / "log.jsonl", folder / "out.jsonl"
        lines = write_log(log, size)
        with Pipeline(kafka, folder, provider_table("p", provider_url, "anthropic")) as pipeline:
            pipeline.start_all("worker", "execute")
            seconds = {
                "translate": cpu_seconds("translate", "--to", "anthropic", "-j", 1, "-o", out, log),
                "send": cpu_seconds("send", *pipeline.flags, "--to", "anthropic", "--wait", log),
                "tail": cpu_seconds("tail", *pipeline.flags, "--format", "anthropic", "-o", out),
                "run": cpu_seconds("run", *pipeline.flags, "--to", "p", "-o", folder / "answers.jsonl", log),
            }
    figures = [f"{name} {each:.2f} s ({each / seconds['translate']:.1f})" for name, each in seconds.items()]
    print(f"{lines:6} lines, and times translate:", ", ".join(figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=50, help="size of the larger log")
    size = parser.parse_args().megabytes * MB
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalKafka(Path(folder), heap_mb=1024) as kafka,
        Scripted(answer) as provider,
    ):
        for each in (1, size):
            measure(kafka, provider.url, each)


if __name__ == "__main__":
    main()
