"""Metrics, with the API of `torch.distributed.elastic.metrics` and more handlers."""

from tensorkeep.metrics._handlers import (
    JsonLinesMetricHandler,
    LoggingMetricHandler,
    OpenTelemetryMetricHandler,
    PrometheusMetricHandler,
)
from tensorkeep.metrics.api import (
    ConsoleMetricHandler,
    MetricData,
    MetricHandler,
    MetricsConfig,
    MetricStream,
    NullMetricHandler,
    configure,
    get_elapsed_time_ms,
    getStream,
    prof,
    profile,
    publish_metric,
    put_metric,
)

__all__ = [
    "ConsoleMetricHandler",
    "JsonLinesMetricHandler",
    "LoggingMetricHandler",
    "MetricData",
    "MetricHandler",
    "MetricStream",
    "MetricsConfig",
    "NullMetricHandler",
    "OpenTelemetryMetricHandler",
    "PrometheusMetricHandler",
    "configure",
    "getStream",
    "get_elapsed_time_ms",
    "initialize_metrics",
    "prof",
    "profile",
    "publish_metric",
    "put_metric",
]


def initialize_metrics(cfg: MetricsConfig | None = None) -> None:
    """Does nothing, as in torch: there is nothing to set up but `configure`."""
