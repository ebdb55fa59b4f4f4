"""Chat's `stream_options.include_usage`, which Milena adds so that a stream can be priced, and some servers refuse."""

import msgspec

from milena.ir import Context

_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])  # All other members keep their bytes.


def adds_usage_option(provider_format: str, context: Context | None) -> bool:
    """Whether the option, if the request has it, is not its caller's own."""
    if provider_format != "openai-chat" or context is None:
        return False
    return context.hides_usage or context.format != provider_format


def refuses_usage_option(status: int | None, error: bytes) -> bool:
    return status in (400, 422) and (b"stream_options" in error or b"include_usage" in error)


def without_usage_option(body: bytes) -> bytes | None:
    """None if the body does not have it."""
    try:
        members = _MEMBERS.decode(body)
        options = _MEMBERS.decode(members.pop("stream_options"))
        del options["include_usage"]
    except (KeyError, ValueError, RecursionError):
        return None
    return msgspec.json.encode({**members, "stream_options": options} if options else members)
