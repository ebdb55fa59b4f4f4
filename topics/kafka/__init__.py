"""Talking to Kafka.

connection.py      one connection to one broker, with each failure explained in words
security.py        TLS and SASL options; oauth.py gets tokens
describe.py        which brokers and topics exist, and what this user may do with them
reader.py          reads topics, for the client and the commands
sender.py          writes to topics, for the client and the commands
group_offsets.py   waits until the workers have committed given offsets
internals/         everything that needs aiokafka's private parts
"""
