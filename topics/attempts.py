"""A call's attempts, as its executor tells them to a worker and as the ledger keeps them."""

from typing import Final, Literal, TypeAlias

import msgspec

Outcome: TypeAlias = Literal["answered", "failed", "cut", "rejected", "cancelled", "timeout"]


class Tokens(msgspec.Struct, omit_defaults=True, gc=False):
    """Input includes the cache's reads and writes, and output includes reasoning."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


class AttemptRecord(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """One HTTP exchange with a provider."""

    provider: str | None
    model: str | None = None
    status: int | None
    """None if no HTTP answer came."""
    cause: str | None = None
    """Why it failed: a class of error, or what went wrong with the connection."""
    request_id: str | None = None
    """The provider's own."""
    ms: int | None = None
    times: int = 1
    """Above 1, it stands for as many failed attempts of a long wait, and `ms` is their sum."""
    usage: Tokens | None = None
    """What the provider reported, however the attempt ended."""
    cost_dollars: float | None = None
    """None if it is not known, or if the provider refused the attempt."""


class Account(msgspec.Struct, omit_defaults=True, gc=False):
    """The value of llm-account: what an executor has done for a call since a worker gave it that call."""

    attempts: list[AttemptRecord] = []
    outcome: Outcome | None = None
    """As the executor sees it. None while a stream goes on, whose own attempt is then not listed yet."""
    is_recorded: bool = False
    """The call has its record in the ledger, and this answer comes after its ending."""

    def encode(self) -> bytes:
        return _encode(self)

    @staticmethod
    def decode(value: bytes) -> "Account | None":
        """None if it cannot be read. An answer is not refused for that."""
        try:
            return _decode(value)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None


_encode: Final = msgspec.json.Encoder().encode
_decode: Final = msgspec.json.Decoder(Account).decode

RECORDED: Final = Account(is_recorded=True).encode()
