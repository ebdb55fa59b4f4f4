"""How each coding agent is pointed at the gateway, kept quiet, and run. docs/clients.md gives the same settings."""

import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

INSTALLED = Path(__file__).parents[2] / "build/agents/node_modules/.bin"
DUMMY_KEY = "dummy-key"
TIMEOUT_SECONDS = 300


def require_only_loopback():
    """Settings alone do not keep an agent from calling its maker."""
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], f"An agent could reach the network through {interfaces}. Run `make agents`."


class Agent:
    """An agent with an empty home of its own. With no `model`, it asks for its maker's usual one."""

    program: str
    format: str
    asks_again = True
    """After a cut stream. Otherwise it stops with the error."""
    keeps_signatures = True
    saves_signatures = True
    """Whether they outlast the process, and come back in a resumed conversation."""

    def __init__(self, folder, url, model=None):
        self.home, self.project, self.scratch = folder / "home", folder / "project", folder / "tmp"
        self.url, self.model = url, model
        for each in (self.home, self.project, self.scratch):
            each.mkdir()

    def configure(self):
        """Writes its files of settings, and gives its variables."""
        raise NotImplementedError

    def arguments(self, text, resume):
        raise NotImplementedError

    def say(self, text, resume=False):
        """Runs it to its end, and gives the CompletedProcess. `resume` continues its last conversation."""
        require_only_loopback()
        path = os.pathsep.join([str(Path(shutil.which("node")).parent), os.defpath])
        variables = {"HOME": self.home, "TMPDIR": self.scratch, "PATH": path, **self.configure()}
        command = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
        command += [str(INSTALLED / self.program), *self.arguments(text, resume)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=self.project, encoding="utf-8", start_new_session=True, **pipes) as process:
            try:
                output = process.communicate(timeout=TIMEOUT_SECONDS)
            finally:  # Some are launchers, whose child would outlive them.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return subprocess.CompletedProcess(command, process.returncode, *output)

    def _model_option(self):
        return ["--model", self.model] if self.model else []

    def _write(self, name, text):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)


class ClaudeCode(Agent):
    program, format = "claude", "anthropic"

    def configure(self):
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": DUMMY_KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
            "DISABLE_AUTOUPDATER": 1,
        }

    def arguments(self, text, resume):
        return ["-p", text, *self._model_option(), "--allowedTools", "Read", *(["--continue"] if resume else [])]


class Codex(Agent):
    program, format = "codex", "openai-responses"

    def configure(self):
        settings = f"""
            model_provider = "milena"
            web_search = "disabled"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false

            [model_providers.milena]
            name = "Milena"
            base_url = "{self.url}/v1"
            env_key = "MILENA_KEY"
            wire_api = "responses"
        """
        self._write(".codex/config.toml", settings)
        return {"MILENA_KEY": DUMMY_KEY}

    def arguments(self, text, resume):
        return ["exec", "--skip-git-repo-check", *self._model_option(), *(["resume", "--last"] if resume else []), text]


class GeminiCli(Agent):
    program, format = "gemini", "gemini"
    saves_signatures = False

    def configure(self):
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "general": {"enableAutoUpdate": False},
        }
        self._write(".gemini/settings.json", json.dumps(settings))
        return {"GOOGLE_GEMINI_BASE_URL": self.url, "GEMINI_API_KEY": DUMMY_KEY, "GEMINI_CLI_TRUST_WORKSPACE": "true"}

    def arguments(self, text, resume):
        return ["-p", text, *self._model_option(), *(["--resume", "latest"] if resume else [])]


class Opencode(Agent):
    program, format = "opencode", "anthropic"
    package = "@ai-sdk/anthropic"
    asks_again = False

    def configure(self):
        provider = {
            "npm": self.package,
            "options": {"baseURL": f"{self.url}/v1", "apiKey": DUMMY_KEY},
            "models": {self.model: {}},
        }
        self._write(".config/opencode/opencode.json", json.dumps({"provider": {"milena": provider}}))
        quiet = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
        return {f"OPENCODE_DISABLE_{name}": 1 for name in quiet}

    def arguments(self, text, resume):
        return ["run", "--model", f"milena/{self.model}", *(["--continue"] if resume else []), text]


class OpencodeOnChat(Opencode):
    format, package = "openai-chat", "@ai-sdk/openai-compatible"
    asks_again = True
    keeps_signatures = saves_signatures = False


AGENTS = {
    "claude": ClaudeCode,
    "codex": Codex,
    "gemini": GeminiCli,
    "opencode": Opencode,
    "opencode-chat": OpencodeOnChat,
}
