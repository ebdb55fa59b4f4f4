"""Real Apache Kafka on loopback, for the demo, the tests and trying things out."""

from milena.topics.broker.install import KAFKA_VERSION
from milena.topics.broker.kafka_node import KafkaNode
from milena.topics.broker.local_kafka import LocalKafka, free_port

__all__ = ["KAFKA_VERSION", "KafkaNode", "LocalKafka", "free_port"]
