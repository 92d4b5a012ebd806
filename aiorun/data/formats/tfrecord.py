"""TFRecord: byte strings, each framed by its length and two checksums."""

import functools
import struct
from collections.abc import Callable, Generator, Iterator
from typing import Any

from aiorun.data.formats.base import Mark, Part, Piece, too_large
from aiorun.data.formats.extras import need
from aiorun.data.formats.listing import File
from aiorun.data.formats.streams import Stream, StreamFormat, advice_on
from aiorun.errors import DataLossError

_HEADER = struct.Struct("<QI")  # the length and its checksum
_FOOTER = struct.Struct("<I")  # the data's checksum


class TFRecordFormat(StreamFormat):
    def read(self, file: File, mark: Mark, part: Part) -> Generator[Piece, None, None]:
        with file.open() as raw:
            yield from self._pieces(Stream(file, raw, self.compression_of(file)), mark.offset)

    def _pieces(self, stream: Stream, offset: int) -> Iterator[Piece]:
        crc = need("google_crc32c", "tfrecord").value
        held: list[bytes] = []
        missing = _HEADER.size  # how many more bytes the next record is known to need
        for chunk in stream.chunks(offset):
            held.append(chunk)
            if (missing := missing - len(chunk)) > 0:
                continue
            data, mark, at = b"".join(held), Mark(offset), 0
            size = len(data)
            records: list[Any] = []
            while (end := (start := at + 12)) <= size:
                length = _checked_length(data[at:start], crc)
                if length is None or length > self.max_record_bytes:
                    yield mark, records
                    raise self._bad_length(stream, offset + at, length)
                if (end := start + length + 4) > size:
                    break
                record = data[start : end - 4]
                if _mask(crc(record)) == _FOOTER.unpack_from(data, end - 4)[0]:
                    records.append(record)
                else:
                    yield mark, records
                    where = f"{stream.name}, offset {offset + at}"
                    yield mark, DataLossError(f"{where}: the record's checksum does not match")
                    records = []
                at = end
            yield mark, records
            held, offset, missing = [data[at:]], offset + at, end - size
        if any(held):
            raise DataLossError(f"{stream.name}, offset {offset}: the last record is cut short")

    def _bad_length(self, stream: Stream, offset: int, length: int | None) -> Exception:
        where = f"{stream.name}, offset {offset}"
        if length is not None:
            return too_large(where, "the record", self.max_record_bytes)
        hint = "" if offset else f"; {advice_on(stream.head) or 'it may not be a TFRecord file'}"
        return DataLossError(f"{where}: the checksum of the record's length does not match{hint}")


def _mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(4096)  # lengths repeat
def _checked_length(header: bytes, crc: Callable[[bytes], int]) -> int | None:
    length, checksum = _HEADER.unpack(header)
    return length if _mask(crc(header[:8])) == checksum else None
