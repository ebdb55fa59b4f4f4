"""Shows that Faust's own `exactly_once` repeats records: python -m tests.benchmarks.worker.stock_faust"""

import contextlib
import time
from collections import Counter

from confluent_kafka import Producer

from tests.benchmarks.worker.harness import arena
from tests.support.kafka import PATIENCE, consume, wait_for

KEYS, ROUNDS = 50, 200
FAULTS = ("no fault", "SIGKILL", "a worker joins")


def trial(place, fault):
    """Each key gets the numbers from 1 to ROUNDS. Gives (key, number, the table's count) for each output record."""
    prefix = place.new_topics()
    settings = {"bootstrap.servers": place.servers, "partitioner": "murmur2_random", "enable.idempotence": True}
    producer = Producer(settings | {"log_level": 0})

    def send(numbers):
        for number in numbers:
            for key in range(KEYS):
                producer.produce(f"{prefix}.responses", b"%d" % number, b"k%d" % key)
            assert producer.flush(PATIENCE) == 0
            time.sleep(0.1)

    with place.committed(prefix) as committed, contextlib.ExitStack() as agents:
        first = agents.enter_context(place.contestant("counting_agent", prefix))
        send([1])
        wait_for(committed, "the first commit")
        send(range(2, ROUNDS // 4))
        if fault == "SIGKILL":
            first.kill()
        if fault != "no fault":
            agents.enter_context(place.contestant("counting_agent", prefix))
        send(range(ROUNDS // 4, ROUNDS + 1))
        with contextlib.suppress(AssertionError):  # after a rebalance it may never commit its last offsets
            wait_for(lambda: committed() == KEYS * ROUNDS)
    return [(record.key, *record.value.split()) for record in consume(place.servers, f"{prefix}.openai-chat.responses")]


def main():
    print(f"Stock Faust with exactly_once, {KEYS * ROUNDS:,} records, read with read_committed:")
    with arena() as place:
        for fault in FAULTS:
            seen = trial(place, fault)
            distinct = len(Counter((key, number) for key, number, _ in seen))
            print(f"  {fault:<15} repeated {len(seen) - distinct}, missing {KEYS * ROUNDS - distinct}", end=", ")
            print(f"with wrong state {sum(number != count for _, number, count in seen)}", flush=True)


if __name__ == "__main__":
    main()
