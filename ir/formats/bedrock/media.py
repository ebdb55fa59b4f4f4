"""Image, document, video and audio blocks."""

from typing import Final

from milena.ir.losses.report import Report
from milena.ir.model import Json, Media, MediaKind
from milena.ir.wire.media import EXTENSION_OF_TYPE, TYPE_OF_EXTENSION, plain_text, read_plain_text
from milena.ir.wire.reading import leave, need, spell, take, take_inside
from milena.ir.wire.writing import present, spelled

KINDS: Final[dict[str, MediaKind]] = {"image": "image", "document": "file", "video": "video", "audio": "audio"}


def take_media(block: Json, member: str, path: str) -> Media | None:
    """None for a document made of blocks, which only Bedrock has."""
    inner, place = block[member], f"{path}.{member}"
    source = inner.get("source") if type(inner) is dict else None
    if type(source) is not dict or not any(source.get(form) for form in ("bytes", "s3Location", "text")):
        return None
    media, extension = Media(KINDS[member]), take(inner, "format", str, place)
    if extension is not None:
        media.media_type = _media_type(member, extension)
        spell(media, "extension", extension)
    if member == "document":
        media.filename = take(inner, "name", str, place)
    media.data = take(source, "bytes", str, f"{place}.source")
    if media.data is None:
        media.url = take_inside(source, "s3Location", "uri", str, f"{place}.source")
    if media.data is None and media.url is None:
        read_plain_text(media, need(source, "text", str, f"{place}.source"))
        if extension is None:
            media.media_type = "text/plain"
            spell(media, "extension", "")
    leave(inner, "source", inner.pop("source"))
    leave(block, member, block.pop(member))
    return media


def _media_type(member: str, extension: str) -> str:
    if "/" in extension:
        return extension
    known = TYPE_OF_EXTENSION.get(extension, "")
    return known if member == "document" or known.startswith(member) else f"{member}/{extension}"


def write_media(media: Media, own: bool, report: Report) -> Json:
    member = "document" if media.kind == "file" else media.kind
    extension = spelled(media, "extension", own)
    if extension is None and media.media_type:
        extension = EXTENSION_OF_TYPE.get(media.media_type, media.media_type.partition("/")[2])
    source: Json = {"bytes": media.data}
    if media.data is None:
        source = {"s3Location": {"uri": media.url}}
    elif spelled(media, "form", own):
        source = {"text": plain_text(media, report)}
    return {member: present(format=extension or None, name=media.filename, source=source)}
