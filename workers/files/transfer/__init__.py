"""Files to Kafka and back: `milena send` and `milena tail`."""
