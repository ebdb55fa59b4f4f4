"""Token counts and embeddings, at the providers that have them."""

import base64
import struct

from tests.support.provider.talk import Text, only, require

PATHS = {
    "openai-chat": {"/v1/embeddings": "embed"},
    "openai-responses": {"/v1/embeddings": "embed", "/v1/responses/input_tokens": "count"},
    "anthropic": {"/v1/messages/count_tokens": "count"},
    "gemini": {
        "/v1/models/{}:countTokens": "count",
        "/v1/models/{}:embedContent": "embed one",
        "/v1/models/{}:batchEmbedContents": "embed",
    },
    "bedrock": {"/model/{}/count-tokens": "count"},
}
_RESPONSES_MEMBERS = "model input instructions tools tool_choice parallel_tool_calls reasoning text truncation"


def tokens_in(prompt):
    """A token for each word, and a hundred for each tool."""
    texts = [prompt.system, *(part.text for turn in prompt.turns for part in turn.all(Text))]
    return len(" ".join(texts).split()) + 100 * len(prompt.tools)


def vector_of(text, dimensions=4):
    """Of length one. It points along the axis that the text's length chooses."""
    return [float(axis == len(text) % dimensions) for axis in range(dimensions)]


def count(wire, body, model):
    if wire.NAME == "anthropic":
        only(body, "model messages system tools tool_choice thinking output_config cache_control")
        return {"input_tokens": tokens_in(wire.read_request(body | {"max_tokens": 64_000}, model, False))}
    if wire.NAME == "openai-responses":
        prompt = wire.read_request(only(body, _RESPONSES_MEMBERS), model, False)
        return {"object": "response.input_tokens", "input_tokens": tokens_in(prompt)}
    if wire.NAME == "bedrock":
        inner = only(body["input"]["converse"], "messages system toolConfig additionalModelRequestFields")
        return {"inputTokens": tokens_in(wire.read_request(inner, model, False))}
    if inner := only(body, "contents generateContentRequest").get("generateContentRequest"):
        require(inner.pop("model") == f"models/{model}", "The request names another model than its path.")
    return {"totalTokens": tokens_in(wire.read_request(inner or body, model, False))}


def embed(wire, body, model, is_single):
    if wire.NAME != "gemini":
        return _embed_as_openai(only(body, "model input dimensions encoding_format user"))
    vectors = []
    for request in [body] if is_single else only(body, "requests")["requests"]:
        only(request, "model content outputDimensionality taskType title")
        require(request.get("model") in (f"models/{model}", is_single and None), "Each request names the path's model.")
        (part,) = request["content"]["parts"]
        # As Google's shortened vectors are, these are not of length one.
        vectors.append({"values": [x / 2 for x in vector_of(part["text"], request.get("outputDimensionality", 4))]})
    return {"embedding": vectors[0]} if is_single else {"embeddings": vectors}


def _embed_as_openai(body):
    texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
    vectors = [vector_of(text, body.get("dimensions", 4)) for text in texts]
    if body.get("encoding_format") == "base64":
        vectors = [base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode() for vector in vectors]
    items = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), len(" ".join(texts).split()))
    return {"object": "list", "data": items, "model": body["model"], "usage": usage}
