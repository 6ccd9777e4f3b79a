"""The API beside torch's, and what `prof` adds to it."""

import asyncio
import inspect
import itertools
import time
import warnings
from unittest import mock

import pytest
import torch.distributed.elastic.metrics as theirs

from tensorkeep import metrics


def divide(a, b):
    return a / b


class Machine:
    def stop(self):
        raise KeyboardInterrupt


def exercise(library):
    library.initialize_metrics(library.MetricsConfig())
    library.configure(library.ConsoleMetricHandler())
    library.configure(library.NullMetricHandler(), "quiet")
    library.put_metric("a", 1)
    library.put_metric("b", "anything", "other")
    library.put_metric("c", 3, metric_group="quiet")
    library.publish_metric("other", "d", 4)
    library.getStream("stream").add_value("e", 5.5)
    print(library.get_elapsed_time_ms(99.0004), library.MetricsConfig().params)
    print(library.MetricData(1, "g", "n", 2), library.MetricsConfig({"a": "b"}).params)
    for decorate in (library.prof, library.prof(group="g"), library.profile("old")):
        print(decorate(divide)(1, b=2), decorate(divide).__name__, decorate(lambda: 1)())
        with pytest.raises(ZeroDivisionError):
            decorate(divide)(1, 0)
        with pytest.raises(KeyboardInterrupt):
            decorate(Machine.stop)(Machine())


def test_the_output_and_the_warnings_are_those_of_torch(capsys, monkeypatch):
    monkeypatch.setattr(theirs.api, "_metrics_map", {})
    monkeypatch.setattr(theirs.api, "_default_metrics_handler", None)
    monkeypatch.setattr(time, "time", lambda: 100.25)
    monkeypatch.setattr(time, "monotonic", lambda: 7.0)
    outcomes = []
    for library in (metrics, theirs):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            exercise(library)
        outcomes.append((capsys.readouterr().out, [warning.category for warning in caught]))
    assert outcomes[0] == outcomes[1]
    assert "[100.25][g]: test_metrics_api.divide.failure=1" in outcomes[0][0]


@pytest.mark.parametrize("name", theirs.api.__all__)
def test_every_name_takes_the_same_arguments(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(parameter.name, parameter.default) for parameter in found]

    assert parameters(metrics) == parameters(metrics.api) == parameters(theirs.api)


def test_get_stream_can_be_patched():
    with mock.patch("tensorkeep.metrics.api.getStream") as get_stream:
        metrics.prof("group")(divide)(1, 2)
    get_stream.assert_called_with("group")


@pytest.fixture
def clock(monkeypatch):
    """Stands still until a test moves it, while the wall clock runs backwards."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "time", itertools.count(1e6, -1).__next__)
    return now


def endings(recorder):
    return [(data.name.split(".", 3)[3], data.value) for data in recorder.seen]


def test_a_coroutine_is_timed_to_its_end(recorder, clock):
    @metrics.prof
    async def work(divisor):
        await asyncio.sleep(0)
        clock[0] += 2
        return 1 / divisor

    assert inspect.iscoroutinefunction(work) and asyncio.run(work(2)) == 0.5
    with pytest.raises(ZeroDivisionError):
        asyncio.run(work(0))
    duration = ("duration.ms", 2000)
    assert endings(recorder) == [("success", 1), duration, ("failure", 1), duration]


def test_a_generator_is_timed_to_its_end(recorder, clock):
    @metrics.prof
    def work():
        return (yield 1)

    running = work()
    next(running)
    clock[0] += 3
    with pytest.raises(StopIteration, match="sent"):
        running.send("sent")
    next(running := work())
    running.close()
    assert endings(recorder) == [("success", 1), ("duration.ms", 3000), ("duration.ms", 0)]


def test_an_asynchronous_generator_is_timed_to_its_end(recorder, clock):
    @metrics.prof
    async def work():
        try:
            yield (yield 1)
        except KeyError:
            clock[0] += 4
            yield "caught"

    async def drive():
        running = work()
        items = [await anext(running), await running.asend(2), await running.athrow(KeyError())]
        return items + [item async for item in running]

    assert asyncio.run(drive()) == [1, 2, "caught"]
    assert endings(recorder) == [("success", 1), ("duration.ms", 4000)]
