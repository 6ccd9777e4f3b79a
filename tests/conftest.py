import os
import signal
import socket

import pytest

CLOUD_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "CLOUDSDK_", "GCE_", "HF_", "HUGGING", "FSSPEC_")
CLOUD_VARIABLES = {"SERVICE_ACCOUNT", "IDENTITY_ENDPOINT", "MSI_ENDPOINT", "XDG_CACHE_HOME"}


@pytest.fixture(scope="session", autouse=True)
def no_cloud(tmp_path_factory):
    """Hides the user's accounts from every test, and sends what would leave loopback nowhere."""
    home = tmp_path_factory.mktemp("home")
    # A port that is bound and does not listen refuses every connection.
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for name in list(os.environ):
            if (
                name.startswith(CLOUD_PREFIXES)
                or name in CLOUD_VARIABLES
                or name.lower().endswith("_proxy")
            ):
                patch.delenv(name)
        for name, value in {
            "HOME": home,
            "BOTO_CONFIG": home / "boto",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "HF_ENDPOINT": nowhere,
            "HTTP_PROXY": nowhere,
            "HTTPS_PROXY": nowhere,
            "NO_PROXY": "127.0.0.1,localhost",
        }.items():
            patch.setenv(name, str(value))
        yield


def pytest_sessionstart():
    """A shell makes a background job ignore Ctrl-C, and the tests' children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
