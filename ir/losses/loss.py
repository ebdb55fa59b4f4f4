"""One thing that did not arrive as it was, and ways to read a list of them."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from milena.ir.losses.codes import LossKind, Severity

MAX_SEPARATE_ENTRIES = 10
"""A loss that comes more often than this, at the same member of different items, is one entry."""

without_positions = re.compile(r"\.\d+").sub


class Loss(msgspec.Struct, frozen=True, order=True, omit_defaults=True, gc=False):
    path: str
    code: str
    kind: LossKind = msgspec.field(name="class")
    severity: Severity
    detail: str
    repeats: tuple[str, ...] = ()
    """The further paths at which the same was lost."""

    def halves(self) -> "tuple[Loss, Loss]":
        """Two entries that share this one's paths, for a report that must be split. It must have repeats."""
        middle = len(self.repeats) // 2
        first = msgspec.structs.replace(self, repeats=self.repeats[:middle])
        return first, msgspec.structs.replace(self, path=self.repeats[middle], repeats=self.repeats[middle + 1 :])

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields


def is_lossy(losses: Iterable[Loss]) -> bool:
    """Whether more than bookkeeping was lost."""
    return any(loss.severity != "info" for loss in losses)


def fold_repeats(losses: list[Loss]) -> list[Loss]:
    """The losses in order, with one entry for each that a long history repeats."""
    if len(losses) <= MAX_SEPARATE_ENTRIES:
        return sorted(losses)
    groups: dict[tuple[str, str, str], list[Loss]] = {}
    for loss in losses:
        groups.setdefault((without_positions("", loss.path), loss.code, loss.detail), []).append(loss)
    folded: list[Loss] = []
    for group in groups.values():
        # Each step that a hosted tool took in this very answer differs from the others, and keeps its entry.
        is_answers_content = group[0].severity == "material" and not group[0].path.startswith("request")
        if len(group) > MAX_SEPARATE_ENTRIES and not is_answers_content:
            folded.append(msgspec.structs.replace(group[0], repeats=tuple([loss.path for loss in group[1:]])))
        else:
            folded += group
    return sorted(folded)
