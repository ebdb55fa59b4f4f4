"""The answer to a count, which in every format is one number under one name."""

from msgspec import Struct, field

from milena.ir.exceptions import TranslationError
from milena.ir.model import Json, TokenCount
from milena.ir.wire.reading import need, take_usual
from milena.ir.wire.writing import restore


class CountAnswer(Struct, frozen=True):
    member: str
    constants: Json = field(default_factory=dict)
    details: tuple[str, ...] = ()
    """The other members that the provider may add."""

    def recognises(self, body: Json) -> bool:
        if type(body.get(self.member)) is not int:
            return False
        has_constants = self.constants.items() <= body.items()
        return has_constants and body.keys() <= {self.member, *self.constants, *self.details}

    def read(self, body: Json) -> TokenCount:
        count = TokenCount(need(body, self.member, int, "response"), path="response")
        if count.input_tokens < 0:
            raise TranslationError("invalid-shape", "a count cannot be negative", f"response.{self.member}")
        for name, value in self.constants.items():
            take_usual(body, name, value, count)
        count.rest = body or None
        return count

    def write(self, count: TokenCount, own: bool) -> Json:
        return restore({**self.constants, self.member: count.input_tokens}, count, own)


def without(body: Json, *members: str) -> Json:
    return {name: value for name, value in body.items() if name not in members}
