"""Libraries that only some users need are extras. A feature whose extra is missing says which to install."""

import importlib
from typing import Any

from milena.topics.exceptions import SetupError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise SetupError(f"This needs the extra `{extra}`. In Milena's folder, run: pip install '.[{extra}]'") from None
