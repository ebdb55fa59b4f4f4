"""A batching, transactional driver for Faust. All contact with the internals of Faust and aiokafka is in this package.

docs/driver.md says how it works, and why Faust's own `exactly_once` is not used.
"""

from milena.workers.driver.cluster import Partition
from milena.workers.driver.faust_app import TransactionalApp
from milena.workers.driver.lane import Batch
from milena.workers.driver.outbox import Destinations, Outbox, Sink, record_size
from milena.workers.driver.records import Garbled, Headers, Record

__all__ = [
    "Batch",
    "Destinations",
    "Garbled",
    "Headers",
    "Outbox",
    "Partition",
    "Record",
    "Sink",
    "TransactionalApp",
    "record_size",
]
