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
