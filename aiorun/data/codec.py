"""The stored form of iterator state and disk caches; docs/state-format.md specifies it.

A header, then a JSON tree, then the raw bytes of the tree's arrays and byte strings in order.
Input may come from a stranger who computed a valid checksum, so decoding keeps three rules: no
byte is used twice, no length is believed before its bytes are there, and no user code runs.
"""

import functools
import itertools
import json
import math
import pathlib
import re
import struct
import sys
import time
import zlib
from collections.abc import Collection
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from aiorun.data.codec_classes import attributes_of, find_class, rebuild, remember, signature_of
from aiorun.data.codec_times import FIELDS, build_time, describe_time
from aiorun.errors import DataLossError, ResourceExhaustedError

MAGIC = b"AIOR"
VERSION = 1
MAX_BYTES = 1 << 30
MAX_DEPTH = 128

_HEADER = struct.Struct("<4sBQQ")  # magic, version, size of the tree, size of the raw bytes
_MAX_BRACKETS = 3 * MAX_DEPTH + 8  # one level of a value takes up to three of JSON
_BIG = 1 << 128  # larger ints go in hexadecimal, since decimal takes quadratic time to read
_JSON_ATOMS = frozenset({type(None), bool, float, str})
_PATHS = {
    cls.__name__: cls
    for cls in (
        pathlib.PosixPath,
        pathlib.WindowsPath,
        pathlib.PurePosixPath,
        pathlib.PureWindowsPath,
    )
}
_DTYPE = re.compile(r"[<>|](?:[biufcSUVMm]\d+(?:\[\w+\])?|[qQ])")
_TENSOR_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|(b?float|complex)(8_\w+|16|32|64|128)")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_NESTING = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_write_json = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":")
).encode


def encode(value: object, *, max_bytes: int = MAX_BYTES) -> bytes:
    """Return `value` as bytes that `decode` reads in any process and any later release.

    Raises TypeError for a type that cannot be stored, and ResourceExhaustedError for a value that
    is too large or too deep. Equal values need not give equal bytes: sets go in hash order.
    """
    encoder = _Encoder()
    tree = _write_json(encoder.pack(value, 0)).encode("utf-8", "surrogatepass")
    raw_size = sum(map(len, encoder.raw))
    if (size := _HEADER.size + len(tree) + raw_size + 4) > max_bytes:
        raise ResourceExhaustedError(f"cannot store {size:,} bytes: the limit is {max_bytes:,}")
    parts = [_HEADER.pack(MAGIC, VERSION, len(tree), raw_size), tree, *encoder.raw]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([*parts, checksum.to_bytes(4, "little")])


def decode(data: bytes | bytearray | memoryview, *, max_bytes: int = MAX_BYTES) -> Any:
    """Return the value that `encode` stored in `data`, or raise DataLossError with the cause."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"saved data must be bytes, not {type(data).__name__}")
    tree, raw = _open_envelope(memoryview(data).cast("B"), max_bytes)
    _check_nesting(tree)
    decoder = _Decoder(raw, patience=0.25 + 1e-6 * len(data))
    try:
        value = json.loads(tree.decode("utf-8", "surrogatepass"), object_hook=decoder.unpack)
    except (DataLossError, MemoryError):
        raise
    except Exception as error:  # whatever json, NumPy or torch makes of a forged tree
        raise DataLossError(f"the saved data is malformed: {str(error)[:200]}") from error
    if decoder.raw:
        raise DataLossError(f"the saved data is malformed: {len(decoder.raw):,} bytes are unused")
    return value


def _open_envelope(data: memoryview, max_bytes: int) -> tuple[bytes, memoryview]:
    if len(data) > max_bytes:
        raise DataLossError(f"the saved data is too large: {len(data):,} bytes, over {max_bytes:,}")
    if not MAGIC.startswith(start := bytes(data[:4])):
        raise DataLossError(f"this is not data that aiorun saved: it starts with {start!r}")
    if len(data) < _HEADER.size:
        raise DataLossError(f"the saved data is cut short: it has only {len(data)} bytes")
    _, version, tree_size, raw_size = _HEADER.unpack_from(data)
    if version != VERSION:
        raise DataLossError(
            f"the saved data has format version {version}, and this release reads {VERSION}: "
            "it is corrupt, or a newer release of aiorun-dataflow wrote it"
        )
    tree_end = _HEADER.size + tree_size
    if len(data) != (size := tree_end + raw_size + 4):
        fault = "is cut short" if len(data) < size else "has extra bytes"
        raise DataLossError(f"the saved data {fault}: {len(data):,} bytes instead of {size:,}")
    if zlib.crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise DataLossError("the saved data was altered: its checksum does not match")
    return bytes(data[_HEADER.size : tree_end]), data[tree_end:-4]


def _check_nesting(tree: bytes) -> None:
    """Refuse deep nesting before the JSON parser meets it, which could overflow the C stack."""
    if tree.count(b"[") + tree.count(b"{") <= _MAX_BRACKETS:
        return
    marks = tree.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])  # those outside strings
    if max(itertools.accumulate(map(_NESTING.__getitem__, brackets)), default=0) > _MAX_BRACKETS:
        raise DataLossError(f"the saved data is nested too deep: the limit is {MAX_DEPTH} levels")


class _Encoder:
    """Turns a value into a JSON tree, in which {"$tag": [arguments]} is whatever JSON lacks."""

    def __init__(self) -> None:
        self.raw: list[Any] = []

    def pack_all(self, values: Collection[Any], depth: int) -> list[Any]:
        if depth >= MAX_DEPTH:
            raise ResourceExhaustedError(
                f"cannot store a value that contains itself or is over {MAX_DEPTH} levels deep"
            )
        kinds = set(map(type, values))
        if kinds <= _JSON_ATOMS or (kinds == {int} and min(values) > -_BIG and max(values) < _BIG):
            return list(values)
        return [v if type(v) in _JSON_ATOMS else self.pack(v, depth + 1) for v in values]

    def pack(self, value: Any, depth: int) -> Any:
        cls: type = type(value)
        if cls in _JSON_ATOMS:
            return value
        if cls is int:
            return value if abs(value) < _BIG else {"$int": [hex(value)]}
        if cls is list:
            return self.pack_all(value, depth)
        if cls is dict:
            if set(map(type, value)) <= {str} and not _is_tagged(value):
                return dict(zip(value, self.pack_all(value.values(), depth), strict=True))
            _check_keys(value)
            return {"$dict": [self.pack_all(value, depth), self.pack_all(value.values(), depth)]}
        if cls in (tuple, set, frozenset):
            if cls is not tuple:
                _check_keys(value)
            return {f"${cls.__name__}": self.pack_all(value, depth)}
        if cls in (np.ndarray, np.memmap):
            return self.pack_array(value, depth)
        if cls in (bytes, bytearray):
            self.raw.append(value)
            return {f"${cls.__name__}": [len(value)]}
        if cls is complex:
            return {"$complex": [value.real, value.imag]}
        if cls in (Decimal, UUID):
            return {f"${cls.__name__.lower()}": [str(value)]}
        if cls in FIELDS:
            return {"$time": describe_time(value)}
        if cls in _PATHS.values():
            return {"$path": [cls.__name__, str(value)]}
        if cls in (np.str_, np.bytes_):  # as arrays they would lose their trailing zeros
            text = str.__str__(value) if cls is np.str_ else value.decode("latin-1")
            return {f"${cls.__name__}": [text]}
        if isinstance(value, np.generic):
            self.raw.append((array := np.asarray(value)).tobytes())
            return {"$scalar": [_describe_dtype(array.dtype)]}
        if (torch := sys.modules.get("torch")) and cls is torch.Tensor:
            return self.pack_tensor(value, torch)
        if signature := signature_of(cls):
            remember(signature, cls)
            attributes = {} if isinstance(value, tuple) else attributes_of(value)
            items = self.pack_all(value if isinstance(value, tuple) else attributes.values(), depth)
            return {"$object": [signature, list(attributes), items]}
        raise TypeError(
            f"cannot store a {cls.__module__}.{cls.__qualname__}: only plain data, dates, paths, "
            "arrays, CPU tensors, and namedtuples and dataclasses of them can be saved"
        )

    def pack_array(self, array: np.ndarray, depth: int) -> Any:
        if array.dtype.kind == "O" and set(map(type, array.flat)) <= {str, bytes}:
            return {"$strings": [self.pack_all(list(array.flat), depth), array.shape]}
        dtype = _describe_dtype(array.dtype)
        self.raw.append(array.tobytes())
        return {"$array": [dtype, array.shape]}

    def pack_tensor(self, tensor: Any, torch: Any) -> Any:
        dtype = str(tensor.dtype).removeprefix("torch.")
        dense = tensor.layout is torch.strided and not tensor.is_nested
        if not (dense and tensor.is_cpu and _TENSOR_DTYPE.fullmatch(dtype)):
            raise TypeError(
                f"cannot store a torch.Tensor of {dtype} on {tensor.device} with layout "
                f"{tensor.layout}: only dense, unquantised CPU tensors can be saved"
            )
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.view(tensor.shape).copy_(tensor.detach())
        self.raw.append(flat.view(torch.uint8).numpy().data if len(flat) else b"")
        return {"$tensor": [dtype, list(tensor.shape), tensor.requires_grad]}


class _Decoder:
    """Rebuilds each tagged node as the JSON parser finishes it, which is the order of `raw`."""

    def __init__(self, raw: memoryview, patience: float) -> None:
        self.raw = raw
        self.patience = patience

    def unpack(self, node: dict[str, Any]) -> Any:
        if not _is_tagged(node):
            return node
        ((tag, arguments),) = node.items()
        match tag, arguments:
            case "$tuple", list():
                return tuple(arguments)
            case "$bytes", [int(size)]:
                return bytes(self.take(size))
            case "$bytearray", [int(size)]:
                return bytearray(self.take(size))
            case "$array", [dtype, list(shape)]:
                return self.array(_build_dtype(dtype), shape)
            case "$strings", [list(items), list(shape)] if set(map(type, items)) <= {str, bytes}:
                return np.array(items, object).reshape(_checked_shape(shape))
            case "$scalar", [dtype]:
                return self.array(_build_dtype(dtype), [])[()]
            case "$object", [str(signature), list(names), list(items)]:
                return rebuild(find_class(signature), names, items)
            case "$dict", [list(keys), list(values)]:
                return self.fill({}, keys, list(zip(keys, values, strict=True)))
            case "$set", list():
                return self.fill(set(), arguments, arguments)
            case "$frozenset", list():
                return frozenset(self.fill(set(), arguments, arguments))
            case "$int", [str(digits)]:
                return int(digits, 16)
            case "$complex", [float(real), float(imaginary)]:
                return complex(real, imaginary)
            case "$decimal", [str(text)]:
                return Decimal(text)
            case "$uuid", [str(text)]:
                return UUID(text)
            case "$time", list():
                return build_time(arguments)
            case "$path", [str(kind), str(text)]:
                return _PATHS[kind](text)
            case "$str_", [str(text)]:
                return np.str_(text)
            case "$bytes_", [str(text)]:
                return np.bytes_(text.encode("latin-1"))
            case "$tensor", [str(dtype), list(shape), bool(grad)] if _TENSOR_DTYPE.fullmatch(dtype):
                return self.tensor(dtype, shape).requires_grad_(grad)
        raise ValueError(f"bad entry {tag!r}")

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.raw):
            raise ValueError("an entry claims more bytes than there are")
        taken, self.raw = self.raw[:size], self.raw[size:]
        return taken

    def take_items(self, itemsize: int, shape: list[int]) -> bytearray:
        return bytearray(self.take(itemsize * math.prod(_checked_shape(shape))))

    def array(self, dtype: np.dtype[Any], shape: list[int]) -> np.ndarray:
        return np.ndarray(shape, dtype, self.take_items(dtype.itemsize, shape))

    def tensor(self, name: str, shape: list[int]) -> Any:
        if (torch := sys.modules.get("torch")) is None:
            raise DataLossError("the saved data holds a tensor: import torch before loading it")
        dtype = vars(torch)[name]
        if data := self.take_items(dtype.itemsize, shape):
            return torch.frombuffer(data, dtype=dtype).view(shape).clone()
        return torch.empty(shape, dtype=dtype, device="cpu")

    def fill(self, table: Any, keys: list[Any], entries: list[Any]) -> Any:
        """Fill a dict or set. Numbers hash predictably, so forged keys can take quadratic time."""
        _check_keys(keys)
        for start in range(0, len(entries), 64):
            began = time.thread_time()
            table.update(entries[start : start + 64])
            # The cap keeps one long garbage collection from passing for an attack.
            self.patience -= min(time.thread_time() - began, 0.02)
            if self.patience < 0:
                raise ValueError("too many keys have colliding hashes")
        return table


def _is_tagged(node: dict[str, Any]) -> bool:
    return len(node) == 1 and next(iter(node)).startswith("$")


def _checked_shape(shape: list[int]) -> tuple[int, ...]:
    for size in shape:
        if len(shape) > 64 or type(size) is not int or not 0 <= size < 1 << 63:
            raise ValueError("bad shape")
    return tuple(shape)


def _check_keys(keys: Collection[Any]) -> None:
    """Refuse keys whose hashing or comparison would run a method of the user's."""
    for cls in set(map(type, keys)):
        if issubclass(cls, tuple) and (cls.__hash__, cls.__eq__) == (tuple.__hash__, tuple.__eq__):
            _check_keys([item for key in keys if type(key) is cls for item in key])
        elif cls is int and max(key.bit_length() for key in keys if type(key) is int) > 1 << 14:
            # Comparing one with a Decimal takes quadratic time.
            raise TypeError("cannot store an int of over 16,384 bits as a dict's key or in a set")
        elif signature_of(cls):
            raise TypeError(f"cannot store a {cls.__qualname__} as a dict's key or a set's member")


def _describe_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return [_describe_dtype(dtype.base), dtype.shape]
    if (
        dtype.fields is not None
        and dtype.names is not None
        and len(dtype.fields) == len(dtype.names)
    ):
        fields = [
            [name, _describe_dtype(dtype[name]), dtype.fields[name][1]] for name in dtype.names
        ]
        return [dtype.itemsize, fields]
    return _type_string(dtype, dtype.char)


@functools.lru_cache(256)
def _type_string(dtype: np.dtype[Any], char: str) -> str:
    """`char` tells `long long` from `long`, whose dtypes are equal."""
    text = dtype.str[0] + char if char in "qQ" else dtype.str
    if not _DTYPE.fullmatch(text) or np.dtype(text) != dtype:
        raise TypeError(f"cannot store a NumPy array or scalar of dtype {dtype}")
    return text


def _build_dtype(description: Any) -> np.dtype[Any]:
    spec: Any
    match description:
        case str() if _DTYPE.fullmatch(description):
            spec = description
        case [int(itemsize), list(fields)]:
            spec = {
                "names": [name for name, _, _ in fields],
                "formats": [_build_dtype(inner) for _, inner, _ in fields],
                "offsets": [offset for _, _, offset in fields],
                "itemsize": itemsize,
            }
        case [base, list(shape)]:
            spec = (_build_dtype(base), _checked_shape(shape))
        case _:
            raise ValueError("bad dtype")
    dtype: np.dtype[Any] = np.dtype(spec)
    return dtype
