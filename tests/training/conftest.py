"""A test that takes `place` runs once in each kind of store.

To add a kind, write a fixture that gives the URL of an empty folder, and name it in `KINDS`.
"""

import uuid

import pytest
from places import Place

KINDS = ["on_disk", "in_memory"]


@pytest.fixture
def on_disk(tmp_path):
    return tmp_path


@pytest.fixture
def in_memory():
    yield (url := f"tensorkeep-memory://{uuid.uuid4().hex}/runs/a")
    Place(url).remove()


@pytest.fixture(params=KINDS)
def place(request):
    return Place(request.getfixturevalue(request.param))


@pytest.fixture(params=[kind for kind in KINDS if kind != "on_disk"])
def place_in_bucket(request):
    return Place(request.getfixturevalue(request.param))
