"""A provider on loopback that speaks six formats and refuses what real ones refuse. It imports nothing of Milena."""

from tests.support.provider import anthropic, bedrock, chat, gemini, interactions, responses

WIRES = {wire.NAME: wire for wire in (chat, responses, anthropic, gemini, bedrock, interactions)}
"""Each has `read_request`, `write_response`, `write_stream` and `write_error`, and its rules as constants."""
