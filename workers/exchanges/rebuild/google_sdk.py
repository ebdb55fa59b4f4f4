"""Google's SDK takes texts, parts, files and lists of them where the API takes turns, and tracers save what it took."""

from itertools import groupby
from typing import Any

from milena.workers.exchanges.exchange import as_object


def as_contents(given: Any) -> list[Any]:
    """Neighbouring parts make one turn, which is the model's if they are calls."""
    contents: list[Any] = []
    for role, neighbours in groupby(given if isinstance(given, list) else [given], _role_of_part):
        if role:
            contents.append({"role": role, "parts": [_part(each) for each in neighbours]})
        else:
            contents += [{"role": "user"} | as_content(each) if isinstance(each, list) else each for each in neighbours]
    return contents


def as_content(given: Any) -> Any:
    if isinstance(given, list):
        return {"parts": [_part(each) for each in given]}
    return {"parts": [_part(given)]} if _role_of_part(given) else given


def _role_of_part(item: Any) -> str | None:
    """None for what is no part, such as a whole turn."""
    if isinstance(item, str):
        return "user"
    if not isinstance(item, dict) or "parts" in item or "role" in item:
        return None
    return "model" if item.get("function_call") or item.get("functionCall") else "user"


def _part(item: Any) -> Any:
    if uri := as_object(item).get("uri"):  # an uploaded file
        return {"file_data": {"file_uri": uri, "mime_type": item.get("mime_type")}}
    return {"text": item} if isinstance(item, str) else item
