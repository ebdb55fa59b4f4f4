"""What can go wrong with a whole run, and the words in which a run gives advice."""

import importlib
from typing import Any

from milena.ir import OptionNames
from milena.workers.exchanges.exceptions import Vocabulary

COMMAND_LINE = Vocabulary(OptionNames("--from", "--model", "use --allow-loss "), "--field", "--field request=PATH")


class JobError(Exception):
    """The run cannot start or go on. The message says what to change."""


class MissingExtra(JobError):
    """A library that the run needs is not installed."""


def require(module: str, extra: str, feature: str) -> Any:
    """Import what only an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        advice = f"In Milena's folder, run: pip install '.[{extra}]'"
        raise MissingExtra(f"{feature} needs the extra `{extra}`. {advice}") from None
