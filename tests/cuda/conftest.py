"""The tests here use the GPU if there is one, and otherwise a double of its driver."""

import ctypes
import gc
import importlib.util
import os
import subprocess
from pathlib import Path

import pytest
import torch
from gpu import HAS_GPU, Driver

import tensorkeep as tk


@pytest.fixture(scope="session")
def driver_path(tmp_path_factory):
    if HAS_GPU:
        return "libcuda.so.1"
    library = tmp_path_factory.mktemp("driver") / "driver_double.so"
    nvidia = importlib.util.find_spec("nvidia")
    folders = nvidia.submodule_search_locations if nvidia else []
    headers = [header for folder in folders for header in Path(folder).glob("*/include/cuda.h")]
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-pthread", "-O1", "-Wall"]
    command += [f"-I{header.parent}" for header in headers]
    source = Path(__file__).with_name("driver_double.c")
    subprocess.run([*command, source, "-o", library, "-ldl"], check=True)
    return str(library)


@pytest.fixture(autouse=True)
def driver(driver_path, monkeypatch):
    """Under the double, fails a test that misused the driver or left anything behind."""
    monkeypatch.setenv("TENSORKEEP_CUDA_DRIVER", driver_path)
    driver = Driver(ctypes.CDLL(driver_path))
    if HAS_GPU:
        torch.cuda.init()  # Until then torch takes all memory for pageable.
        yield driver
        return
    gc.freeze()  # Makes the collection below quick.
    driver.library.double_reset()
    before = driver.holdings()
    yield driver
    gc.collect()
    gc.unfreeze()
    tk.empty_cache()
    assert driver.misuses() == ""
    assert driver.holdings() == before


@pytest.fixture
def double(driver):
    if HAS_GPU:
        pytest.skip("looks inside the double of the driver")
    return driver


@pytest.fixture
def side_stream(driver, monkeypatch):
    """A stream that waits for no other, made the caller's current one."""
    if HAS_GPU:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            yield driver.stream(stream.cuda_stream)
        return
    stream = driver.stream()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    yield stream
