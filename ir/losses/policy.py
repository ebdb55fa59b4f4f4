"""Which losses a user accepts."""

import difflib
import re
from collections.abc import Iterable

from milena.ir.exceptions import LossError, TranslationError
from milena.ir.losses.codes import LOSS_CODES
from milena.ir.losses.loss import Loss
from milena.ir.losses.report import fold_repeats

_NO_MATCH, _ALL, _CODE, _PATH = range(4)


class _Selection:
    """Codes, path globs and `all`."""

    def __init__(self, entries: str | Iterable[str]) -> None:
        listed = [entries] if isinstance(entries, str) else entries
        self.words = {word.strip() for entry in listed for word in entry.split(",")} - {""}
        globs = sorted(self.words - LOSS_CODES.keys() - {"all"})
        self._paths = re.compile("|".join(map(_glob_pattern, globs))) if globs else None

    def closeness(self, loss: Loss) -> int:
        if self._paths and self._paths.fullmatch(loss.path):
            return _PATH
        if loss.code in self.words:
            return _CODE
        return _ALL if "all" in self.words else _NO_MATCH


def _glob_pattern(glob: str) -> str:
    """`*` stays within one step of a path and `**` crosses steps. A glob also covers what lies below its match."""
    if glob.partition(".")[0] not in ("request", "response", "chunks") and not glob.startswith("*"):
        near = difflib.get_close_matches(glob, LOSS_CODES, n=1)
        hint = f"did you mean {near[0]}?" if near else f"the codes are {', '.join(sorted(LOSS_CODES))}"
        raise TranslationError(
            "invalid-option",
            f"{glob!r} is not a loss code, `all`, or a path glob that starts with request, response, chunks or *; "
            + hint,
        )
    pattern = re.escape(glob).replace(r"\*\*", ".*").replace(r"\*", "[^.]*")
    return rf"(?s:{pattern}(?:\..*)?)"


class LossPolicy:
    """The closer rule wins (a path, then a code, then `all`), and a denial wins a tie.

    With no rule, a material loss rejects a request. An answer is already paid for, so it is delivered.
    """

    def __init__(self, allow: str | Iterable[str], deny: str | Iterable[str]) -> None:
        self._allow, self._deny = _Selection(allow), _Selection(deny)

    def check_request(self, losses: list[Loss]) -> None:
        if self._deny.words:
            self._refuse(losses, [loss for loss in losses if self._denies(loss, loss.severity == "material")])
        elif "all" not in self._allow.words:
            self._refuse(losses, [loss for loss in losses if loss.severity == "material" and self._denies(loss, True)])

    def check_answer(self, losses: list[Loss]) -> None:
        if self._deny.words:
            self._refuse(losses, [loss for loss in losses if self._denies(loss, False)])

    def _denies(self, loss: Loss, by_default: bool) -> bool:
        allowed, denied = self._allow.closeness(loss), self._deny.closeness(loss)
        return denied >= allowed if allowed or denied else by_default

    @staticmethod
    def _refuse(losses: list[Loss], denied: list[Loss]) -> None:
        if denied:
            raise LossError(fold_repeats(losses), fold_repeats(denied))
