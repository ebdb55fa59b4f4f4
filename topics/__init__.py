"""The record contract, Kafka settings, topic provisioning, a small client and the local broker."""

from milena.topics.client import Answer, CallFailed, Client
from milena.topics.config import Config, load_config
from milena.topics.contract import ContractError
from milena.topics.exceptions import SetupError, Unreachable

__all__ = ["Answer", "CallFailed", "Client", "Config", "ContractError", "SetupError", "Unreachable", "load_config"]
