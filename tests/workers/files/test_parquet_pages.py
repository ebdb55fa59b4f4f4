"""Milena's own reader of long texts gives what pyarrow gives. Their memory is measured in benchmarks/files.py."""

import io
import random

import polars
import pyarrow
import pyarrow.parquet
import pytest

from milena.workers.files.read.containers import parquet_pages
from milena.workers.files.read.containers.parquet import parquet_records

RANDOM = random.Random(1)
TEXTS = [RANDOM.choice([None, "", "Žižkov", "a" * 300, f"tram {number}"]) for number in range(300)]
TABLE = pyarrow.table(
    {
        "turns": [[{"role": "user", "number": number}] for number in range(340)],
        "a.text": [None] * 40 + TEXTS,
        "number": range(340),
        "same": ["same"] * 340,
        "none": pyarrow.array([None] * 340, pyarrow.string()),
        "bytes": [b"\xff", b"text"] * 170,
    }
)
REQUIRED = TABLE.select(["same"]).cast(pyarrow.schema([pyarrow.field("same", pyarrow.string(), nullable=False)]))


def written(table, **options):
    pyarrow.parquet.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def read(data):
    return list(parquet_records(io.BytesIO(data), is_stored=True))


def take_all_texts_for_long(monkeypatch):
    monkeypatch.setattr(parquet_pages, "LARGE_CHUNK_BYTES", 0)
    monkeypatch.setattr(parquet_pages, "LONG_VALUE_BYTES", 0)


def assert_read_alike(data, monkeypatch):
    by_pyarrow = read(data)
    take_all_texts_for_long(monkeypatch)
    assert "same" in parquet_pages.long_text_columns(pyarrow.parquet.ParquetFile(io.BytesIO(data)), io.BytesIO(data))
    assert (read(data), len(by_pyarrow)) == (by_pyarrow, 340)


@pytest.mark.parametrize("table", [TABLE, REQUIRED], ids=["mixed", "required"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    "options",
    [
        *({"compression": name} for name in ("snappy", "zstd", "gzip", "brotli", "none")),
        {"use_dictionary": False, "write_page_checksum": True},
        {"row_group_size": 150, "write_batch_size": 20, "data_page_size": 10, "dictionary_pagesize_limit": 400},
    ],
    ids=str,
)
def test_pyarrows_files(table, version, options, monkeypatch):
    assert_read_alike(written(table, data_page_version=version, **options), monkeypatch)


def test_a_file_of_polars(monkeypatch):
    polars.from_arrow(TABLE).write_parquet(file := io.BytesIO())
    assert_read_alike(file.getvalue(), monkeypatch)


@pytest.mark.parametrize("compression", ["snappy", "none"])
@pytest.mark.parametrize("by_pyarrow", [False, True])
def test_damage_gives_every_row_or_a_fault(compression, by_pyarrow, monkeypatch):
    if not by_pyarrow:
        take_all_texts_for_long(monkeypatch)
    data = written(pyarrow.table({"text": ["a", None, "b", "a"]}), compression=compression)
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    for place in range(4, footer):
        records = read(data[:place] + bytes([data[place] ^ 0x55]) + data[place + 1 :])
        assert records[-1].fault or len(records) == 4


@pytest.mark.parametrize("by_pyarrow", [False, True])
def test_a_damaged_footer_does_not_end_the_process(by_pyarrow, monkeypatch):
    if not by_pyarrow:
        take_all_texts_for_long(monkeypatch)
    data = written(pyarrow.table({"text": ["a", None, "b", "a"]}), store_schema=False)
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    for place in range(footer, len(data) - 8):
        records = read(data[:place] + bytes([data[place] ^ 0x55]) + data[place + 1 :])
        assert records[-1].fault or len(records) == 4


def test_a_page_that_claims_more_than_its_column_has_is_not_given_the_room(monkeypatch):
    take_all_texts_for_long(monkeypatch)
    monkeypatch.setattr(parquet_pages, "_unpack", lambda *_: pytest.fail("the page was unpacked"))
    data = written(pyarrow.table({"text": ["a" * 100]}), use_dictionary=False, data_page_version="1.0")
    assert data[4:7] == b"\x15\x00\x15"  # The page's size follows, in two bytes.
    assert read(data[:8] + b"\x7f" + data[9:])[-1].fault
