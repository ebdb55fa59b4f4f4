"""What a worker and its helper process send each other. Both run the same release, so the format has no version."""

from typing import NamedTuple

from milena.topics.kafka.internals.cluster import Partition
from milena.topics.kafka.internals.record_batches import FetchedBatch
from milena.topics.kafka.internals.records import FetchedRecord
from milena.workers.monitoring.transaction_stats import TransactionStats
from milena.workers.translator.driver.outbox import Destinations, LogLine
from milena.workers.translator.table import ExportedKey


class HeavyJob(NamedTuple):
    origin: Partition
    record: FetchedRecord
    before: ExportedKey
    moved: bool  # its stream began in another partition
    destinations: Destinations
    open_streams: int  # in the worker, for its limits
    state_bytes: int


class HeavyResult(NamedTuple):
    after: ExportedKey
    output: dict[Partition, list[FetchedBatch]]
    stats: TransactionStats
    warnings: list[LogLine]
