"""The options of `Dataset`'s file sources. The readers themselves are imported on first use."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from aiorun.data.formats.listing import Listing, Paths
from aiorun.data.stages.base import Node


class FileOptions(TypedDict, total=False):
    storage_options: Mapping[str, Any] | None


class ParquetOptions(FileOptions, total=False):
    columns: Sequence[str] | None


class RecordOptions(FileOptions, total=False):
    compression: str | None
    max_record_bytes: int


class JsonlOptions(RecordOptions, total=False):
    encoding: str


class LineOptions(JsonlOptions, total=False):
    skip_blank: bool


class CsvOptions(LineOptions, total=False):
    delimiter: str | None
    names: Sequence[str] | None
    types: Mapping[str, Callable[[str], Any]] | None
    skip_lines: int
    quoted: bool


_FORMATS: dict[str, tuple[str, str, type]] = {
    "read_lines": ("lines", "LineFormat", LineOptions),
    "read_jsonl": ("lines", "JsonlFormat", JsonlOptions),
    "read_csv": ("csv_rows", "CsvFormat", CsvOptions),
    "read_parquet": ("parquet", "ParquetFormat", ParquetOptions),
    "read_tfrecord": ("tfrecord", "TFRecordFormat", RecordOptions),
}


def read_files(name: str, paths: Paths, given: Mapping[str, Any]) -> Node:
    from aiorun.data.formats.stage import ReadFiles

    module, format_name, allowed = _FORMATS[name]
    if unknown := given.keys() - allowed.__annotations__.keys():
        choices = ", ".join(sorted(allowed.__annotations__))
        raise TypeError(f"{name} has no option {min(unknown)!r}: it takes {choices}")
    options = dict(given)
    listing = Listing.of(paths, options.pop("storage_options", None))
    make_format = getattr(importlib.import_module(f"aiorun.data.formats.{module}"), format_name)
    return ReadFiles(name=name, format=make_format(**options), listing=listing)
