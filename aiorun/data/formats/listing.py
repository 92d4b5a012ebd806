"""Turns paths, folders, globs and URLs into a stable list of files."""

import contextlib
import dataclasses
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple, Self

from aiorun.data.formats.extras import need
from aiorun.errors import DataLossError, FailedPreconditionError, InvalidArgumentError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_WILDCARD = re.compile(r"[*?[]")
# Spark, Hadoop, Dask and macOS leave files with these names beside the data.
_BOOKKEEPING = re.compile(r"_SUCCESS|(_common)?_metadata|_(started|committed)_\d+|\..*\.crc|\._.*")
# What file systems call the thing that changes with a file's content, the most reliable first.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "last_modified", "Last-Modified", "created")


class File(NamedTuple):
    """A file as it was when listed. `name` is for messages, and `fs` is None for a local file."""

    name: str
    path: str
    size: int
    version: str
    fs: Any = None

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file, and check before and after reading that it is the one that was listed."""
        with (
            open(self.path, "rb", buffering=0) if self.fs is None else _open_remote(self) as stream
        ):
            self._check(stream)
            yield stream
            self._check(stream)

    def _check(self, stream: IO[bytes]) -> None:
        if self.fs is None:
            now = _local_file(self.path, os.fstat(stream.fileno()))
        else:
            self.fs.invalidate_cache(self.path)
            now = _remote_file(self.fs, self.path, self.fs.info(self.path))
        if (now.size, now.version) != (self.size, self.version):
            raise FailedPreconditionError(f"{self.name} has changed since iteration began")


@dataclasses.dataclass(eq=False)
class Listing:
    """The files that the user's patterns name. They are listed once, when first needed."""

    patterns: list[str]
    storage_options: Mapping[str, Any] = dataclasses.field(repr=False)
    directory: str = dataclasses.field(default_factory=os.getcwd)
    # Not cached_property, which in Python 3.11 would make all listings wait for one lock.
    _paths: list[str] = dataclasses.field(default_factory=list, init=False)
    _files: list[File] = dataclasses.field(default_factory=list, init=False)

    @classmethod
    def of(cls, paths: Paths, storage_options: Mapping[str, Any] | None) -> Self:
        if isinstance(paths, str | os.PathLike):
            paths = [paths]
        given = list(paths) if isinstance(paths, Iterable) else [paths]
        if not all(isinstance(path, str | os.PathLike) for path in given):
            raise TypeError(f"paths must be a path, a glob or a list of them, not {paths!r:.80}")
        if not given:
            raise InvalidArgumentError("paths is empty: there is no file to read")
        patterns = [os.path.expanduser(os.fsdecode(path)) for path in given]
        if not isinstance(paths, list | tuple):  # a set or Path.glob() has no dependable order
            patterns.sort()
        return cls(patterns, dict(storage_options or {}))

    def __str__(self) -> str:
        more = len(self.patterns) - 1
        return repr(public_name(self.patterns[0])) + (f" and {more} more" if more else "")

    def check_local(self) -> None:
        """Refuse a local pattern that matches nothing, without listing all that it matches."""
        for pattern in self.patterns:
            if "://" not in pattern and next(self._local_matches(pattern), None) is None:
                raise self._no_match(pattern)

    def anew(self) -> Self:
        return dataclasses.replace(self)

    @property
    def paths(self) -> list[str]:
        """Each file's path or URL, written as its pattern was."""
        self._paths = self._paths or [path for path, _ in self._matches()]
        return self._paths

    @property
    def files(self) -> list[File]:
        self._files = self._files or [file or self._stat(path) for path, file in self._matches()]
        return self._files

    def _stat(self, path: str) -> File:
        path = os.path.join(self.directory, path)
        return _local_file(path, os.stat(path))

    def _matches(self) -> list[tuple[str, File | None]]:
        found: list[tuple[str, File | None]] = []
        seen: set[str] = set()
        for pattern in self.patterns:
            matches: Mapping[str, File | None] = (
                self._remote_matches(pattern)
                if "://" in pattern
                else dict(self._local_matches(pattern))
            )
            if pattern in matches:  # a path that is written twice is meant twice
                new = {pattern}
            else:
                data = {path for path in matches if not _is_bookkeeping(path)}
                if not data:
                    raise self._no_match(pattern)
                new = data - seen  # globs may overlap by accident
            found += [(path, matches[path]) for path in sorted(new)]
            seen |= new
        return found

    def _local_matches(self, pattern: str) -> Iterator[tuple[str, File | None]]:
        """Yield each path, with its `File` if finding it has told us that much."""
        if os.path.isdir(whole := os.path.join(self.directory, pattern)):
            pattern = os.path.join(glob.escape(pattern), "**", "*")
        elif os.path.lexists(whole):  # its name may only look like a glob
            yield pattern, None
            return
        for match in glob.iglob(pattern, root_dir=self.directory, recursive=True):
            try:
                status = os.stat(whole := os.path.join(self.directory, match))
            except OSError:  # a broken link, which a reader must not pass over
                yield match, None
            else:
                if stat.S_ISREG(status.st_mode):
                    yield match, _local_file(whole, status)

    def _remote_matches(self, url: str) -> dict[str, File]:
        if url.startswith(("s3://", "s3a://")):
            need("s3fs", "s3")
        with _archive_errors(public_name(url)):
            fs, path = need("fsspec", "files").url_to_fs(url, **self.storage_options)
        fs.invalidate_cache()
        if _WILDCARD.search(path) and not url.startswith(("http://", "https://")):
            found = fs.glob(path, detail=True)
        elif (info := fs.info(path))["type"] == "directory":
            found = fs.find(path, detail=True)
        else:
            return {url: _remote_file(fs, path, info)}
        # A match keeps the pattern's host and password, and the archive that it lies in.
        inner, chain, outer = url.partition("::")
        inner = inner.rstrip("/")
        prefix = inner.removesuffix(path) if path and inner.endswith(path) else None
        return {
            (prefix + match if prefix else fs.unstrip_protocol(match)) + chain + outer: (
                _remote_file(fs, match, info)
            )
            for match, info in found.items()
            if info["type"] == "file"
        }

    def _no_match(self, pattern: str) -> InvalidArgumentError:
        where = "" if "://" in pattern else f" (the current folder is {self.directory})"
        return InvalidArgumentError(
            f"no file matches {public_name(pattern)!r}: check the path{where}, "
            "and write **/ to look in subfolders"
        )


def _is_bookkeeping(path: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(os.path.basename(path.partition("::")[0])))


def public_name(text: str) -> str:
    """Return a path or URL without the password or signature that it may carry."""
    return re.sub(r"(?<=://)[^/]*@|\?[^/]*=.*", "", text) if "://" in text else text


@contextlib.contextmanager
def _open_remote(file: File) -> Iterator[IO[bytes]]:
    with _archive_errors(file.name), file.fs.open(file.path, "rb", block_size=8 << 20) as stream:
        yield stream


@contextlib.contextmanager
def _archive_errors(name: str) -> Iterator[None]:
    """A URL may lead into a zip or tar archive, whose faults are those of the content."""
    import tarfile
    import zipfile
    import zlib

    try:
        yield
    except (zipfile.BadZipFile, tarfile.ReadError, zlib.error, EOFError) as error:
        raise DataLossError(f"{name}: the archive is cut short or corrupt ({error})") from error


def _local_file(path: str, status: os.stat_result) -> File:
    if not stat.S_ISREG(status.st_mode):
        raise InvalidArgumentError(f"{path} is a pipe or device: use Dataset.from_iterable for it")
    return File(path, path, status.st_size, str(status.st_mtime_ns))


def _remote_file(fs: Any, path: str, info: dict[str, Any]) -> File:
    name = public_name(fs.unstrip_protocol(path))
    if info["size"] is None:
        raise InvalidArgumentError(f"{name}: its server does not give its size; download it first")
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    return File(name, path, info["size"], str(version), fs)
