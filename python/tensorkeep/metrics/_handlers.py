"""Handlers that pass values on to logging, a file, Prometheus and OpenTelemetry."""

from __future__ import annotations

import abc
import importlib
import math
import os
import re
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any

from tensorkeep._forks import ProcessLock
from tensorkeep.metrics.api import MetricData, MetricHandler

if TYPE_CHECKING:
    import logging

_COUNTED = ("success", "failure", "failures", "restarts", "bytes", "count")
# In milliseconds: from a batch that is waiting already to the save of a very large model.
_BUCKETS = tuple(step * 10**power for power in range(-1, 6) for step in (1, 2.5, 5))


class LoggingMetricHandler(MetricHandler):
    """Logs `[group] name=value`, by default at INFO. A record's `metric` is the `MetricData`."""

    __module__ = "tensorkeep.metrics"

    def __init__(
        self, logger: logging.Logger | str = "tensorkeep.metrics", level: int = 20
    ) -> None:
        import logging

        self._logger = logging.getLogger(logger) if isinstance(logger, str) else logger
        self._level = level

    def emit(self, metric_data: MetricData) -> None:
        self._logger.log(self._level, "[%s] %s=%s", *metric_data[1:], extra={"metric": metric_data})


class JsonLinesMetricHandler(MetricHandler):
    """Appends one JSON object a value, with `MetricData`'s fields, to a path or a text file."""

    __module__ = "tensorkeep.metrics"

    def __init__(self, target: str | os.PathLike[str] | IO[str]) -> None:
        self._target = os.path.abspath(target) if isinstance(target, str | os.PathLike) else target
        self._append("")

    def emit(self, metric_data: MetricData) -> None:
        import json

        record = metric_data._replace(value=_as_json(metric_data.value))._asdict()
        self._append(json.dumps(record, default=str) + "\n")

    def _append(self, line: str) -> None:
        if isinstance(self._target, str):
            # One write in append mode, so that threads and processes can share the file.
            with open(self._target, "ab") as file:
                file.write(line.encode())
        else:
            self._target.write(line)
            self._target.flush()


def _as_json(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class _InstrumentHandler(MetricHandler):
    """Makes a histogram, a counter or a gauge for each name, according to its last word."""

    def __init__(self) -> None:

        self._lock = ProcessLock()
        self._recorders: dict[str, Callable[[float], None]] = {}

    def emit(self, metric_data: MetricData) -> None:
        name = self._spell(f"{metric_data.group_name}.{metric_data.name}")
        if name not in self._recorders:
            last = metric_data.name.rpartition(".")[2]
            kind = "histogram" if last == "ms" else "counter" if last in _COUNTED else "gauge"
            with self._lock.of_this_process():
                if name not in self._recorders:
                    self._recorders[name] = self._create(name, kind)
        self._recorders[name](float(metric_data.value))

    @abc.abstractmethod
    def _spell(self, name: str) -> str: ...

    @abc.abstractmethod
    def _create(self, name: str, kind: str) -> Any: ...


def _import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this handler needs: pip install 'tensorkeep[{extra}]'") from error


class PrometheusMetricHandler(_InstrumentHandler):
    """Keeps `group_name` metrics in a `prometheus_client` registry, by default the global one."""

    __module__ = "tensorkeep.metrics"

    def __init__(self, registry: Any = None) -> None:
        super().__init__()
        self._client = _import_extra("prometheus_client", "prometheus")
        self._registry = self._client.REGISTRY if registry is None else registry

    def _spell(self, name: str) -> str:
        return re.sub(r"\W+|^(?=\d)", "_", name, flags=re.ASCII)

    def _create(self, name: str, kind: str) -> Any:
        client, about = self._client, (name, name.replace("_", " "))
        if kind == "histogram":
            return client.Histogram(*about, registry=self._registry, buckets=_BUCKETS).observe
        if kind == "counter":
            return client.Counter(*about, registry=self._registry).inc
        return client.Gauge(*about, registry=self._registry).set


class OpenTelemetryMetricHandler(_InstrumentHandler):
    """Records `group.name` instruments with a meter provider, by default the global one."""

    __module__ = "tensorkeep.metrics"

    def __init__(self, meter_provider: Any = None) -> None:
        super().__init__()
        api = _import_extra("opentelemetry.metrics", "opentelemetry")
        self._meter = api.get_meter("tensorkeep", meter_provider=meter_provider)

    def _spell(self, name: str) -> str:
        name = re.sub(r"[^\w./-]+", "_", name, flags=re.ASCII)
        return (name if name[0].isalpha() else f"m{name}")[:255]

    def _create(self, name: str, kind: str) -> Any:
        if kind == "histogram":
            return self._meter.create_histogram(
                name, "ms", explicit_bucket_boundaries_advisory=_BUCKETS
            ).record
        if kind == "counter":
            return self._meter.create_counter(name).add
        return self._meter.create_gauge(name).set
