"""Metric streams and their handlers, with the API of `torch.distributed.elastic.metrics.api`."""

from __future__ import annotations

import abc
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

__all__ = [
    "ConsoleMetricHandler",
    "MetricData",
    "MetricHandler",
    "MetricStream",
    "MetricsConfig",
    "NullMetricHandler",
    "configure",
    "getStream",
    "get_elapsed_time_ms",
    "prof",
    "profile",
    "publish_metric",
    "put_metric",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_DEFAULT_GROUP = "torchelastic"


class MetricData(NamedTuple):
    """One value. `timestamp` is in seconds since the epoch."""

    timestamp: float
    group_name: str
    name: str
    value: Any


class MetricsConfig:
    """Holds a dict of settings as `params`, for programs that pass one as they do in torch."""

    __slots__ = ["params"]

    def __init__(self, params: dict[str, str] | None = None) -> None:
        self.params = {} if params is None else params


class MetricHandler(abc.ABC):
    """Receives each value of the groups that it is configured for, on the thread that made it."""

    @abc.abstractmethod
    def emit(self, metric_data: MetricData) -> None:
        """Takes one value."""


class NullMetricHandler(MetricHandler):
    """Discards every value. It is the handler until `configure` sets another."""

    def emit(self, metric_data: MetricData) -> None:
        """Discards the value."""


class ConsoleMetricHandler(MetricHandler):
    """Prints each value as `[timestamp][group]: name=value`."""

    def emit(self, metric_data: MetricData) -> None:
        timestamp, group, name, value = metric_data
        print(f"[{timestamp}][{group}]: {name}={value}")


class MetricStream:
    """A group bound to a handler."""

    def __init__(self, group_name: str, handler: MetricHandler) -> None:
        self.group_name = group_name
        self.handler = handler

    def add_value(self, metric_name: str, metric_value: Any) -> None:
        """Gives one value to the handler, with the present time."""
        self.handler.emit(MetricData(time.time(), self.group_name, metric_name, metric_value))


# These two have torch's names, since programs reset them in their tests.
_metrics_map: dict[str, MetricHandler] = {}
_default_metrics_handler: MetricHandler = NullMetricHandler()


def configure(handler: MetricHandler, group: str | None = None) -> None:
    """Sets the process's handler for `group`, or for every group that has none of its own."""
    global _default_metrics_handler
    if group is not None:
        _metrics_map[group] = handler
    else:
        _default_metrics_handler = handler


def _handler_of(group: str) -> MetricHandler:
    return _metrics_map.get(group, _default_metrics_handler)


def getStream(group: str) -> MetricStream:
    """A stream to the handler that the group has now."""
    return MetricStream(group, _handler_of(group))


def put_metric(metric_name: str, metric_value: Any, metric_group: str = _DEFAULT_GROUP) -> None:
    """Gives one value to the group's handler."""
    getStream(metric_group).add_value(metric_name, metric_value)


def get_elapsed_time_ms(start_time_in_seconds: float) -> int:
    """Whole milliseconds since a reading of `time.time()`."""
    return int(1000 * (time.time() - start_time_in_seconds))


def _get_metric_name(fn: Callable[..., Any]) -> str:
    if "." in fn.__qualname__ or not fn.__module__:
        return fn.__qualname__
    return f"{fn.__module__.rpartition('.')[2]}.{fn.__qualname__}"


@overload
def prof(fn: _Function, group: str = ...) -> _Function: ...
@overload
def prof(fn: str | None = None, group: str = ...) -> Callable[[_Function], _Function]: ...
def prof(fn: Any = None, group: str = _DEFAULT_GROUP) -> Any:
    """Makes each call emit `<key>.success` or `<key>.failure`, and then `<key>.duration.ms`.

    Use it as `@prof` or `@prof(group="name")`. The key is `Class.method` or `module.function`.
    A coroutine or a generator is timed from its first step to its end.
    """
    from tensorkeep.metrics._timing import timed

    if isinstance(fn, str):
        fn, group = None, fn

    def decorate(function: Any) -> Any:
        named = function if hasattr(function, "__qualname__") else type(function)
        key = _get_metric_name(getattr(function, "func", named))
        return timed(function, lambda suffix, value: put_metric(f"{key}.{suffix}", value, group))

    return decorate if fn is None else decorate(fn)


def profile(group: Any = None) -> Callable[[_Function], _Function]:
    """Deprecated: as `prof`, with the function's bare name for a key."""
    from tensorkeep.metrics._timing import timed

    warnings.warn("profile is deprecated; use @prof", FutureWarning, stacklevel=2)

    def decorate(function: Any) -> Any:
        key = function.__name__
        return timed(
            function, lambda suffix, value: publish_metric(group, f"{key}.{suffix}", value)
        )

    return decorate


def publish_metric(metric_group: str, metric_name: str, metric_value: Any) -> None:
    """Deprecated: as `put_metric`, with the group first."""
    warnings.warn("publish_metric is deprecated; use put_metric", FutureWarning, stacklevel=2)
    put_metric(metric_name, metric_value, metric_group)
