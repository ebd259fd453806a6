"""An S3 server on loopback. Import the fixture `s3` to use it."""

import logging
import secrets

import fsspec.config
import pytest


class S3Server:
    """A moto server with a bucket of its own at `url`. Its data outlasts `stop` and `start`."""

    def __init__(self):
        self.bucket = f"bucket-{secrets.token_hex(4)}"
        self.url = f"s3://{self.bucket}"
        self.port = 0
        self._server = None
        self.start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.port}",
            "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.client = None

    def start(self):
        from moto.server import ThreadedMotoServer

        self._server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._server.start()
        self.port = self._server.get_host_and_port()[1]

    def stop(self):
        if self._server is not None:
            self._server.stop()
            self._server = None

    def put(self, key, content):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=content)

    def delete(self, key):
        self.client.delete_object(Bucket=self.bucket, Key=key)

    def contents(self):
        """Returns the bytes of every object, by key."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        keys = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
        found = {}
        for key in keys:
            try:
                found[key] = self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()
            except self.client.exceptions.NoSuchKey:
                continue
        return found


@pytest.fixture
def s3(monkeypatch, tmp_path, caplog):
    """A running server, which this process and its children use, with an empty cache."""
    boto3, *_ = map(pytest.importorskip, ("boto3", "s3fs", "moto.server"))
    caplog.set_level(logging.ERROR, logger="werkzeug")
    server = S3Server()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TFROBUST_CACHE", str(tmp_path / "cache"))
    endpoint = server.environment["AWS_ENDPOINT_URL"]
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    server.client = boto3.client("s3", endpoint_url=endpoint)
    server.client.create_bucket(Bucket=server.bucket)
    yield server
    server.stop()
