"""Helpers for the messages that a run prints."""


def printable(text: str) -> str:
    """Spell out control characters, so that a file name, id or model name cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span_name(span: str | None) -> str:
    """What follows a place in a file, if the call there has an id."""
    return f" (span {printable(span[:64])})" if span else ""
