"""How the demo shows records."""

from collections.abc import Sequence

import msgspec
from rich import box
from rich.console import Console, Group, RenderableType
from rich.highlighter import JSONHighlighter
from rich.table import Table
from rich.text import Text

from milena.topics.contract import read_envelope
from milena.topics.reader import Record
from milena.topics.reports import DeadLetter, LossReport
from milena.topics.sender import Outgoing

AnyRecord = Record | Outgoing

_WIDTH_WHEN_PIPED = 120
# Every Chat chunk repeats these, and they would bury what changes.
_BOILERPLATE = ("id", "object", "created", "model")


class Screen:
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False)
        if not self._console.is_terminal:
            self._console.width = _WIDTH_WHEN_PIPED
        self._scene = 0

    def say(self, text: str, style: str = "") -> None:
        self._console.print(text, style=style)

    def scene(self, title: str, explanation: str) -> None:
        self._scene += 1
        self._console.print()
        self._console.rule(Text(f"{self._scene}. {title}", style="bold"), align="left")
        self.say(explanation)

    def side_by_side(self, sent: Sequence[AnyRecord], received: Sequence[AnyRecord]) -> None:
        table = Table(box=box.ROUNDED, expand=True)
        for records in (sent, received):
            heading = f"{records[0].topic}  ({read_envelope(records[0].headers).format})"
            table.add_column(heading, ratio=1, overflow="fold")
        table.add_row(*(Group(*map(_show, records)) for records in (sent, received)))
        self._console.print(table)

    def losses(self, record: Record) -> None:
        self.say(f"{record.topic}:", "bold")
        for loss in LossReport.decode(record.value or b"").losses:
            style = "red" if loss["severity"] == "material" else "yellow"
            self.say(f"  {loss['severity']} {loss['code']} at {loss['path']}: {loss['detail']}", style)

    def dead_letter(self, record: Record) -> None:
        cause = DeadLetter.from_headers(record.headers)
        self.say(f"{record.topic}:", "bold")
        self.say(f"  {cause.code}, from {cause.topic} partition {cause.partition} offset {cause.offset}", "red")


def _show(record: AnyRecord) -> RenderableType:
    envelope, value = read_envelope(record.headers), record.value or b""
    if envelope.kind == "end":
        note = f"llm-outcome: {envelope.outcome}" if envelope.outcome else "the connection closed"
        return Text(f"{envelope.seq} end ({note})", style="bold")
    number = f"{envelope.seq} " if envelope.kind == "chunk" else ""
    try:
        body = msgspec.json.decode(value)
    except msgspec.DecodeError:
        return Text(number + value.decode())
    if envelope.kind == "chunk":
        body = {name: member for name, member in body.items() if name not in _BOILERPLATE}
        return JSONHighlighter()(number + _one_line(body))
    return JSONHighlighter()("\n".join(_outline(name, member) for name, member in body.items()))


def _outline(name: str, member: object) -> str:
    """One line for each member of a body, and for each item of a list, is shorter than indented JSON."""
    if isinstance(member, list):
        return "\n".join([f"{name}:", *(f"- {_one_line(item)}" for item in member)])
    return f"{name}: {_one_line(member)}"


def _one_line(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
