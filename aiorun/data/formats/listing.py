"""Turns paths, globs and URLs into a stable list of files, each stamped to show a later change."""

import contextlib
import dataclasses
import errno
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from aiorun.data.formats.extras import need
from aiorun.errors import FailedPreconditionError, InvalidArgumentError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_WILDCARD = re.compile(r"[*?[]")
# What file systems call the thing that changes with a file's content, the most reliable first.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "last_modified", "Last-Modified", "created")


@dataclasses.dataclass(frozen=True)
class File:
    """A file as it was when listed. `name` is for messages, and `fs` is None for a local file."""

    name: str
    path: str
    size: int
    version: str
    fs: Any = None

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file, and check before and after reading that it is the one that was listed."""
        if self.fs is None:
            with open(self.path, "rb") as stream:
                self._check(_local_file(self.path, os.fstat(stream.fileno())))
                yield stream
                self._check(_local_file(self.path, os.fstat(stream.fileno())))
        else:
            self._check(self._remote_now())
            with self.fs.open(self.path, "rb", block_size=8 << 20) as stream:
                yield stream
            self._check(self._remote_now())

    def _remote_now(self) -> "File":
        self.fs.invalidate_cache(self.path)
        return _remote_file(self.fs, self.path, self.fs.info(self.path))

    def _check(self, now: "File") -> None:
        if (now.size, now.version) != (self.size, self.version):
            raise FailedPreconditionError(f"{self.name} has changed since iteration began")


class Patterns:
    """The paths that the user gave. Making one touches no file."""

    def __init__(self, paths: Paths, storage_options: Mapping[str, Any] | None) -> None:
        if isinstance(paths, str | os.PathLike):
            paths = [paths]
        given = list(paths) if isinstance(paths, Iterable) else [paths]
        if not all(isinstance(path, str | os.PathLike) for path in given):
            raise TypeError(f"paths must be a path, a glob or a list of them, not {paths!r:.80}")
        if not given:
            raise InvalidArgumentError("paths is empty: there is no file to read")
        self.texts = [os.path.expanduser(os.fsdecode(path)) for path in given]
        if not isinstance(paths, list | tuple):  # a set or Path.glob() has no dependable order
            self.texts.sort()
        self.directory = os.getcwd()
        self.storage_options = dict(storage_options or {})
        self.any_remote = any("://" in text for text in self.texts)

    def __str__(self) -> str:
        more = len(self.texts) - 1
        return repr(public_name(self.texts[0])) + (f" and {more} more" if more else "")

    def expand(self) -> list[File]:
        files = []
        for text in self.texts:
            files += self._expand_url(text) if "://" in text else self._expand_path(text)
        return files

    def _expand_path(self, text: str) -> list[File]:
        path = os.path.join(self.directory, text)
        if _WILDCARD.search(text) and not os.path.exists(path):
            matches = sorted(glob.glob(text, root_dir=self.directory, recursive=True))
            paths = [os.path.join(self.directory, match) for match in matches]
            return _some([_local_file(p, os.stat(p)) for p in paths if not os.path.isdir(p)], text)
        return [_local_file(path, os.stat(path))]

    def _expand_url(self, url: str) -> list[File]:
        if url.startswith(("s3://", "s3a://")):
            need("s3fs", "s3")
        fs, path = need("fsspec", "files").url_to_fs(url, **self.storage_options)
        fs.invalidate_cache()
        if _WILDCARD.search(path) and not url.startswith(("http://", "https://")):
            matches = sorted(fs.glob(path, detail=True).items())
            files = [_remote_file(fs, *match) for match in matches if match[1]["type"] == "file"]
            return _some(files, public_name(url))
        return [_remote_file(fs, path, fs.info(path))]


def public_name(text: str) -> str:
    """Return a path or URL without the password or signature that it may carry."""
    return re.sub(r"(?<=://)[^/]*@|\?[^/]*=.*", "", text) if "://" in text else text


def _some(files: list[File], pattern: str) -> list[File]:
    if not files:
        raise FileNotFoundError(errno.ENOENT, "No file matches the pattern", pattern)
    return files


def _local_file(path: str, status: os.stat_result) -> File:
    if stat.S_ISDIR(status.st_mode):
        raise _is_directory(path)
    if not stat.S_ISREG(status.st_mode):
        raise InvalidArgumentError(f"{path} is a pipe or device: use Dataset.from_iterable for it")
    return File(path, path, status.st_size, str(status.st_mtime_ns))


def _remote_file(fs: Any, path: str, info: dict[str, Any]) -> File:
    name = public_name(fs.unstrip_protocol(path))
    if info["type"] == "directory":
        raise _is_directory(name)
    if info["size"] is None:
        raise InvalidArgumentError(f"{name}: its server does not give its size; download it first")
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    return File(name, path, info["size"], str(version), fs)


def _is_directory(name: str) -> IsADirectoryError:
    return IsADirectoryError(f"{name} is a directory: pass a glob such as {name.rstrip('/')}/*")
