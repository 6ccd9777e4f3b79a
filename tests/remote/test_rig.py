"""The relay does what the other tests rely on, as another S3 client sees it."""

import pytest
from botocore.exceptions import BotoCoreError, ClientError
from s3_servers import client_of


@pytest.mark.parametrize(
    ("fault", "stored"), [("503", False), ("reset", False), ("drop", True), ("cut", True)]
)
def test_a_fault_fails_the_request(bucket, relay, fault, stored):
    client = client_of(relay.endpoint)
    bucket.put("old", bytes(1000))
    relay.inject(fault, times=1)
    with pytest.raises((BotoCoreError, ClientError)):
        client.get_object(Bucket=bucket.name, Key="old")["Body"].read()
    assert relay.take_log()[0].status == (200 if stored else 503 if fault == "503" else None)
    assert client.get_object(Bucket=bucket.name, Key="old")["Body"].read() == bytes(1000)


def test_ranges_and_conditions_are_honoured_until_they_are_ignored(bucket, relay):
    client = client_of(relay.endpoint)
    at = {"Bucket": bucket.name, "Key": "a b"}
    client.put_object(**at, Body=b"first")
    assert client.get_object(**at, Range="bytes=1-2")["Body"].read() == b"ir"
    with pytest.raises(ClientError, match="PreconditionFailed"):
        client.put_object(**at, Body=b"second", IfNoneMatch="*")
    relay.ignore_ranges = relay.ignore_conditions = True
    client.put_object(**at, Body=b"second", IfNoneMatch="*")
    assert client.get_object(**at, Range="bytes=1-2")["Body"].read() == b"second"
