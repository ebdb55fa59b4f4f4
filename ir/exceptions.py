"""Why a translation was refused. No message quotes the payload, so every one is safe to log."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from milena.ir.losses.loss import Loss

ErrorCode: TypeAlias = Literal[
    "invalid-json",
    "invalid-shape",
    "too-large",
    "too-deep",
    "unknown-format",
    "ambiguous-format",
    "invalid-option",
    "invalid-context",
    "invalid-state",
    "chunk-after-end",
    "loss-denied",
]
_LISTED_LOSSES = 5


class TranslationError(Exception):
    def __init__(self, code: ErrorCode, cause: str, path: str = "") -> None:
        super().__init__(f"{path}: {cause}" if path else cause)
        self.code, self.cause, self.path = code, cause, path

    def __reduce__(self) -> tuple[Any, ...]:
        return TranslationError, (self.code, self.cause, self.path)


class LossError(TranslationError):
    """The loss policy does not allow what the translation would lose."""

    def __init__(self, losses: Sequence[Loss], denied: Sequence[Loss]) -> None:
        self.losses, self.denied = list(losses), list(denied)
        places = ", ".join(f"{loss.path} ({loss.code})" for loss in denied[:_LISTED_LOSSES])
        if len(denied) > _LISTED_LOSSES:
            places += f" and {len(denied) - _LISTED_LOSSES} more"
        codes = ",".join(sorted({loss.code for loss in denied}))
        super().__init__("loss-denied", f"would lose {places}; to accept that, use --allow-loss {codes}")
        self.path = denied[0].path

    def __reduce__(self) -> tuple[Any, ...]:
        return LossError, (self.losses, self.denied)
