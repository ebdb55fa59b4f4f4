"""What can go wrong with a whole run, and with one record of it."""

from milena.ir import OptionNames

COMMAND_LINE = OptionNames("--from", "--model", "use --allow-loss ")
"""For the advice in the core's errors."""


class JobError(Exception):
    """The run cannot start or go on. The message says what to change."""


class Rejected(Exception):
    """This record should have been translated and cannot be. The cause never quotes a payload."""

    def __init__(self, code: str, cause: str) -> None:
        super().__init__(cause)
        self.code = code


class Skipped(Exception):
    """This record holds nothing for this run, as an image fetched in a HAR does. The reason is a fixed phrase."""
