"""Importing what only an extra installs."""

import importlib
from typing import Any

from milena.workers.files.exceptions import JobError


def require(module: str, extra: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        advice = f"In Milena's folder, run: pip install '.[{extra}]'"
        raise JobError(f"{feature} needs the extra `{extra}`. {advice}") from None
