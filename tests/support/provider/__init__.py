"""A provider on loopback that speaks five formats and refuses what real ones refuse. It imports nothing of Milena."""

from tests.support.provider import anthropic, bedrock, chat, gemini, responses

WIRES = {wire.NAME: wire for wire in (chat, responses, anthropic, gemini, bedrock)}
"""Each has `read_request`, `write_response`, `write_stream` and `write_error`, and its rules as constants."""
