"""The translators under measurement, each from bytes to bytes.

`request`, `response` and `stream` do the set-up that a server would have done before the body arrives, and return
the function that is timed. A stream's takes all its chunks.
"""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import orjson

from milena.ir import TranslationError, Translator

MODELS = {"openai-chat": "gpt-5", "openai-responses": "gpt-5", "anthropic": "claude-sonnet-4-5"}
DONE = b"[DONE]"
ROOT = Path(__file__).parents[3]


def opening_request(format_name):
    """The request whose answer is being translated."""
    member = "input" if format_name == "openai-responses" else "messages"
    body = {"model": MODELS[format_name], member: [{"role": "user", "content": "Hello."}]}
    return body | {"max_tokens": 100} if format_name == "anthropic" else body


class Contender:
    refusal = Exception
    """What it raises for a body that it cannot translate."""

    def takes(self, source, target, kind, payload):
        return True

    def nanoseconds(self, source, target, kind, payload, clock=time.perf_counter_ns):
        translate = getattr(self, kind)(source, target)
        start = clock()
        translate(payload)
        return clock() - start


class Orjson(Contender):
    """The limit: parse and dump, and nothing between."""

    name = "orjson"

    def request(self, source, target):
        return lambda data: orjson.dumps(orjson.loads(data))

    response = request

    def stream(self, source, target):
        return lambda chunks: [orjson.dumps(orjson.loads(data)) for data in chunks if data != DONE]


class Milena(Contender):
    name, refusal = "Milena", TranslationError

    def __init__(self):
        routes = [(source, target) for source in MODELS for target in MODELS if source != target]
        self.translators = {route: Translator(*route, model=MODELS[route[1]], allow_loss="all") for route in routes}
        self.contexts = {
            (provider, caller): self.translators[caller, provider].request(opening_request(caller)).context
            for provider, caller in routes
        }

    def request(self, source, target):
        return self.translators[source, target].request

    def response(self, source, target):
        translator, context = self.translators[source, target], self.contexts[source, target]
        return lambda data: translator.response(data, context=context)

    def stream(self, source, target):
        translator, context = self.translators[source, target], self.contexts[source, target]

        def translate(chunks):
            stream = translator.stream(context=context)
            for data in chunks:
                stream.feed(data)
            stream.end()

        return translate


class Switchyard(Contender):
    """A release build of the crate in switchyard/, which times itself."""

    name, refusal = "Switchyard", ValueError

    def __init__(self):
        build = ROOT / "build/switchyard"
        manifest = Path(__file__).with_name("switchyard") / "Cargo.toml"
        options = ["--release", "--quiet", "--ignore-rust-version", "--manifest-path", manifest, "--target-dir", build]
        subprocess.run(["cargo", "build", *options], check=True)
        suffix = "dylib" if sys.platform == "darwin" else "so"
        self.time = ctypes.CDLL(str(build / f"release/libswitchyard_contender.{suffix}")).time_translation
        self.time.restype = ctypes.c_uint64

    def nanoseconds(self, source, target, kind, payload):
        formats, lines = list(MODELS), b"\n".join(payload) if kind == "stream" else payload
        kind_number = ("request", "response", "stream").index(kind)
        if nanoseconds := self.time(kind_number, formats.index(source), formats.index(target), lines):
            return nanoseconds
        raise ValueError("Switchyard refused the body")


class Rosetta(Contender):
    """It needs a new pipeline for each call. Making one is not charged to it."""

    name = "llm-rosetta"

    def __init__(self):
        from llm_rosetta import ConversionPipeline

        warnings.simplefilter("ignore")  # It reports some losses as warnings.
        self.pipeline = lambda caller, provider: ConversionPipeline(
            caller.replace("-", "_"), provider.replace("-", "_"), upstream_model=MODELS[provider]
        )

    def request(self, source, target):
        convert = self.pipeline(source, target).convert_request
        return lambda data: orjson.dumps(convert(orjson.loads(data)))

    def response(self, source, target):
        convert = self._awaiting_answer(source, target).convert_response
        return lambda data: orjson.dumps(convert(orjson.loads(data)))

    def stream(self, source, target):
        process = self._awaiting_answer(source, target).create_stream_processor().process_chunk
        return lambda chunks: [
            orjson.dumps(out) for data in chunks if data != DONE for out in process(orjson.loads(data))
        ]

    def _awaiting_answer(self, provider, caller):
        pipeline = self.pipeline(caller, provider)
        pipeline.convert_request(opening_request(caller))
        return pipeline


class LiteLLM(Contender):
    """Requests from Chat to Anthropic, through the two steps that `litellm.completion` takes before it calls."""

    name = "LiteLLM"

    def __init__(self):
        # Without these it fetches its tables when imported.
        os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
        from litellm.llms.anthropic.chat.transformation import AnthropicConfig

        self.config = AnthropicConfig()

    def takes(self, source, target, kind, payload):
        # It downloads linked media, so it is given no request that holds a URL.
        return (source, target, kind) == ("openai-chat", "anthropic", "request") and b"://" not in payload

    def request(self, source, target):
        def translate(data):
            body, model = orjson.loads(data), MODELS[target]
            messages = body.pop("messages")
            settings = self.config.map_openai_params(body, {}, model, drop_params=True)
            return orjson.dumps(self.config.transform_request(model, messages, settings, {"drop_params": True}, {}))

        return translate


def installed_peers():
    found = {
        Switchyard: shutil.which("cargo"),
        Rosetta: importlib.util.find_spec("llm_rosetta"),
        LiteLLM: importlib.util.find_spec("litellm") and importlib.util.find_spec("tokenizers"),
    }
    return [peer() for peer, is_there in found.items() if is_there]
