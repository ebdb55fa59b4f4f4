"""A record of a file: the text of one JSON value, and where it was found."""

import msgspec

from milena.ir import Loss
from milena.ir.model import Json
from milena.workers.exchanges.exceptions import Problem
from milena.workers.files.wording import printable, span_name


class FileRecord(msgspec.Struct, gc=False):
    """One JSON value as a container found it, not yet parsed."""

    text: str
    line: int
    file: str = ""
    number: int = 0  # position in the run, from 1; unlike `line` it does not depend on how the file was saved
    fault: tuple[str, str] | None = None  # code and cause, when the container already knows that it is unusable
    from_har: bool = False  # its file may hold credentials, so its text is not to be copied unread
    log_kind: str | None = None  # set where it was put together from the lines of a session
    losses: tuple[Loss, ...] = ()  # what its text does not hold of a table's row
    joined: str | None = None  # read in place of `text`: a span with its log events
    origin: Json | None = None  # what other records say of its call's time, user and the like
    span: str | None = None  # the id of the call that a message is about, since one line may hold many

    @property
    def place(self) -> str:
        return f"{printable(self.file)}:{self.line}" + span_name(self.span)

    def naming(self, span: str | None) -> "FileRecord":
        return msgspec.structs.replace(self, span=span) if span else self

    def describe(self, problem: Problem) -> str:
        return f"{self.place}: {printable(problem.cause)}"
