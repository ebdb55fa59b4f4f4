"""A store in a bucket, through obstore, which takes the endpoint and the credentials from the environment.

fsspec's own package for S3 cannot be installed beside a current botocore, which Bedrock needs. obstore's adapter for
fsspec gives no time with a read or a listing, and keeps a write that failed half-way. So obstore is used directly.
"""

import os
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, BinaryIO

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import from_url

from milena.topics.exceptions import SetupError
from milena.topics.store.backends.base import PIECE_BYTES, Entry

if TYPE_CHECKING:
    from obstore import ObjectMeta

_AWS_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


class Bucket:
    def __init__(self, url: str, timeout: float) -> None:
        # obstore does not know this variable, and would ask the machine's metadata service all the same.
        may_not_ask = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
        if url.startswith("s3") and may_not_ask and not any(map(os.environ.get, _AWS_CREDENTIALS)):
            raise SetupError("store.url needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        try:
            self._objects = from_url(
                url,
                client_options={
                    "allow_http": True,  # Only an endpoint that is written with http:// is reached so.
                    "timeout": timedelta(days=1),  # A download takes as long as its reader does.
                    "read_timeout": timedelta(seconds=3 * timeout),
                },
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=timeout / 2)},
            )
        except (BaseError, ValueError) as error:
            raise SetupError(f"store.url: {str(error).splitlines()[0]}") from None

    def prepare(self) -> None:
        """A bucket has no folders, and Milena makes no bucket."""

    def stat(self, path: str) -> Entry:
        return _entry(self._objects.head(path))

    def read(self, path: str, start: int) -> tuple[Entry, Iterator[bytes]]:
        if start and (entry := self.stat(path)).size <= start:  # Such a range would be refused.
            return entry, iter(())
        found = self._objects.get(path, options={"range": {"offset": start}} if start else None)
        return _entry(found.meta), map(bytes, found.stream(PIECE_BYTES))

    def write(self, path: str, content: bytes | BinaryIO) -> None:
        self._objects.put(path, content, max_concurrency=2)

    def create(self, path: str, content: bytes) -> None:
        try:
            self._objects.put(path, content, mode="create")
        except AlreadyExistsError:
            self.stat(path)  # S3 says the same of a write that is only under way, and may yet fail.
            raise FileExistsError from None

    def delete(self, paths: list[str]) -> None:
        try:
            self._objects.delete(paths)
        except FileNotFoundError:  # Google and Azure say so. The next sweep finds any that were passed over.
            return

    def walk(self, folder: str) -> Iterator[Entry]:
        return (_entry(each) for page in self._objects.list(folder, chunk_size=1000) for each in page)

    def folders(self, folder: str) -> list[str]:
        return [path.rpartition("/")[2] for path in self._objects.list_with_delimiter(folder)["common_prefixes"]]

    def spool(self) -> BinaryIO:
        return tempfile.TemporaryFile()


def _entry(meta: "ObjectMeta") -> Entry:
    return Entry(meta["path"], meta["size"], meta["last_modified"].timestamp())
