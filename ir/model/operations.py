"""What an API does besides chat: it counts a request's tokens, and it makes embeddings."""

from typing import Literal, TypeAlias, get_args

from milena.ir.model.answer import Usage
from milena.ir.model.content import Part
from milena.ir.model.node import Document, Node

Operation: TypeAlias = Literal["chat", "count_tokens", "embeddings"]
OPERATIONS: tuple[Operation, ...] = get_args(Operation)


class TokenCount(Document, tag="token_count"):
    """The answer to a count, whose request is an ordinary `Request`."""

    input_tokens: int


class EmbeddingInput(Node):
    """What one vector is made of: content, or the ids of one model's tokens."""

    parts: list[Part]
    tokens: tuple[int, ...] | None = None
    dimensions: int | None = None
    task: str | None = None
    """What the vector is for, in Google's words, such as `RETRIEVAL_QUERY`."""
    title: str | None = None


class EmbeddingRequest(Document, tag="embedding_request"):
    inputs: list[EmbeddingInput]
    model: str | None = None
    is_single: bool = False
    """The caller expects one vector, and not a list of them."""
    encoding: str | None = None
    """`float` or `base64`."""
    user: str | None = None


class Embedding(Node):
    values: tuple[float, ...]


class EmbeddingResponse(Document, tag="embedding_response"):
    embeddings: list[Embedding]
    """In the order of the inputs."""
    model: str | None = None
    usage: Usage | None = None
    is_single: bool = False
    encoding: str | None = None
