"""Shows that Faust's own `exactly_once` repeats records: python -m tests.benchmarks.worker.stock_faust"""

import time
from collections import Counter

from tests.benchmarks.worker.harness import arena
from tests.support.kafka import consume, wait_for

KEYS, ROUNDS = 50, 100


def main():
    with arena() as place:
        prefix = place.new_topics()
        output = f"{prefix}.openai-chat.responses"

        def send(rounds):
            for number in rounds:
                place.send(prefix, [(f"k{key}", b"%d" % (number + 1), {}) for key in range(KEYS)])
                time.sleep(0.05)

        with place.committed(prefix) as committed:
            with place.contestant("counting_agent", prefix):
                send(range(1))
                wait_for(committed, "the first commit")
                send(range(1, ROUNDS // 2))
            # Leaving the block sent SIGKILL.
            with place.contestant("counting_agent", prefix):
                send(range(ROUNDS // 2, ROUNDS))
                wait_for(lambda: committed() == KEYS * ROUNDS, "the last commit")
        seen = [(record.key, *record.value.split()) for record in consume(place.servers, output)]

    copies = Counter((key, number) for key, number, _ in seen)
    print(f"Stock Faust with exactly_once, {KEYS * ROUNDS} records, one SIGKILL, read with read_committed:")
    print(f"  repeated {len(seen) - len(copies)}, lost {KEYS * ROUNDS - len(copies)}", end=", ")
    print(f"with wrong state {sum(number != count for _, number, count in seen)}")


if __name__ == "__main__":
    main()
