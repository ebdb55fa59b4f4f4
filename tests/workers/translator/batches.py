"""Record batches in Kafka's own format, for those that no client library would write."""

import struct

from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import calc_crc32c


def batch(offset, *values, key=b"key", producer=-1, headers=(), edit=lambda raw: None):
    builder = DefaultRecordBatchBuilder(2, 0, producer >= 0, producer, 0, 0, 1 << 20)
    for index, value in enumerate(values):
        builder.append(index, 5, key, value, list(headers))
    raw = bytearray(builder.build())
    edit(raw)
    struct.pack_into(">q", raw, 0, offset)
    struct.pack_into(">I", raw, 17, calc_crc32c(bytes(raw[21:])))
    return bytes(raw)
