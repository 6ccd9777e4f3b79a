"""Wraps functions, coroutines and generators so that their whole run is timed."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

# Takes the end of a metric's name, and its value.
Emit = Callable[[str, int], None]


class _Run:
    __slots__ = ("_emit", "_start")

    def __init__(self, emit: Emit) -> None:
        self._emit = emit

    def __enter__(self) -> None:
        self._start = time.monotonic()

    def __exit__(self, kind: type[BaseException] | None, *_details: object) -> None:
        elapsed = time.monotonic() - self._start
        try:
            # An interrupt, a cancellation or an early close is neither success nor failure.
            if kind is None:
                self._emit("success", 1)
            elif issubclass(kind, Exception):
                self._emit("failure", 1)
        finally:
            self._emit("duration.ms", int(1000 * elapsed))


def timed(function: Any, emit: Emit) -> Any:
    """A function of the same kind as `function`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with _Run(emit):
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with _Run(emit):
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        with _Run(emit):
            return (yield from function(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        with _Run(emit):
            inner = function(*args, **kwargs)
            step = inner.asend(None)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    return
                try:
                    sent = yield item
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    step = inner.athrow(error)
                else:
                    step = inner.asend(sent)

    kinds: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isgeneratorfunction, generator),
        (inspect.isasyncgenfunction, async_generator),
    ]
    wrapper = next((wrapper for matches, wrapper in kinds if matches(function)), call)
    return functools.wraps(function)(wrapper)
