"""What the store raises. No message holds an id, a path or anything that was stored."""


class NotStored(Exception):
    """This caller has no such thing: it never had, or the thing was deleted or has expired."""


class StoreError(Exception):
    """The store cannot do what was asked. The message is for the caller."""


class StoreUnavailable(StoreError):
    """It does not answer, or refuses Milena. That may pass."""


class StoreFull(StoreError):
    """It has no room, or the caller is at a limit."""


class TooLarge(StoreFull):
    """No wait and no deletion will make room for this thing."""


class Unsupported(StoreError):
    """This kind of store can never do that."""


class NoStore(StoreError):
    """The configuration has none."""

    def __init__(self, feature: str) -> None:
        super().__init__(
            f'{feature} needs a store. Add [store] url = "FOLDER or s3://BUCKET/PATH" to the configuration, '
            "or use `milena up`, which has one."
        )
