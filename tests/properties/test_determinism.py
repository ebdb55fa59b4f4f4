"""The same input gives the same bytes in every process, and is left as it was."""

import copy
import hashlib
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

from tests.properties.running import bodies, run_stream, streams, translate, translator
from tests.properties.traffic import exchanges
from tests.support.provider import WIRES


def digest_of_every_route():
    digest = hashlib.sha256()
    for source, target in product(WIRES, (*WIRES, "ir")):
        route, traffic = translator(source, target), exchanges(source, 15)
        before = copy.deepcopy(traffic)
        for exchange, kind in bodies(traffic):
            result = translate(route, exchange, kind)
            digest.update(repr((result.data, result.losses, result.context and result.context.encode())).encode())
        for exchange in streams(traffic):
            digest.update(repr(run_stream(route, exchange.chunks)).encode())
        assert traffic == before
    return digest.hexdigest()


def test_a_process_that_orders_its_sets_differently_writes_the_same_bytes():
    command = [sys.executable, "-m", "tests.properties.test_determinism"]
    root, environment = Path(__file__).parents[2], os.environ | {"PYTHONHASHSEED": "1"}
    assert subprocess.check_output(command, cwd=root, env=environment, text=True).strip() == digest_of_every_route()


if __name__ == "__main__":
    print(digest_of_every_route())
