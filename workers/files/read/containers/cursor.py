"""A reading position in a text stream, with look-ahead and a line count."""

import re
from typing import IO

_BLOCK = 1 << 16
_BLANK = re.compile(r"[ \t\n\ufeff]*")  # a byte-order mark turns up mid-file where files were concatenated


class TextCursor:
    def __init__(self, stream: IO[str]) -> None:
        self.line = 1
        self.indent = 0  # of the current line
        self._in_margin = True
        self.damage: Exception | None = None
        self._stream = stream
        self._buffer = ""
        self._position = 0
        self._ended = False

    def peek(self, size: int) -> str:
        """The next `size` characters, or fewer at the end."""
        if self._position + size > len(self._buffer):
            self._fill(size)
        return self._buffer[self._position : self._position + size]

    def peek_line(self, limit: int) -> str:
        """The rest of the line with its line feed, or its first `limit` characters."""
        while (end := self._buffer.find("\n", self._position, self._position + limit)) < 0:
            held = len(self._buffer) - self._position
            if self._ended or held >= limit:
                return self.peek(limit)
            self._fill(min(2 * held + 1, limit))
        return self._buffer[self._position : end + 1]

    def skip(self, text: str) -> None:
        """Move past text that was just peeked."""
        self._position += len(text)
        if (last_break := text.rfind("\n")) >= 0:
            self.line += text.count("\n")
            self.indent, self._in_margin, text = 0, True, text[last_break + 1 :]
        if self._in_margin and text:
            content = text.lstrip(" \t")
            self.indent += len(text) - len(content)
            self._in_margin = not content

    def skip_line(self, line: str) -> None:
        """`skip` for what `peek_line` gave, line feed included. It need not be searched again."""
        self._position += len(line)
        self.line += 1
        self.indent, self._in_margin = 0, True

    def skip_blank(self) -> str:
        """Move past white space, and return the next character, which is empty at the end."""
        while (character := self.peek(1)) and character in " \t\n\ufeff":
            blank = _BLANK.match(self._buffer, self._position)
            assert blank is not None
            self.skip(blank[0])
        return character

    def _fill(self, size: int) -> None:
        if self._ended:
            return
        pieces = [self._buffer[self._position :]]
        held = len(pieces[0])
        try:
            # By line, so that everything before the damage in a cut archive is still read.
            while held < size + _BLOCK and (piece := self._stream.readline(_BLOCK)):
                pieces.append(piece)
                held += len(piece)
        except Exception as error:  # each decompressor has an error class of its own
            self.damage = error
        self._ended = held < size + _BLOCK
        self._buffer, self._position = "".join(pieces), 0
