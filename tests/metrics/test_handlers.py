"""The handlers, with the libraries that they feed."""

import json
import logging
import sys

import numpy as np
import prometheus_client
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from tensorkeep import metrics


def emit_to(handler):
    metrics.configure(handler, "app")
    for value in (2, np.float32(3)):
        for name in ("f.<locals>.success", "save.duration.ms", "loss"):
            metrics.put_metric(name, value, "app")


def test_logging(caplog):
    with caplog.at_level(logging.INFO, "tensorkeep.metrics"):
        emit_to(metrics.LoggingMetricHandler())
    assert (caplog.messages[2], caplog.records[2].metric.value) == ("[app] loss=2", 2)


def test_json_lines(tmp_path):
    emit_to(metrics.JsonLinesMetricHandler(path := tmp_path / "metrics.jsonl"))
    with path.open("a") as file:
        metrics.JsonLinesMetricHandler(file).emit(metrics.MetricData(1.5, "g", "n", float("nan")))
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert [record["value"] for record in records[:6]] == [2, 2, 2, 3, 3, 3]
    assert records[6] == {"timestamp": 1.5, "group_name": "g", "name": "n", "value": "nan"}


def test_prometheus():
    emit_to(metrics.PrometheusMetricHandler(registry := prometheus_client.CollectorRegistry()))
    assert {
        "app_f_locals_success_total 5.0",
        "app_save_duration_ms_sum 5.0",
        'app_save_duration_ms_bucket{le="2.5"} 1.0',
        "app_loss 3.0",
    } <= set(prometheus_client.generate_latest(registry).decode().splitlines())


def test_opentelemetry():
    provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    emit_to(metrics.OpenTelemetryMetricHandler(provider))
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
    assert (points["app.f._locals_.success"].value, points["app.loss"].value) == (5, 3)
    assert (points["app.save.duration.ms"].count, points["app.save.duration.ms"].sum) == (2, 5)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ImportError, match=r"tensorkeep\[prometheus\]"):
        metrics.PrometheusMetricHandler()
