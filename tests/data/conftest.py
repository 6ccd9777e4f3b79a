import multiprocessing
import warnings

import pytest

EXPECTED_WARNINGS = [
    "This DataLoader will create",
    "'set_vital' is deprecated",
    "the loader's state was saved after the last batch",
    r"os.fork\(\) was called",
]


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings():
        for message in EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield


@pytest.fixture
def forking():
    """For a test whose workers must inherit a closure or a patch. Python 3.14 does not fork."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
