"""The parts of a message's content or of a tool's output."""

from typing import Final

from milena.ir.model import Citation, Json, Media, Node, Part, Raw, Refusal, Text
from milena.ir.wire.media import TYPE_OF_EXTENSION, file_name, read_url, write_url
from milena.ir.wire.openai.logprobs import take_logprobs, write_logprobs
from milena.ir.wire.openai.members import add_marker, read_citation, read_file, take_marker, write_citation
from milena.ir.wire.reading import leave, need, objects, spell, take, take_objects, take_usual, wrong_shape
from milena.ir.wire.writing import lone_text, present, raw_data, restore, spelled

_TEXTS: Final = ("input_text", "output_text", "text")


def take_content(source: Json, key: str, holder: Node, text_type: str) -> list[Part]:
    content = source.get(key)
    if not content:
        return []
    del source[key]
    path = f"{holder.path}.{key}"
    if type(content) is str:
        return [Text(content, path=path)]
    if type(content) is not list:
        raise wrong_shape(path, "a string or a list", content)
    holder.spelling = {"form": "list"}
    return [read_part(item, place, text_type) for item, place in objects(content, path)]


def read_part(item: Json, path: str, text_type: str) -> Part:
    kind = need(item, "type", str, path)
    part: Part
    if kind in _TEXTS:
        part = Text(need(item, "text", str, path))
        if kind != text_type:
            item["type"], part.absent = kind, ["type"]
        if item.get("annotations"):
            part.citations = [read_annotation(*entry) for entry in take_objects(item, "annotations", path)]
        if item.get("logprobs"):
            part.logprobs = take_logprobs(item, "logprobs", path)
    elif kind == "encrypted_content" and _is_readable(item.get("encrypted_content")):
        part = Text(item.pop("encrypted_content"), spelling={"member": "encrypted_content"})
    elif kind == "input_audio":
        part = _read_audio(item, path)
    elif kind == "refusal":
        part = Refusal(need(item, "refusal", str, path))
    elif kind == "input_image":
        part = Media("image", file_id=take(item, "file_id", str, path), detail=take(item, "detail", str, path))
        if (url := take(item, "image_url", str, path)) is not None:
            read_url(part, url)
    elif kind == "input_file":
        part = _read_file(item, path)
    else:
        return Raw("openai-responses", {"type": kind, **item}, path=path, spelling={"place": "content"})
    part.path = path
    if item:
        part.cache = take_marker(item, path)
        part.rest = item or None
    return part


def _is_readable(content: object) -> bool:
    """Codex sends a sub-agent's task as `encrypted_content`, though only OpenAI's own models encrypt it."""
    return type(content) is str and not content.startswith("gAAAA")


def _read_audio(item: Json, path: str) -> Media:
    media = Media("audio", file_id=take(item, "file_id", str, path))
    if (url := take(item, "audio_url", str, path)) is not None:
        read_url(media, url)
    elif (inner := take(item, "input_audio", dict, path)) is not None:
        extension = need(inner, "format", str, f"{path}.input_audio")
        media.media_type = TYPE_OF_EXTENSION.get(extension, f"audio/{extension}")
        media.data = need(inner, "data", str, f"{path}.input_audio")
        spell(media, "extension", extension)
        leave(item, "input_audio", inner)
    return media


def _read_file(item: Json, path: str) -> Media:
    media = read_file(item, path)
    media.detail = take(item, "detail", str, path)
    if media.url is None:
        media.url = take(item, "file_url", str, path)
    else:
        spell(media, "link", "file_data")
    return media


def read_annotation(item: Json, path: str) -> Citation:
    citation = Citation()
    if item.get("url"):
        citation = read_citation(item, path)
        take_usual(item, "type", "url_citation", citation)
    citation.path, citation.rest = path, item or None
    return citation


def write_annotation(citation: Citation, own: bool, length: int) -> Json:
    out = {"type": "url_citation", **write_citation(citation, own, 0, length)} if citation.url else {}
    return restore(out, citation, own)


def write_content(parts: list[Part], holder: Node, own: bool, text_type: str) -> str | list[Json]:
    text = lone_text(parts, holder, own)
    if text is not None:
        return text
    return [add_marker(_write_part(part, own, text_type), part, own, False) for part in parts]


def _write_part(part: Part, own: bool, text_type: str) -> Json:
    if type(part) is Text and spelled(part, "member", own):
        return {"type": "encrypted_content", "encrypted_content": part.text}
    if type(part) is Text:
        out: Json = {"type": text_type, "text": part.text}
        if part.logprobs:
            out["logprobs"] = write_logprobs(part.logprobs, own)
        if part.citations:
            out["annotations"] = [write_annotation(citation, own, len(part.text)) for citation in part.citations]
        return out
    if type(part) is Refusal:
        return {"type": "refusal", "refusal": part.text}
    if type(part) is not Media:
        return raw_data(part, "openai-responses")
    if extension := spelled(part, "extension", own):
        return {"type": "input_audio", "input_audio": {"data": part.data, "format": extension}}
    if part.kind == "audio":
        return present(type="input_audio", audio_url=write_url(part, own), file_id=part.file_id)
    if part.kind == "image":
        detail = part.detail if own else part.detail or "auto"
        return present(type="input_image", image_url=write_url(part, own), file_id=part.file_id, detail=detail)
    out = present(type="input_file", filename=file_name(part, own), file_id=part.file_id, detail=part.detail)
    if spelled(part, "link", own):
        return out | {"file_data": write_url(part, own)}
    return out | present(file_data=None if part.data is None else write_url(part, own), file_url=part.url)
