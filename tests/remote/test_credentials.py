"""Where credentials and endpoints come from, as the server sees it."""

import base64
import json
import os
import re
import subprocess
import sys

import pytest
from relaying import Relay, Reply

import tensorkeep as tk
from tensorkeep._remote import aws_profiles, buckets

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

AZURE_KEY = base64.b64encode(b"an account key").decode()


@pytest.fixture
def empty():
    """A server of any cloud that has no files."""
    with Relay(lambda _: Reply(404)) as server:
        yield server


@pytest.fixture
def env(monkeypatch):
    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.fixture
def aws_files(tmp_path, env):
    config, credentials = tmp_path / "config", tmp_path / "credentials"
    env(AWS_CONFIG_FILE=config, AWS_SHARED_CREDENTIALS_FILE=credentials)
    return config, credentials


def first_request(server, url, **options):
    with pytest.raises(OSError):
        tk.open(url, storage_options=options)
    return server.take_log()[0]


def signer(server, **options):
    """The key, region and token with which a request to S3 is signed."""
    headers = first_request(server, "s3://bucket/m.pt", **options).headers
    if not headers["Authorization"]:
        return None
    key, region = re.search(r"Credential=(\w+)/\d+/([\w-]+)", headers["Authorization"]).groups()
    return key, region, headers["X-Amz-Security-Token"]


def test_spellings_for_s3(empty):
    at = empty.endpoint
    for options in (
        dict(access_key_id="K", secret_access_key="s", session_token="t", endpoint=at, region="r"),
        dict(
            AWS_ACCESS_KEY_ID="K",
            AWS_SECRET_ACCESS_KEY="s",
            AWS_SESSION_TOKEN="t",
            AWS_ENDPOINT_URL=at,
            AWS_DEFAULT_REGION="r",
        ),
        dict(key="K", secret="s", token="t", endpoint_url=at, client_kwargs={"region_name": "r"}),
        dict(
            anon=False,
            profile=None,
            default_block_size=5,
            config_kwargs={"region_name": "r", "retries": {"max_attempts": 1}, "read_timeout": 2.5},
            client_kwargs={
                "aws_access_key_id": "K",
                "aws_secret_access_key": "s",
                "aws_session_token": "t",
                "endpoint_url": at,
            },
        ),
    ):
        assert signer(empty, **options) == ("K", "r", "t")


def test_options_are_not_mixed_with_variables(empty, env):
    with Relay(lambda _: Reply(404)) as other:
        env(AWS_ACCESS_KEY_ID="E", AWS_SECRET_ACCESS_KEY="e", AWS_SESSION_TOKEN="t")
        env(AWS_ENDPOINT_URL_S3=other.endpoint, AWS_REGION="er", AWS_BUCKET_NAME="else")
        assert signer(other) == ("E", "er", "t")
        assert signer(empty, key="K", secret="s", endpoint=empty.endpoint) == ("K", "er", None)
        assert signer(empty, anon=True, endpoint=empty.endpoint) is None
        assert other.log == []
        assert first_request(other, "s3://bucket/m.pt").path.startswith("/bucket")
        with pytest.raises(ValueError, match="no secret_access_key"):
            tk.open("s3://bucket/m.pt", storage_options={"key": "K"})


def test_without_credentials_requests_are_unsigned(empty):
    assert signer(empty, endpoint=empty.endpoint) is None


@pytest.mark.parametrize(
    "options",
    [
        {"sekret": "hunter2"},
        {"client_kwargs": "hunter2"},
        {"secret": ["hunter2"], "key": "K"},
        {"secret": "hunter2", "secret_access_key": "hunter3", "key": "K"},
        {"anon": "hunter2"},
        {"bucket": "hunter2"},
    ],
)
def test_a_bad_option_is_an_error_that_keeps_its_value(empty, options):
    with pytest.raises((ValueError, TypeError)) as caught:
        tk.open("s3://bucket/m.pt", storage_options={"endpoint": empty.endpoint, **options})
    assert "hunter" not in str(caught.value) and empty.log == []


def keys(profile, key):
    return f"[{profile}]\naws_access_key_id = {key}\naws_secret_access_key = s\n"


def test_a_profile_gives_keys_region_and_endpoint(empty, env, aws_files):
    config, credentials = aws_files
    config.write_text(
        f"[default]\nendpoint_url = {empty.endpoint}\nregion = near\n"
        "[profile lab]\nregion = far\nservices = own\n"
        f"[services own]\ns3 =\n  endpoint_url = {empty.endpoint}\n"
    )
    credentials.write_text(keys("default", "D") + keys("lab", "L"))
    assert signer(empty) == ("D", "near", None)
    env(AWS_PROFILE="lab")
    assert signer(empty) == ("L", "far", None)
    env(AWS_ACCESS_KEY_ID="E", AWS_SECRET_ACCESS_KEY="e", AWS_SESSION_TOKEN="t")
    assert signer(empty) == ("E", "far", "t")
    assert signer(empty, profile="default") == ("D", "near", None)
    with pytest.raises(ValueError, match="profile 'none'"):
        signer(empty, profile="none", endpoint=empty.endpoint)


def test_a_broken_file_is_not_quoted(empty, aws_files):
    aws_files[1].write_text("aws_secret_access_key = hunter2\n")
    with pytest.raises(ValueError, match="credentials") as caught:
        signer(empty, endpoint=empty.endpoint)
    assert "hunter" not in str(caught.value) and caught.value.__suppress_context__


def test_a_rewritten_file_is_read_again(aws_files):
    aws_files[1].write_text(keys("default", "OLD"))
    profile = aws_profiles.find(None, True, False)
    assert profile() == ("OLD", "s", None)
    aws_files[1].write_text(keys("default", "NEWER"))
    assert profile() == ("NEWER", "s", None)


def test_expiring_credentials_are_renewed_in_a_child_too(empty, aws_files, tmp_path):
    (script := tmp_path / "issue.py").write_text("""
import datetime, json, os
expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
fields = dict(AccessKeyId=f"K{os.getpid()}", SecretAccessKey="s", SessionToken=str(os.getppid()))
print(json.dumps(dict(Version=1, Expiration=expiry.isoformat(), **fields)))
""")
    aws_files[0].write_text(f"[default]\ncredential_process = {sys.executable} {script}\n")
    assert signer(empty, endpoint=empty.endpoint)[2] == str(os.getpid())
    profile = aws_profiles.find(None, True, False)
    assert profile()[0] != profile()[0]
    # As if another thread were renewing them at the fork.
    with profile._credentials()._refresh_lock:
        if (child := os.fork()) == 0:
            try:
                os._exit(profile()[2] != str(os.getpid()))
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_an_sso_profile_that_is_not_logged_in(empty, aws_files, env):
    env(AWS_ENDPOINT_URL=empty.endpoint)
    aws_files[0].write_text(
        f"[default]\nsso_start_url = {empty.endpoint}\nsso_region = us-east-1\n"
        "sso_account_id = 1\nsso_role_name = r\n"
    )
    with pytest.raises(PermissionError, match="SSO"):
        tk.open("s3://bucket/m.pt")


def test_a_profile_without_botocore_says_what_to_install(empty):
    program = f"""
import sys, tensorkeep as tk
sys.modules["botocore"] = None
tk.open("s3://bucket/m.pt", storage_options={{"profile": "lab", "endpoint": "{empty.endpoint}"}})
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "tensorkeep[aws]" in done.stderr


def test_the_same_configuration_shares_a_client(empty):
    signer(empty, key="K", secret="s", endpoint=empty.endpoint)
    made = buckets._root.cache_info().misses
    signer(empty, key="K", secret="s", endpoint_url=empty.endpoint)
    assert buckets._root.cache_info().misses == made


def test_google(empty, env, tmp_path):
    def sent(url="gs://bucket/m.pt", **options):
        return first_request(empty, url, **options).headers["Authorization"]

    assert sent(token="ya29.t", endpoint_url=empty.endpoint, project="p") == "Bearer ya29.t"
    env(STORAGE_EMULATOR_HOST=empty.endpoint.removeprefix("http://"))
    assert sent("gcs://bucket/m.pt") is None
    env(GOOGLE_BEARER_TOKEN="ambient")
    assert (sent(), sent(token="anon")) == ("Bearer ambient", None)

    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    private = rsa.generate_private_key(65537, 2048).private_bytes(
        forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
    )
    account = dict(
        type="service_account", private_key=private.decode(), private_key_id="1", client_email="me"
    )
    (file := tmp_path / "key.json").write_text(json.dumps(account))
    for token in (account, file):
        claims = sent(token=token).split(".")[1]
        assert json.loads(base64.urlsafe_b64decode(claims + "=="))["iss"] == "me"


def test_azure(empty, env):
    def sent(url="az://box/m.pt", **options):
        request = first_request(empty, url, **options)
        assert request.path.startswith("/box")
        return (request.headers["Authorization"] or "").partition(":")[0], request.query.get("sig")

    connection = f"AccountName=lab;AccountKey={AZURE_KEY};BlobEndpoint={empty.endpoint};"
    assert sent(connection_string=connection) == ("SharedKey lab", None)
    long_url = "abfss://box@far.dfs.core.windows.net/m.pt"
    assert sent(long_url, credential=AZURE_KEY, endpoint=empty.endpoint) == ("SharedKey far", None)
    env(AZURE_STORAGE_CONNECTION_STRING=connection)
    assert sent() == ("SharedKey lab", None)
    assert sent(sas_token="?sv=1&sig=abc") == ("", ["abc"])
    assert sent(anon=True) == ("", None)
    with pytest.raises(ValueError, match="another account"):
        sent(long_url, connection_string=connection)
