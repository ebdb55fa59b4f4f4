"""What can go wrong with a run, and with one record of it."""

import msgspec


class JobError(Exception):
    """The run cannot start or go on. The message says what to change."""


class Rejected(Exception):
    """This record should have been translated and cannot be. The cause never quotes a payload."""

    def __init__(self, code: str, cause: str) -> None:
        super().__init__(cause)
        self.code = code


class Skipped(Exception):
    """This record holds nothing for this run, as an image fetched in a HAR does. The reason is a fixed phrase."""


class Record(msgspec.Struct, gc=False):
    """One JSON value as a container found it, not yet parsed."""

    text: str
    line: int
    file: str = ""
    number: int = 0  # position in the run, from 1; unlike `line` it does not depend on how the file was saved
    fault: tuple[str, str] | None = None  # code and cause, when the container already knows that it is unusable
    from_har: bool = False  # its file may hold credentials, so its text is not to be copied unread

    @property
    def place(self) -> str:
        return f"{printable(self.file)}:{self.line}"


class Problem(msgspec.Struct):
    """A record that gave no exchange."""

    record: Record
    code: str
    cause: str
    skipped: bool = False

    def __str__(self) -> str:
        return f"{self.record.place}: {printable(self.cause)}"


def printable(text: str) -> str:
    """Spell out control characters, so that a file name, id or model name cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
