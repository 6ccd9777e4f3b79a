import pytest

from tensorkeep import metrics


class Recorder(metrics.MetricHandler):
    def __init__(self):
        self.seen = []

    def emit(self, metric_data):
        self.seen.append(metric_data)

    def names(self):
        return [data.name for data in self.seen]

    def values(self, name):
        return [data.value for data in self.seen if data.name == name]


@pytest.fixture(autouse=True)
def recorder(monkeypatch):
    """The default handler, for the length of one test."""
    monkeypatch.setattr(metrics.api, "_metrics_map", {})
    monkeypatch.setattr(metrics.api, "_default_metrics_handler", recorder := Recorder())
    return recorder
