"""The error for everything that a person has to put right."""


class SetupError(Exception):
    """The configuration, the cluster or the machine is not as Milena needs it. The message says what to change."""


class Unreachable(SetupError):
    """No broker answered. Unlike other set-up errors, this one may pass by itself."""
