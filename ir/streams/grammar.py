"""The one grammar of streams: start, then parts (open, deltas, close), usage and finish, then end or failure.

A reader tells a `Sink` what each chunk means, in whatever order its provider sends it. A writer hears one part at a
time, and usage and finish once, at the end. Each lists the attributes that are saved with the stream.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Final

from mypy_extensions import mypyc_attr

from milena.ir.jsonio import dump, parse_json
from milena.ir.losses.report import Report
from milena.ir.model import ApiError, Citation, Finish, Json, Logprob, Part, Response, Signature, Usage
from milena.ir.streams.journal import Journal

DONE: Final = b"[DONE]"
ECHO: Final = "echo"
"""The journal's name for the members of the request that the answer repeats."""


def lay_echo_over(answer: Json, echo: str) -> None:
    """A null stands for a member that had no room. It is left out, since its default would be untrue."""
    for name, value in parse_json(echo, exact=True).items():
        if value is None:
            answer.pop(name, None)
        else:
            answer[name] = value


class Sink(ABC):
    """A `key` is the reader's own name for an open part."""

    journal: Journal
    model: str | None

    @abstractmethod
    def start(self, head: Response) -> None:
        """The answer's id, model and time. It may come with every chunk, and only the first counts."""

    @abstractmethod
    def refuse_restart(self, path: str) -> None:
        """Raises if content has come, since this chunk can only open an answer."""

    @abstractmethod
    def open(self, key: str, part: Part) -> None:
        """A part begins, still without its text."""

    @abstractmethod
    def is_open(self, key: str) -> bool: ...

    @abstractmethod
    def length(self, key: str) -> int:
        """How many characters an open part has been given."""

    @abstractmethod
    def arguments(self, key: str) -> str:
        """What an open call has been given so far."""

    @abstractmethod
    def withdraw(self, key: str) -> None:
        """The provider says that this open call must not be run."""

    @abstractmethod
    def score(self, key: str, logprobs: list[Logprob]) -> None:
        """Add the log probabilities of an open text's latest tokens."""

    @abstractmethod
    def delta(self, key: str, text: str) -> None: ...

    @abstractmethod
    def append(self, key: str, part: Part, text: str) -> None:
        """A delta, for formats that do not announce their parts. `part` is opened if none is open under `key`."""

    @abstractmethod
    def cite(self, key: str, citation: Citation) -> None: ...

    @abstractmethod
    def sign(self, key: str, signature: Signature) -> None: ...

    @abstractmethod
    def close(self, key: str) -> None: ...

    @abstractmethod
    def whole(self, part: Part) -> None:
        """A part that came in one piece."""

    @abstractmethod
    def usage(self, totals: Usage, stated: Usage | None = None) -> None:
        """Running totals, which replace the last. `stated` is what this chunk said, if they draw on earlier ones."""

    @abstractmethod
    def finish(self, finish: Finish) -> None:
        """Why the answer ends. Usage may still follow."""

    @abstractmethod
    def end(self) -> None:
        """The format's closing event has come."""

    @abstractmethod
    def fail(self, error: ApiError) -> None: ...

    @abstractmethod
    def leftover(self, rest: Json, path: str) -> None:
        """The members of a chunk that the reader did not take."""

    @abstractmethod
    def lose(self, code: str, path: str) -> None: ...

    @abstractmethod
    def respell(self, respelled: dict[str, str] | None) -> None:
        """The chunk's names that came in another spelling, so that losses can name them as they came."""


class Output:
    """What a writer writes to."""

    def __init__(self, journal: Journal, report: Report) -> None:
        self.chunks: list[bytes] = []
        self.journal, self.report = journal, report
        self.wants_usage = True
        self.own = False

    def send(self, chunk: object) -> None:
        self.chunks.append(dump(chunk))

    def with_echo(self, answer: Json) -> Json:
        if echo := self.journal.read(ECHO):
            lay_echo_over(answer, echo)
        return answer


@mypyc_attr(allow_interpreted_subclasses=True)
class StreamReader:
    saved: ClassVar[dict[str, Any]] = {}
    """The attributes that make up the state, with their types."""
    finish_is_enough: ClassVar[bool] = False
    """A stream that closes after its finish reason is whole, with no closing event."""
    ends_with_done: ClassVar[bool] = False

    def read(self, chunk: Json, path: str, sink: Sink) -> None:
        raise NotImplementedError

    def can_come_first(self, chunk: Json) -> bool:
        """False for a chunk that always follows the format's opening event. It is asked until the answer has begun."""
        return True

    def shows_error(self, chunk: Json) -> bool:
        """Should this chunk turn out to fail the stream, whether this format's clients would notice."""
        return True

    def holds_only_usage(self, chunk: Json) -> bool:
        """For a format with `optional_stream_usage`: whether this is the chunk that comes only on request."""
        return False

    def flush(self, sink: Sink) -> None:
        """The source has ended. Tell the sink what was held back."""

    def fast_delta(self, chunk: bytes, key: str) -> str | None:
        """The fast path: the chunk's text, if that is all it holds and it continues the part `key`."""
        return None


@mypyc_attr(allow_interpreted_subclasses=True)
class StreamWriter:
    """As it stands it writes nothing, which serves a stream whose chunks are passed on."""

    saved: ClassVar[dict[str, Any]] = {}
    whole_parts: ClassVar[tuple[type, ...]] = ()
    """The parts that only `close` hears of."""
    needs_text: ClassVar[bool] = False
    """`close` needs a text part's whole text. Calls and reasoning always come whole."""

    def start(self, head: Response, out: Output) -> None:
        """Comes once, before any part."""

    def open(self, part: Part, out: Output) -> None:
        """The part is still without its text."""

    def delta(self, text: str) -> bytes:
        return b""

    def close(self, part: Part, out: Output) -> None:
        """The part now has its citations, log probabilities and signature."""

    def raw(self, rest: Json, path: str, out: Output) -> None:
        """Members that the reader left. Only the IR hears of them."""

    def finish(self, finish: Finish | None, usage: Usage | None, out: Output) -> None:
        """Write the normal ending."""

    def fail(self, error: ApiError, out: Output) -> None:
        """End in an error, whose `status` is the target's. It may come before `start`, or within a part."""

    def follow(self, head: Response, chunks: int) -> None:
        """Get ready to fail a stream of which so many chunks were passed on untouched."""
