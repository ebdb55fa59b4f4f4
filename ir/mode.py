"""The mode of a translation: how much work lies between the source and the target."""

from enum import Enum, auto

from milena.ir.format import Format


class Mode(Enum):
    PASS = auto()
    """The target is the source's own format and nothing has to change, so the bytes go on as they came."""
    RESTORE = auto()
    """The target is the format that the document was first read from. It is written again, with its remainders."""
    FIT = auto()
    """The passes fit the document to the target, and report its remainders as losses."""
    TO_IR = auto()
    """The target is the IR, which holds everything. Nothing is fitted or lost."""
    TO_STRIPPED_IR = auto()
    """The target is the IR, and the remainders were dropped on purpose."""


def choose_mode(origin: Format, target: Format, stripped: bool) -> Mode:
    """The mode for a document that has to be written. `origin` is the format that it was first read from.

    A stripped document has no remainders to put back, so even its own format needs it fitted.
    """
    if target.neutral:
        return Mode.TO_STRIPPED_IR if stripped else Mode.TO_IR
    return Mode.RESTORE if origin is target and not stripped else Mode.FIT
