"""Real Apache Kafka on loopback, for the demo, the tests and trying things out."""

from milena.topics.broker.cluster import LocalKafka, free_port
from milena.topics.broker.install import KAFKA_VERSION
from milena.topics.broker.node import Node

__all__ = ["KAFKA_VERSION", "LocalKafka", "Node", "free_port"]
