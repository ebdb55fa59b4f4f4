"""One translation's list of losses."""

from milena.ir.losses.codes import LOSS_CODES, LossKind
from milena.ir.losses.loss import Loss
from milena.ir.model import Node


class Report:
    __slots__ = ("losses", "members", "respelled")

    def __init__(self, members: dict[str, str] | None = None, respelled: dict[str, str] | None = None) -> None:
        """`members` gives the source format's member for each IR field, so that a loss can name its place there."""
        self.losses: list[Loss] = []
        self.members, self.respelled = members or {}, respelled

    def add(self, code: str, path: str, detail: str = "", kind: LossKind | None = None) -> None:
        """Note a loss. `detail` must never hold a value from the payload."""
        severity, usual_kind, meaning, _ = LOSS_CODES[code]
        if self.respelled:
            path = _respell(path, self.respelled)
        self.losses.append(Loss(path, code, kind or usual_kind, severity, detail or meaning))

    def place(self, node: Node, field: str) -> str:
        """The source path of one of a node's fields, or of the node where the source has no member for it."""
        member = (node.spelling and node.spelling.get(field)) or self.members.get(f"{type(node).__name__}.{field}")
        return f"{node.path}.{member}" if member else node.path


def _respell(path: str, respelled: dict[str, str]) -> str:
    steps = path.split(".")
    return ".".join(respelled.get(".".join(steps[: depth + 1]), step) for depth, step in enumerate(steps))
