"""Exceptions that are both torch's `RuntimeError` and the built-in class for their cause."""

import functools


@functools.cache
def _also_runtime_error(base: type) -> type[Exception]:
    def reduce(error: Exception) -> tuple[object, ...]:
        return create, (base, *error.args)

    members = {"__module__": "tensorkeep", "__reduce__": reduce}
    return type(base.__name__, (base, RuntimeError), members)


def create(base: type, *args: object) -> Exception:
    return _also_runtime_error(base)(*args)


def from_errno(errno: int | None, message: str) -> Exception:
    if errno is None:
        return create(OSError, message)
    return create(type(OSError(errno, "")), errno, message.removesuffix(f" (os error {errno})"))
