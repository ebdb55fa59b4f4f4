"""What runs: the translator on Kafka, the file job, calls to providers, monitoring and the command line."""
