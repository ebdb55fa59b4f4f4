"""Every pair of formats, as times the cost of parsing and dumping the same bodies. It shows a slow path at a glance."""

import statistics
import time

import orjson

from milena.ir import TranslationError, Translator, format_names
from tests.benchmarks.core.contenders import DONE, Orjson

MODELS = {"anthropic": "claude-sonnet-4-5", "bedrock": "anthropic.claude-sonnet-4-5", "gemini": "gemini-3-pro"}
MODELS |= {"gemini-interactions": "gemini-3-pro", "openai-chat": "gpt-5", "openai-responses": "gpt-5"}
BODIES_OF_A_KIND = 150


def bodies_by_format(logs):
    """For each format and kind, some bodies. Those of the IR are made from the others."""
    found = {}
    for log in logs:
        for exchange in map(orjson.loads, filter(bytes.strip, log.read_bytes().splitlines())):
            bodies = {kind: orjson.dumps(exchange[kind]) for kind in ("request", "response") if exchange.get(kind)}
            if exchange.get("chunks"):
                bodies["stream"] = [DONE if chunk == "[DONE]" else orjson.dumps(chunk) for chunk in exchange["chunks"]]
            for kind, body in bodies.items() if (exchange.get("status") or 200) < 400 else ():
                found.setdefault((exchange.get("format"), kind), []).append(body)
    found = {key: bodies[:: len(bodies) // BODIES_OF_A_KIND + 1] for key, bodies in found.items()}
    for (source, kind), bodies in list(found.items()):
        to_ir = translation(Translator(source, "ir"), kind)
        found.setdefault(("ir", kind), []).extend(filter(None, map(to_ir, bodies[::6])))
    return found


def translation(translator, kind):
    def translate(body):
        try:
            return (translator.stream().feed_all(body) if kind == "stream" else getattr(translator, kind)(body)).data
        except TranslationError:
            return None

    return translate


def least_time(function, body):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        function(body)
        times.append(time.perf_counter() - start)
    return min(times)


def print_routes(logs):
    bodies, names = bodies_by_format(logs), format_names()
    for kind in ("request", "response", "stream"):
        print(f"\n{kind + ', median times orjson':32}", *(f"{name[-12:]:>12}" for name in names))
        limit = getattr(Orjson(), kind)(None, None)
        for source in (name for name in names if bodies.get((name, kind))):
            ratios = []
            for target in names:
                translate = translation(Translator(source, target, model=MODELS.get(target), allow_loss="all"), kind)
                each = [least_time(translate, body) / least_time(limit, body) for body in bodies[source, kind]]
                ratios.append(statistics.median(each))
            print(f"  from {source:25}", *(f"{ratio:12.1f}" for ratio in ratios))
