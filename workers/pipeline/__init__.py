"""What a worker does with each record. It reads no socket and no file: records come in, and go to an outbox."""

from milena.workers.pipeline.partition import Load, PartitionPipeline
from milena.workers.pipeline.problems import REASONS
from milena.workers.pipeline.routing import Translators

__all__ = ["REASONS", "Load", "PartitionPipeline", "Translators"]
