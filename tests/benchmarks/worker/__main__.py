"""The worker's benchmarks, on a local Apache Kafka: python -m tests.benchmarks.worker [NAME...]. Linux only."""

import argparse

from tests.benchmarks.worker import hard_loads, scale, speed
from tests.benchmarks.worker.harness import arena

BENCHMARKS = {
    "backlog": speed.backlog,
    "requests": speed.requests,
    "live": speed.live,
    "idle": speed.idle,
    "open-streams": scale.open_streams,
    "long-streams": scale.long_streams,
    "memory": scale.memory,
    "takeover": scale.takeover,
    "partitions": hard_loads.partitions,
    "compressed-backlog": hard_loads.compressed_backlog,
    "heavy-records": hard_loads.heavy_records,
    "quota": hard_loads.quota,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; all by default")
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()
if unknown := set(options.names) - set(BENCHMARKS):
    parser.error(f"no such benchmark: {', '.join(unknown)}")
with arena() as place:
    for name in options.names or BENCHMARKS:
        print(name, flush=True)
        BENCHMARKS[name](place, options.rounds)
