"""What Google's two APIs have in common."""

from itertools import accumulate
from typing import Final

from milena.ir.model import ApiError, ErrorClass

# An overflow has no status or code of its own, so clients go by these words.
_OVERFLOW: Final = "The input token count exceeds the maximum number of tokens allowed"


def in_googles_words(error: ApiError, message: str) -> str:
    if error.error_class is ErrorClass.CONTEXT_OVERFLOW and "input token count" not in message:
        return f"{_OVERFLOW}: {message}"
    return message


def byte_ends(text: str) -> list[int]:
    """Where each character ends in UTF-8. A citation's span counts bytes here, and characters in the IR."""
    return list(accumulate([len(character.encode()) for character in text]))


def asks_for_images(modalities: object) -> bool:
    """Whether a list of an answer's modalities holds images, and nothing else but text."""
    if type(modalities) is not list or not all(type(each) is str for each in modalities):
        return False
    return {each.upper() for each in modalities} - {"TEXT"} == {"IMAGE"}
