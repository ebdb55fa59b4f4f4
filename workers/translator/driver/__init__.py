"""Runs a Faust app exactly once, in batches. It takes the place of Faust's own consumer and producer.

    faust_app.py     the Faust app, with the driver plugged in
    driver.py        starts and stops a task for each partition number that this worker owns
    membership.py    learns from the consumer group which numbers those are
    task.py          one task: recover, then fetch, hand to the agent and commit, for ever
    input_batch.py   what a task hands to the agent
    outbox.py        what a task will write in its next transaction
    faust_table.py   the Faust table, with its changelog written inside those transactions
    watchdog.py      measures lag, and notices a task that is stuck
    preflight.py     waits for the cluster before the worker joins its group

All contact with Faust's private parts is in this package. Kafka's protocol is in milena.topics.kafka.internals.
docs/driver.md says why Faust's own `exactly_once` is not used.
"""
