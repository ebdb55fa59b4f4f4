"""The mode of a translation: how much work lies between the source and the target.

pass             The target is the source's own format and nothing has to change. The bytes go on as they came.
restore          The target is the format that the document was first read from. It is written with its remainders.
fit              The passes fit the document to the target, and report its remainders as losses.
to-ir            The target is the IR, which holds everything. Nothing is fitted or lost.
to-stripped-ir   The target is the IR, and the remainders were dropped on purpose.
"""

from typing import Literal, TypeAlias

from milena.ir.format import Format

Mode: TypeAlias = Literal["pass", "restore", "fit", "to-ir", "to-stripped-ir"]


def choose_mode(origin: Format, target: Format, stripped: bool) -> Mode:
    """The mode for a document that has to be written. `origin` is the format that it was first read from.

    A stripped document has no remainders to put back, so even its own format needs it fitted.
    """
    if target.neutral:
        return "to-stripped-ir" if stripped else "to-ir"
    return "restore" if origin is target and not stripped else "fit"
