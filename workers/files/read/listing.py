"""Which files a run reads: those that are named, and the logs in a folder, under a glob or in an object store."""

import errno
import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from milena.workers.exchanges.otlp import protobuf
from milena.workers.files import own_outputs, stores
from milena.workers.files.exceptions import JobError
from milena.workers.files.read.containers import cassettes
from milena.workers.files.read.inputs import STANDARD_INPUT, open_stored

_ROTATION = r"([._-][0-9][0-9T_.:-]*)?"  # app.log.1, app.jsonl.2026-10-01, app.log-20261001
_LOG_NAME = re.compile(
    rf"\.(jsonl?|ndjson|z?har|sse|log|txt|out|[ct]sv|parquet|eval){_ROTATION}$|\.(gz|zst|bz2|xz)$", re.IGNORECASE
)
_MAY_BE_A_LOG = re.compile(r"\.(ya?ml|pb|binpb|bin|proto(buf)?|otlp)$", re.IGNORECASE)
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]{0,7}$", re.IGNORECASE)
_LOG_START = re.compile(rb"(\xef\xbb\xbf)?\s*(\{|\[\s*\{)|PAR1|\x1f\x8b|\x28\xb5\x2f\xfd")
# Files that lie among logs and hold no records of their own: a Bedrock job's manifest, the large bodies that a
# Bedrock log points to, and what Milena writes beside a batch.
_COMPANION = re.compile(
    r"(^|/)(manifest\.json\.out|data/[^/]+_(input|output)\.json\.gz"
    r"|.*\.(side(\.(unmarked-)?[a-z2-7]{6})?|missing)\.jsonl)$"
)
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Listing:
    files: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    earlier_outputs: list[str] = field(default_factory=list)


def list_files(paths: tuple[str, ...]) -> Listing:
    """A named file is always read. A folder or a glob gives its logs, sorted, at any depth."""
    listing = Listing()
    for path in paths:
        found = _remote_files(path) if stores.is_url(path) else _local_files(path)
        if found is None:
            listing.files.append(path)
            continue
        # A glob that ends in a name of its own, such as `*.dat`, has said which files are logs.
        is_chosen = is_glob(path) and not path.endswith(("*", "/"))
        logs = {file: None for file in found if not _COMPANION.search(file) and (is_chosen or _is_log(file))}
        if not logs:
            raise JobError(f"{path} holds no log files (.jsonl, .json, .csv, .parquet, .gz and the like); name them")
        outputs = own_outputs.among(list(logs))
        listing.files.extend(file for file in logs if file not in outputs)
        listing.earlier_outputs.extend(file for file in logs if file in outputs)
        listing.ignored.extend(file for file in found if file not in logs)
    return listing


def is_glob(path: str) -> bool:
    return bool(_WILDCARD.search(path)) and not os.path.exists(path)


def searched_folders(paths: tuple[str, ...]) -> list[Path]:
    """The local folders in which a later run with these arguments would find new files."""
    local = (path for path in paths if not stores.is_url(path))
    bases = (os.path.dirname(_WILDCARD.split(path)[0]) or "." if is_glob(path) else path for path in local)
    return [Path(base).resolve() for base in bases if os.path.isdir(base)]


def bodies_stored_apart(files: list[str]) -> list[str]:
    """The large bodies that Bedrock's logs among these files may point to."""
    folders = {os.path.dirname(file) for file in files if not stores.is_url(file)}
    return [str(path) for folder in folders for path in Path(folder, "data").glob("*_*put.json.gz")]


def _local_files(path: str) -> list[str] | None:
    """None for a single file."""
    if is_glob(path):
        matches = sorted(glob.glob(path, recursive=True))
    elif os.path.isdir(path):
        matches = [path]
    elif path == STANDARD_INPUT or os.path.exists(path):
        return None
    else:
        raise FileNotFoundError(errno.ENOENT, "does not exist", path)
    files = (_walk(Path(match), frozenset()) if os.path.isdir(match) else [Path(match)] for match in matches)
    return list(dict.fromkeys(file.as_posix() for each in files for file in each))


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in ancestors:
        return
    for entry in sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".")):
        if entry.is_dir():
            yield from _walk(entry, ancestors | {folder.resolve()})
        else:
            yield entry


def _remote_files(url: str) -> list[str] | None:
    store, path = stores.file_system(url)
    with stores.store_errors(url):
        if _WILDCARD.search(path):
            found = [name for name, about in store.glob(path, detail=True).items() if about["type"] == "file"]
        elif store.info(path)["type"] == "directory":
            found = store.find(path)
        else:
            return None
        base = len(_WILDCARD.split(path)[0].rstrip("/"))
        return [store.unstrip_protocol(name) for name in sorted(found) if "/." not in name[base:]]


def _is_log(file: str) -> bool:
    """By its name, or where that says little, as Spark's `part-00000` or `.yaml` does, by its first bytes."""
    if not stores.is_url(file) and not os.path.isfile(file):
        return False
    if _LOG_NAME.search(file):
        return True
    if not _EXTENSION.search(file) or _MAY_BE_A_LOG.search(file):
        with suppress(OSError), open_stored(file) as stored:
            head = stored.read(512)
            is_plain = not _EXTENSION.search(file) and _LOG_START.match(head)
            return bool(is_plain or protobuf.START.match(head) or cassettes.START.match(head.decode(errors="replace")))
    return False
