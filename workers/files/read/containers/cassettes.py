"""vcrpy's cassettes in YAML. Each interaction is a record, with any bytes as `{"base64": …}`.

PyYAML loads only whole documents, and follows aliases without a limit. So the values are built here from its parser's
events: one interaction at a time, of plain types alone, and with a bound on their depth and size.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from milena.ir import MAX_BODY_BYTES
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.files.read.containers.cursor import TextCursor
from milena.workers.files.records import FileRecord

START = re.compile(r"(\s*(#.*|---|version: *1) *\r?\n)*\s*interactions: *(\[\]|\r?\n\s*-)")

_MOST_LEVELS = 200
_MOST_GROWTH = 100  # what all aliases may give, as a multiple of the text that was read
_LONGEST_NUMBER = 400  # YAML has numbers in base 60, which take quadratic time.
_TYPED = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}


def cassette_records(cursor: TextCursor) -> Iterator[FileRecord]:
    import yaml  # It is slow to import.

    lines_before = cursor.line
    parser = _Parser(yaml, cursor)
    line = 0
    try:
        for line, interaction in parser.interactions():
            yield FileRecord(msgspec.json.encode(interaction).decode(), lines_before + line)
    except (yaml.YAMLError, UnicodeError, ValueError) as error:  # The error's own words may quote a credential.
        line = getattr(getattr(error, "problem_mark", None), "line", line)
        cause = "the cassette is not valid YAML in UTF-8 from here on"
        yield FileRecord("", lines_before + line, fault=("unreadable-file", cause))
    except Rejected as error:
        yield FileRecord("", lines_before + parser.line, fault=(error.code, str(error)))


class _Parser:
    def __init__(self, yaml: Any, cursor: TextCursor) -> None:
        self._yaml, self._cursor = yaml, cursor
        self._loader = yaml.CSafeLoader(self)
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # each value with its size and its depth
        self._size = self._deepest = self._left_for_aliases = 0
        self.line = 0

    def read(self, size: int) -> str:
        """The text, as the library asks for it."""
        self._cursor.skip(text := self._cursor.peek(size))
        self._left_for_aliases += _MOST_GROWTH * len(text)
        return text

    def interactions(self) -> Iterator[tuple[int, Any]]:
        """Each after its line, counted from 0."""
        yaml, loader = self._yaml, self._loader
        while event := loader.get_event():
            if getattr(event, "value", None) == "interactions" and loader.check_event(yaml.SequenceStartEvent):
                loader.get_event()
                while not loader.check_event(yaml.SequenceEndEvent):
                    self.line, self._size = loader.peek_event().start_mark.line, 0
                    yield self.line, self._value(0)

    def _value(self, level: int) -> Any:
        yaml, event, size_before = self._yaml, self._loader.get_event(), self._size
        if isinstance(event, yaml.AliasEvent):
            return self._aliased(event.anchor, level)
        deepest_before, self._deepest = self._deepest, level
        self._count(4 + len(getattr(event, "value", "")), level)
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        else:
            value = []
            while not self._loader.check_event(yaml.SequenceEndEvent, yaml.MappingEndEvent):
                value.append(self._value(level + 1))
            if isinstance(self._loader.get_event(), yaml.MappingEndEvent):
                value = dict(zip(map(str, value[::2]), value[1::2], strict=True))
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size_before, self._deepest - level
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _aliased(self, anchor: str, level: int) -> Any:
        if anchor not in self._anchors:
            raise Rejected("unreadable-file", "the cassette has an alias of something that is not before it")
        value, size, depth = self._anchors[anchor]
        self._left_for_aliases -= size
        if self._left_for_aliases < 0:
            cause = f"the cassette's aliases give over {_MOST_GROWTH} times what it holds, so it is read no further"
            raise Rejected("unreadable-file", cause)
        self._count(size, level + depth)
        return value

    def _count(self, size: int, level: int) -> None:
        self._size, self._deepest = self._size + size, max(self._deepest, level)
        if self._size > MAX_BODY_BYTES or level > _MOST_LEVELS:
            limits = f"{MAX_BODY_BYTES >> 20} MiB or {_MOST_LEVELS} levels"
            raise Rejected("unreadable-file", f"an interaction is over {limits}, so the cassette is read no further")

    def _scalar(self, event: Any) -> Any:
        tag = event.tag or self._loader.resolve(self._yaml.ScalarNode, event.value, event.implicit)
        if tag == "tag:yaml.org,2002:binary":
            return {"base64": "".join(event.value.split())}
        if tag in _TYPED and not event.tag and len(event.value) <= _LONGEST_NUMBER:
            return self._loader.yaml_constructors[tag](self._loader, self._yaml.ScalarNode(tag, event.value))
        return event.value
