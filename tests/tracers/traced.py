"""Runs the application under one real tracer, and writes the export: `traced.py TRACER API URL FILE`.

Each tracer gives a context manager, which yields a wrapper for the SDK's client, and on leaving writes its records.
"""

import base64
import json
import os
import sys
from contextlib import contextmanager
from importlib import import_module

import application
from google.protobuf.json_format import MessageToJson
from opentelemetry import _logs, trace
from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

TRACER, API, URL, FILE = sys.argv[1:]
SDK = "langchain" if API.startswith("langchain") else {"chat": "openai", "responses": "openai"}.get(API, API)
# The official instrumentation names an older release of Google's SDK than the frameworks need.
OPTIONS = {"skip_dep_check": True} if API == "gemini" else {}
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
INSTRUMENTORS = {
    "opentelemetry": {
        "openai": "opentelemetry.instrumentation.genai.openai.OpenAIInstrumentor",
        "anthropic": "opentelemetry.instrumentation.genai.anthropic.AnthropicInstrumentor",
        "gemini": "opentelemetry.instrumentation.google_genai.GoogleGenAiSdkInstrumentor",
        "bedrock": "opentelemetry.instrumentation.genai.bedrock.BedrockInstrumentor",
    },
    "openllmetry": {
        "openai": "opentelemetry.instrumentation.openai.OpenAIInstrumentor",
        "anthropic": "opentelemetry.instrumentation.anthropic.AnthropicInstrumentor",
        "gemini": "opentelemetry.instrumentation.google_generativeai.GoogleGenerativeAiInstrumentor",
        "bedrock": "opentelemetry.instrumentation.bedrock.BedrockInstrumentor",
    },
    "openinference": {
        "openai": "openinference.instrumentation.openai.OpenAIInstrumentor",
        "anthropic": "openinference.instrumentation.anthropic.AnthropicInstrumentor",
        "gemini": "openinference.instrumentation.google_genai.GoogleGenAIInstrumentor",
        "bedrock": "openinference.instrumentation.bedrock.BedrockInstrumentor",
        "langchain": "openinference.instrumentation.langchain.LangChainInstrumentor",
    },
}


def unwrapped(client):
    return client


def write(records):
    with open(FILE, "a", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def as_json(message):
    """As a Collector's file exporter writes OTLP, with ids in hexadecimal."""

    def with_ids(members):
        return members | {name: base64.b64decode(value).hex() for name, value in members.items() if name.endswith("Id")}

    return json.loads(MessageToJson(message, use_integers_for_enums=True), object_hook=with_ids)


@contextmanager
def spans_as_otlp():
    exporter = InMemorySpanExporter()
    yield exporter
    write([as_json(encode_spans(exporter.get_finished_spans()))])


@contextmanager
def instrumented(*paths):
    with spans_as_otlp() as exporter:
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        for path in paths:
            module, _, name = path.rpartition(".")
            getattr(import_module(module), name)().instrument(**OPTIONS)
        yield unwrapped


@contextmanager
def events():
    """The official instrumentations, with their content in log events."""
    os.environ[CAPTURE] = "EVENT_ONLY"
    exporter, provider = InMemoryLogRecordExporter(), LoggerProvider()
    provider.add_log_record_processor(SimpleLogRecordProcessor(exporter))
    _logs.set_logger_provider(provider)
    with instrumented(INSTRUMENTORS["opentelemetry"][SDK]) as wrap:
        yield wrap
    write([as_json(encode_logs(exporter.get_finished_logs()))])


def nested():
    """Two tracers around one SDK, each of which has a span for every call."""
    return instrumented(INSTRUMENTORS["opentelemetry"][SDK], INSTRUMENTORS["openinference"][SDK])


@contextmanager
def logfire():
    import logfire

    with spans_as_otlp() as exporter:
        logfire.configure(
            send_to_logfire=False, console=False, additional_span_processors=[SimpleSpanProcessor(exporter)]
        )
        library = "pydantic_ai" if API.startswith("pydantic") else {"gemini": "google_genai"}.get(SDK, SDK)
        getattr(logfire, f"instrument_{library}")(**OPTIONS)
        yield unwrapped


@contextmanager
def langfuse():
    from langfuse import Langfuse

    with spans_as_otlp() as exporter:
        client = Langfuse(public_key="pk-dummy", secret_key="sk-dummy", base_url=URL, span_exporter=exporter)
        if SDK == "langchain":
            from langfuse.langchain import CallbackHandler

            yield lambda model: model.model_copy(update={"callbacks": [CallbackHandler()]})
        else:
            import_module("langfuse.openai")
            yield unwrapped
        client.flush()


@contextmanager
def langsmith():
    """The provider receives the runs."""
    from langchain_core.tracers.langchain import wait_for_all_tracers
    from langsmith import Client, tracing_context, wrappers

    client = Client(f"{URL}/langsmith", api_key="dummy", auto_batch_tracing=False)
    with tracing_context(enabled=True, client=client):
        yield unwrapped if SDK == "langchain" else getattr(wrappers, f"wrap_{SDK}")
    wait_for_all_tracers()


@contextmanager
def mlflow():
    import mlflow

    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    getattr(mlflow, SDK).autolog()
    yield unwrapped
    mlflow.flush_trace_async_logging()
    write(json.loads(each.to_json()) for each in mlflow.search_traces(return_type="list"))


os.environ[CAPTURE] = "SPAN_ONLY"
with instrumented(INSTRUMENTORS[TRACER][SDK]) if TRACER in INSTRUMENTORS else globals()[TRACER]() as wrap:
    hold = getattr(application, API)(URL, wrap)
    for name in application.SCENES:
        try:
            hold(application.Scene(name))
        except Exception:
            if name not in ("failed", "filtered", "streamed_broken"):  # Some frameworks raise for all three.
                raise
