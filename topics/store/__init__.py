"""The store: what an HTTP API promises to keep, and bodies that are too large for a topic.

store.py       one caller's things, by kind and id; start here
ids.py         ids that cannot be guessed, and the names under which things lie
usage.py       a caller's limits, and the sweep of what has expired
files.py       threads, timeouts and errors, between those and a backend
backends/      a folder, a bucket, or another file system
exceptions.py  what a call that needs the store is told when it cannot have it
"""

from milena.topics.store.exceptions import (
    NoStore,
    NotStored,
    StoreError,
    StoreFull,
    StoreUnavailable,
    TooLarge,
    Unsupported,
)
from milena.topics.store.ids import new_id
from milena.topics.store.store import CallerStore, Store

__all__ = [
    "CallerStore",
    "NoStore",
    "NotStored",
    "Store",
    "StoreError",
    "StoreFull",
    "StoreUnavailable",
    "TooLarge",
    "Unsupported",
    "new_id",
]
