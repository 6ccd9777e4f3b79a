import pytest
from launching import launcher


@pytest.fixture(scope="session")
def launch():
    with launcher() as function:
        yield function
