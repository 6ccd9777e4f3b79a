"""Any other scheme, through fsspec. The native store calls the classes here."""

from __future__ import annotations

import contextlib
import datetime
import errno
import importlib.util
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from tensorkeep import _forks
from tensorkeep._errors import printable
from tensorkeep._native import Location
from tensorkeep._remote.urls import Url, without_secrets

# Whether it is a folder, its size, the time of its last change, and its version.
Info = tuple[bool, int, float, str]

# File systems have no common name for these.
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "modificationTime", "created")
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "ino", "modify", "CRC", *_TIME_KEYS[:-1])
_SECRET_OPTION = re.compile(r"pass|secret|token|key|sig|auth|credential", re.IGNORECASE)
_ERRNOS: dict[type[Exception], int] = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    PermissionError: errno.EACCES,
    TimeoutError: errno.ETIMEDOUT,
    NotImplementedError: errno.ENOTSUP,
}


def has_scheme(scheme: str) -> bool:
    if not importlib.util.find_spec("fsspec"):
        return False
    fsspec = importlib.import_module("fsspec")
    return scheme in fsspec.registry or scheme in fsspec.available_protocols()


def locate(url: Url, storage_options: dict[str, Any]) -> Location:
    if not has_scheme(url.scheme):
        raise ValueError(
            f"unknown scheme {url.scheme}://; expected s3, gs, az, hf, http, https or file, "
            "or, with fsspec installed, one of its schemes"
        )
    store = FileSystem(url, storage_options)
    ends_as_folder = url.text.endswith("/") and not store.path.endswith("/")
    return Location.fsspec(store, store.path + "/" * ends_as_folder)


class FileSystem:
    """An fsspec file system. Whatever goes wrong in it is an `OSError`, and never damage."""

    def __init__(self, url: Url, options: dict[str, Any]) -> None:
        self._url, self._options = url, options
        self._generation = _forks.generation()
        self.path: str = ""
        with self.explaining(None):
            self._fs, self.path = self._connect()
        # What comes before and after a path in a URL.
        shown, path = without_secrets(url.text), self.path.strip("/")
        links = shown.split("::")
        holds_path = (n for n, link in enumerate(links) if "://" in link)
        after = "".join(f"::{link}" for link in links[next(holds_path) + 1 :])
        before = shown.removesuffix(after).rstrip("/").removesuffix(path)
        self._around = before + ("//" if before.endswith(":") else "" if path else "/"), after

    def _connect(self) -> tuple[Any, str]:
        url_to_fs = importlib.import_module("fsspec.core").url_to_fs
        fs, path = url_to_fs(self._url.text, **self._options)
        return fs, path

    @property
    def fs(self) -> Any:
        """A forked child cannot use its parent's connections."""
        if self._generation != _forks.generation():
            self._fs, self._generation = self._connect()[0], _forks.generation()
        return self._fs

    def has_own(self, method: str) -> bool:
        """Whether the file system has more than fsspec's general version of the method."""
        base = importlib.import_module("fsspec").AbstractFileSystem
        own = getattr(type(self.fs), method) is not getattr(base, method)
        return own or method in vars(self.fs)

    def describe(self, path: str) -> str:
        before, after = self._around
        return without_secrets(path if "://" in path else before + path.lstrip("/") + after)

    def list(self, folder: str) -> list[tuple[str, Info]]:
        with self.explaining(folder):
            self.fs.invalidate_cache(folder)
            try:
                entries = self.fs.ls(folder, detail=True)
            except FileNotFoundError:
                return []
        named = ((entry["name"].rstrip("/"), entry) for entry in entries)
        return [
            (posixpath.basename(name), _info_of(entry))
            for name, entry in named
            if name.lstrip("/") != folder.strip("/")
        ]

    def stat(self, path: str) -> Info | None:
        with self.explaining(path):
            self.fs.invalidate_cache(path)
            self.fs.invalidate_cache(posixpath.dirname(path))
            try:
                return _info_of(self.fs.info(path))
            except (FileNotFoundError, NotADirectoryError):
                return None

    def open(self, path: str) -> tuple[Reading, int]:
        info = self.stat(path)
        if info is None or info[0]:
            code = errno.EISDIR if info else errno.ENOENT
            raise OSError(code, os.strerror(code), self.describe(path))
        return Reading(self, path, info), info[1]

    def create(self, path: str, staging: str) -> Writing:
        """`staging` is where the file may be written first."""
        with self.explaining(path):
            with contextlib.suppress(FileExistsError):
                self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
            return Writing(self, path, staging)

    def remove(self, path: str) -> None:
        with self.explaining(path), contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(path)

    def remove_folder(self, path: str) -> None:
        # In many file systems the folder went with its last file, or stands for a whole bucket.
        if "/" in path.strip("/"):
            with contextlib.suppress(Exception):
                self.fs.rmdir(path)

    @contextlib.contextmanager
    def explaining(self, path: str | None) -> Iterator[None]:
        """Raises an `OSError` that names the URL. The cause is left out: it may quote a secret."""
        try:
            yield
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            codes = (code for kind, code in _ERRNOS.items() if isinstance(error, kind))
            code = next(codes, getattr(error, "errno", None) or errno.EIO)
            cause = os.strerror(code)
            if code != errno.ENOENT:
                cause += f" ({type(error).__name__}: {self._scrubbed(str(error))})"
            name = without_secrets(self._url.text) if path is None else self.describe(path)
            raise OSError(code, printable(cause), name) from None

    def _scrubbed(self, message: str) -> str:
        in_url = re.findall(r"://[^/:]*:([^@]+)@|\?(.+)", self._url.text)
        for secret in [*(one or other for one, other in in_url), *_secrets_in(self._options)]:
            message = message.replace(secret, "***")
        return re.sub(r"\w+://[^\s'\"]+", lambda url: without_secrets(url[0]), message)


def _secrets_in(options: dict[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, dict):
            yield from _secrets_in(value)
        elif isinstance(value, str) and value and _SECRET_OPTION.search(str(key)):
            yield value


def _info_of(entry: dict[str, Any]) -> Info:
    time = next((entry[key] for key in _TIME_KEYS if entry.get(key)), 0)
    seconds = time.timestamp() if isinstance(time, datetime.datetime) else time
    version = repr([time, *map(entry.get, _VERSION_KEYS)])
    is_folder = entry.get("type") == "directory"
    if entry.get("size") is None and not is_folder:
        raise OSError(errno.ENOTSUP, "the file system does not tell the file's size")
    return is_folder, entry.get("size") or 0, seconds if type(seconds) is float else 0.0, version


class Reading:
    """One version of a file."""

    def __init__(self, store: FileSystem, path: str, info: Info) -> None:
        self._store, self._path, self._info = store, path, info
        self._reads_ranges = store.has_own("cat_file")
        self._turn = _forks.ProcessLock()
        # By fork generation. A child leaves its parent's open, since closing it could disturb that.
        self._files: dict[int, Any] = {}

    def read_at(self, offset: int, count: int) -> bytes:
        with self._store.explaining(self._path):
            data = self._read(offset, count) if count else b""
            if len(data) != count:
                raise OSError(f"{count} bytes were asked for, and {len(data)} came")
        return data

    def _read(self, offset: int, count: int) -> bytes:
        if self._reads_ranges:
            return bytes(self._store.fs.cat_file(self._path, start=offset, end=offset + count))
        with self._turn.of_this_process():
            if (generation := _forks.generation()) not in self._files:
                self._files[generation] = self._store.fs.open(self._path, "rb")
            file, data = self._files[generation], b""
            file.seek(offset)
            while len(data) < count and (more := file.read(count - len(data))):
                data += more
            return data

    def has_changed(self) -> bool:
        return self._store.stat(self._path) != self._info


class Writing:
    """A new file. It is written under another name, and moved into place once it is whole.

    Where files can be neither moved nor copied, it waits on the local disk instead.
    """

    def __init__(self, store: FileSystem, path: str, staging: str) -> None:
        self._store, self._path = store, path
        self._renames = store.has_own("mv")
        can_stage = self._renames or store.has_own("cp_file")
        self._written = staging if can_stage else None
        self._file: IO[bytes] = (
            store.fs.open(self._written, "wb") if self._written else tempfile.TemporaryFile()  # noqa: SIM115
        )

    def write(self, block: bytes) -> None:
        with self._store.explaining(self._path):
            self._file.write(block)

    def close(self) -> None:
        if self._written:
            with self._store.explaining(self._path):
                self._file.close()

    def commit(self) -> None:
        fs = self._store.fs
        with self._store.explaining(self._path):
            if self._written is None:
                with self._file, fs.open(self._path, "wb") as target:
                    self._file.seek(0)
                    shutil.copyfileobj(self._file, target, 1 << 22)
            elif self._renames:
                fs.mv(self._written, self._path)
            else:
                # fsspec's general `mv` would take the brackets in a name for a pattern.
                fs.cp_file(self._written, self._path)
                self.abort()

    def abort(self) -> None:
        with contextlib.suppress(Exception):
            self._file.close()
        if self._written:
            with contextlib.suppress(OSError):
                self._store.remove(self._written)
