"""Milena's side of Kafka, for workers and for callers.

contract.py       what a record's key, value and headers mean
reports.py        the stored formats of loss reports and dead letters
ledger.py         the stored format of the ledger of calls
client.py         a caller's side of the round trip, with connection.py, answers.py and inbox.py
references.py     what stands for a body that is too large for its topic; bodies.py stores and fetches that
dead_letters.py   listing and replaying dead letters
config/           the configuration file
kafka/            connecting, reading and sending
provision/        the topics and ACLs that a configuration needs
broker/           a local Apache Kafka
"""

from milena.topics.answers import Answer, CallFailed
from milena.topics.client import Client
from milena.topics.config import Config, load_config
from milena.topics.exceptions import ContractError, SetupError, Unreachable
from milena.topics.inbox import ReadTooSlowly

__all__ = [
    "Answer",
    "CallFailed",
    "Client",
    "Config",
    "ContractError",
    "ReadTooSlowly",
    "SetupError",
    "Unreachable",
    "load_config",
]
