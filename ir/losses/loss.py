"""One thing that did not arrive as it was."""

import msgspec

from milena.ir.losses.codes import LossKind, Severity


class Loss(msgspec.Struct, frozen=True, order=True, gc=False):
    path: str
    code: str
    kind: LossKind = msgspec.field(name="class")
    severity: Severity
    detail: str

    def to_dict(self) -> dict[str, str]:
        fields: dict[str, str] = msgspec.to_builtins(self)
        return fields
