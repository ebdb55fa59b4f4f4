"""The error for everything that a person has to put right."""


class SetupError(Exception):
    """The configuration, the cluster or the machine is not as Milena needs it. The message says what to change."""
