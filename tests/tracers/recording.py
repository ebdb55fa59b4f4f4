"""Records what a real tracer exports, beside what the provider saw."""

import subprocess
import threading
from pathlib import Path

from tests.tracers.provider import Provider
from tests.workers.files.support import save

HERE = Path(__file__).parent
PYTHON = HERE.parents[1] / "build/tracers/bin/python"
SDKS = ("chat", "responses", "anthropic", "gemini", "bedrock")
LANGCHAIN = tuple(f"langchain_{api}" for api in SDKS[:4])
APIS = {
    "opentelemetry": SDKS,
    "events": SDKS,
    "openllmetry": SDKS,
    "openinference": (*SDKS, *LANGCHAIN),
    "nested": SDKS[:3],
    "logfire": (*SDKS[:4], "pydantic_responses", "pydantic_anthropic", "pydantic_gemini"),
    "mlflow": (*SDKS, *LANGCHAIN),
    "langfuse": (*SDKS[:2], *LANGCHAIN),
    "langsmith": (*SDKS[:4], *LANGCHAIN),
}
KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
QUIET = dict.fromkeys(("DO_NOT_TRACK", "MLFLOW_DISABLE_TELEMETRY", "AWS_EC2_METADATA_DISABLED"), "true")


def record(tracer, api, folder):
    """Returns the export, and the provider's own log."""
    export = folder / "export.jsonl"
    environment = dict.fromkeys(KEYS, "dummy") | QUIET | {"HOME": str(folder)}
    environment["PYTHONPYCACHEPREFIX"] = str(PYTHON.parents[1] / "cache")
    with Provider() as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        command = [PYTHON, HERE / "traced.py", tracer, api, provider.url, export]
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
        provider.shutdown()
    assert done.returncode == 0, done.stderr[-3000:]
    if provider.runs:
        save(export, *provider.runs.values())
    return export, save(folder / "seen.jsonl", *provider.calls)
