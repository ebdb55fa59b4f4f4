"""Writes the dashboards. Edit the panels in the file of each, then run `python deploy/grafana/generate.py [FOLDER]`."""

import sys
from pathlib import Path

from fidelity_panels import FIDELITY
from operations_panels import OPERATIONS
from panels import build
from pipeline_panels import PIPELINE

# The series in which a dashboard's variables find their values. Each is exported before any traffic.
OF_WORKERS = '__name__="milena_records_total"'
OF_ALL_SERVICES = '__name__=~"milena_records_total|milena_attempts_total|milena_gateway_requests_total"'


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "dashboards"
    for name, description, rows, services in (
        ("operations", "Whether the workers are up, keeping pace and committing.", OPERATIONS, OF_WORKERS),
        ("fidelity", "What translation loses, between which formats, and since when.", FIDELITY, OF_WORKERS),
        ("pipeline", "Calls from end to end, by provider: errors, time, tokens and cost.", PIPELINE, OF_ALL_SERVICES),
    ):
        (folder / f"{name}.json").write_text(build(name, description, rows, services))


if __name__ == "__main__":
    main()
