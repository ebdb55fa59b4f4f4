"""Keeps apart the answers to a request that went to several targets.

Those answers share the request's key, and their chunks interleave. Each carries its *branch* in its context. Within
the worker, such an answer is known by its key with a mark of the branch added. Whatever is written has the key alone.
"""

from typing import Final, overload
from zlib import crc32

from milena.ir import Context
from milena.topics.contract import PROVIDER, PROVIDER_MODEL, REPLY_PARTITION, REQUEST_LOSSES, TARGET, Header

_MARK: Final = b"\0milena-branch\0"
_SUFFIX_BYTES: Final = len(_MARK) + 4


def branch_key(key: bytes, branch: str) -> bytes:
    return record_key(key) + _MARK + crc32(branch.encode()).to_bytes(4)


@overload
def record_key(key: bytes) -> bytes: ...
@overload
def record_key(key: bytes | None) -> bytes | None: ...
def record_key(key: bytes | None) -> bytes | None:
    return key[:-_SUFFIX_BYTES] if key and key[-_SUFFIX_BYTES:-4] == _MARK else key


def answer_labels(context: Context) -> list[Header]:
    """Headers for an answer, from its context, which is all that an executor is sure to have copied."""
    labels = {
        PROVIDER: context.provider,
        PROVIDER_MODEL: context.provider_model if context.provider else None,
        REQUEST_LOSSES: ",".join(context.losses) or None,
        TARGET: context.branch,
        REPLY_PARTITION: context.reply_partition,
    }
    return [(name, str(value).encode()) for name, value in labels.items() if value is not None]
