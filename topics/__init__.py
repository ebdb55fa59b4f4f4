"""The record contract, Kafka settings, topic provisioning, a small client and the local broker."""
