"""The errors for what a person has to put right."""


class SetupError(Exception):
    """The configuration, the cluster or the machine is not as Milena needs it. The message says what to change."""


class Unreachable(SetupError):
    """No broker answered. Unlike other set-up errors, this one may pass by itself."""


class TakenOver(SetupError):
    """Another run of a command has taken its transactional id."""


class ContractError(Exception):
    """A record breaks the contract. `code` is `bad-header`, `unknown-format` or `missing-key`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
