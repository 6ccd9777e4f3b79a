"""Turns what a caller passes as a path into a location in a store."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from typing import Any, TypeGuard, TypeVar

from tensorkeep._errors import printable, warn
from tensorkeep._native import Location
from tensorkeep._remote import urls
from tensorkeep._remote.options import TRANSPORT_KEYS, checked
from tensorkeep._remote.options import StorageOptions as StorageOptions

Path = str | os.PathLike[str] | Location
OptionsOfTwo = StorageOptions | tuple[StorageOptions, StorageOptions]
T = TypeVar("T")
U = TypeVar("U")

# Each is imported at its first use.
_MODULES = {
    "s3": "s3",
    "gs": "gcs",
    "az": "azure",
    "web": "web",
    "hub": "hub",
    "fsspec": "file_systems",
}
_READ_ONLY = {"web", "hub"}


def is_path(value: Any) -> TypeGuard[Path]:
    return isinstance(value, str | os.PathLike | Location) or urls.is_universal_path(value)


def is_known(path: Path) -> bool:
    """Whether it is a local path or has a scheme that some store takes. Nothing is contacted."""
    if _store_of(path) != "fsspec" or not (url := urls.parse(shown(path))):
        return True
    from tensorkeep._remote import file_systems

    return file_systems.has_scheme(url.scheme)


def shown(path: Path) -> str:
    """The path or URL for a message or a file, without any secret."""
    return str(path) if isinstance(path, Location) else urls.without_secrets(_text_of(path))


def locate(
    path: Path, storage_options: StorageOptions = None, *, absolute: bool = False
) -> Location:
    """With `absolute`, a local path keeps its meaning when the program changes its directory.

    A local path needs no `storage_options`, and ignores them.
    """
    options = checked(storage_options)
    if isinstance(path, Location):
        return path
    text = _text_of(path)
    if not (url := urls.parse(text)):
        text = _expanded(text)
    elif url.store == "local":
        text = _local_path(url.rest)
    elif url.store == "in memory":
        bucket, _, key = url.rest.partition("/")
        return Location.in_memory(f"{url.scheme}://{bucket}", key)
    else:
        if urls.is_universal_path(path):
            options = {**path.storage_options, **options}  # type: ignore[union-attr]
        module = importlib.import_module(f"tensorkeep._remote.{_MODULES[url.store]}")
        location: Location = module.locate(url, options)
        return location
    return Location.local(os.path.abspath(text) if absolute else text)


def locate_if_url(source: T, storage_options: StorageOptions) -> T | Location:
    """Leaves a local path, bytes and a file object as they are."""
    options = checked(storage_options)
    return locate(source, options) if is_path(source) and _store_of(source) else source


def locate_both(a: T, b: U, options: OptionsOfTwo) -> tuple[T | Location, U | Location]:
    """As `locate_if_url`, with the same options for both or a pair with one for each."""
    if isinstance(options, tuple | list) and len(options) == 2:
        for_a, for_b = options
    else:
        for_a, for_b = _shared_out(checked(options), _store_of(a), _store_of(b))
    return locate_if_url(a, for_a), locate_if_url(b, for_b)


def locate_with_base(
    file: T, base: Path | None, options: OptionsOfTwo
) -> tuple[T | Location, Location | None]:
    """As `locate_both`, for a delta and its base, if one is given."""
    if base is None:
        return locate_if_url(file, options), None  # type: ignore[arg-type]
    if not is_path(base):
        raise TypeError(f"a base must be a path or a URL, not {type(base).__name__}")
    located, base = locate_both(file, base, options)
    return located, locate(base)


def locate_with_bases(
    source: tuple[T, Path | None], target: tuple[U, Path | None], options: OptionsOfTwo
) -> tuple[tuple[T | Location, Location | None], tuple[U | Location, Location | None]]:
    """As `locate_both`, for two files that each come with a base, which shares its options."""
    sources, located = locate_all([source], target, options)
    return sources[0], located


def locate_all(
    sources: Sequence[tuple[T, Path | None]], target: tuple[U, Path | None], options: OptionsOfTwo
) -> tuple[list[tuple[T | Location, Location | None]], tuple[U | Location, Location | None]]:
    """As `locate_with_bases`, for several sources, which share the first of a pair of options."""
    stores = [_store_of(file) or _store_of(base) for file, base in sources]
    if isinstance(options, tuple | list) and len(options) == 2:
        each, for_target = _shared_out(checked(options[0]), *stores), options[1]
    else:
        last = _store_of(target[0]) or _store_of(target[1])
        *each, for_target = _shared_out(checked(options), *stores, last)
    located = [locate_with_base(*source, own) for source, own in zip(sources, each, strict=True)]
    return located, locate_with_base(*target, for_target)


def _shared_out(options: dict[str, Any], *stores: str | None) -> list[StorageOptions]:
    """One store's credentials must not be sent to another kind of store."""
    common = {key: value for key, value in options.items() if key in TRANSPORT_KEYS}
    kinds = set(stores) - {None}
    if len(kinds) <= 1:
        return [options] * len(stores)
    own = options.keys() - common.keys()
    is_for_bucket = len(kinds - _READ_ONLY) == 1 and own - {"token", "headers"}
    if own and not is_for_bucket:
        raise ValueError(
            "the two URLs are of different kinds, so storage_options must be a pair, "
            "with a dict or None for each"
        )
    return [common if store in _READ_ONLY else options for store in stores]


def _store_of(source: Any) -> str | None:
    """None unless it is a URL that leads away from the local disks."""
    if isinstance(source, Location) or not is_path(source):
        return None
    url = urls.parse(_text_of(source))
    return url.store if url and url.store != "local" else None


def _text_of(path: Any) -> str:
    """A path object for a bucket may refuse `os.fspath`, or answer it with a local copy."""
    if not isinstance(path, str | bytes) and urls.parse(text := str(path)):
        return text
    return os.fsdecode(path)


def _expanded(text: str) -> str:
    expanded = os.path.expanduser(text)
    if expanded != text and Location.local(text).kind() is not None:
        warn(printable(f"{text} means {expanded}; write ./{text} for the one in this folder"))
    return expanded


def _local_path(rest: str) -> str:
    """fsspec takes `%20` in a `file://` URL as it stands, and `pathlib` writes it for a space.

    It is decoded only if that leads to a file or a folder, and the text as it stands does not.
    """
    path = rest.removeprefix("localhost") if rest.startswith("localhost/") else rest
    if "%" not in path or os.path.lexists(path):
        return path
    from urllib.parse import unquote

    decoded = unquote(path, errors="surrogateescape")
    folders = [os.path.isdir(os.path.dirname(candidate)) for candidate in (path, decoded)]
    return decoded if os.path.lexists(decoded) or folders == [False, True] else path
