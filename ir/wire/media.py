"""Media types, file extensions and data URLs."""

import base64
import re
from typing import Final

from milena.ir.losses.report import Report
from milena.ir.model import Media, MediaKind
from milena.ir.wire.reading import spell
from milena.ir.wire.writing import spelled

# Not the mimetypes module: that reads the machine's own files, so two workers could disagree.
TYPE_OF_EXTENSION: Final = {
    "png": "image/png",
    "jpeg": "image/jpeg",
    "jpg": "image/jpeg",
    "gif": "image/gif",
    "webp": "image/webp",
    "mp3": "audio/mpeg",
    "wav": "audio/wav",
    "flac": "audio/flac",
    "ogg": "audio/ogg",
    "aac": "audio/aac",
    "mp4": "video/mp4",
    "mov": "video/quicktime",
    "webm": "video/webm",
    "mkv": "video/x-matroska",
    "mpeg": "video/mpeg",
    "pdf": "application/pdf",
    "txt": "text/plain",
    "md": "text/markdown",
    "csv": "text/csv",
    "html": "text/html",
    "json": "application/json",
    "doc": "application/msword",
    "docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    "pptx": "application/vnd.openxmlformats-officedocument.presentationml.presentation",
    "xls": "application/vnd.ms-excel",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
}
EXTENSION_OF_TYPE: Final = {media_type: extension for extension, media_type in reversed(TYPE_OF_EXTENSION.items())}
_KINDS: Final[dict[str, MediaKind]] = {"image": "image", "audio": "audio", "video": "video"}
_DATA_URL: Final = re.compile(r"data:([^;,]*)(?:;[^;,]*)*?;base64,")
_TYPE_OF_MAGIC: Final = (
    (re.compile(rb"\x89PNG"), "image/png"),
    (re.compile(rb"\xff\xd8\xff"), "image/jpeg"),
    (re.compile(rb"GIF8"), "image/gif"),
    (re.compile(rb"RIFF....WEBP", re.DOTALL), "image/webp"),
    (re.compile(rb"RIFF....WAVE", re.DOTALL), "audio/wav"),
    (re.compile(rb"ID3|\xff[\xf2\xf3\xfb]"), "audio/mpeg"),
    (re.compile(rb"OggS"), "audio/ogg"),
    (re.compile(rb"fLaC"), "audio/flac"),
    (re.compile(rb"%PDF"), "application/pdf"),
)


def type_of_bytes(data: str) -> str | None:
    """From the first bytes of a file in base64."""
    try:
        head = base64.b64decode(data[:16])
    except ValueError:
        return None
    for magic, media_type in _TYPE_OF_MAGIC:
        if magic.match(head):
            return media_type
    return None


def kind_of(media_type: str | None) -> MediaKind:
    return _KINDS.get((media_type or "").partition("/")[0], "file")


def guess_type(name: str | None) -> str | None:
    """From the extension of a file's name or URL."""
    return TYPE_OF_EXTENSION.get((name or "").partition("?")[0].rpartition(".")[2].lower())


def read_url(media: Media, url: str) -> None:
    """A link, or base64 in a data URL."""
    if match := _DATA_URL.match(url, 0, 512):
        media.media_type, media.data = match[1], url[match.end() :]
        if match[0] != f"data:{match[1]};base64,":
            spell(media, "prefix", match[0])
    else:
        media.url = url


def read_file_data(media: Media, value: str) -> None:
    """OpenAI's `file_data`: a data URL, though some send bare base64 and others a link."""
    if ":" in value[:16]:
        read_url(media, value)
    else:
        media.media_type, media.data = guess_type(media.filename), value
        spell(media, "prefix", "")


def write_url(media: Media, own: bool) -> str | None:
    if media.data is None:
        return media.url
    prefix = spelled(media, "prefix", own)
    return (f"data:{media.media_type};base64," if prefix is None else prefix) + media.data


def file_name(media: Media, own: bool) -> str | None:
    """OpenAI refuses inline file data that has no name."""
    if own or media.data is None:
        return media.filename
    return media.filename or f"document.{EXTENSION_OF_TYPE.get(media.media_type or '', 'bin')}"


def read_text_document(media: Media, text: str) -> None:
    """A document that the source gives as text, where others give base64."""
    media.data = base64.b64encode(text.encode()).decode()
    spell(media, "form", "text")


def text_of_document(media: Media, report: Report) -> str:
    try:
        return base64.b64decode(media.data or "").decode()
    except ValueError:
        report.add("media", media.path, "The text file is not UTF-8 in base64, so it arrives empty.")
        return ""
