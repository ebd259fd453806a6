"""A server that answers 401 or 403 has no outage."""

import http.server
import threading

import fsspec.config
import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.waiting import eventually
from tfrobust.core.storage import StorageError, local_copy, working_folder, write_bytes
from tfrobust.core.storage.remote import Unreachable


@pytest.fixture
def answering(s3, monkeypatch):
    """Puts a server that always gives one error in the place of S3, and returns its address."""

    def start(status, code):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                body = f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body * (self.command == "GET"))

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        servers.append(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[0].serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{servers[0].server_port}"
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": address})
        return address

    servers = []
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize(
    ("status", "code"),
    [(403, "AccessDenied"), (403, "Unheard"), (401, "Unheard"), (400, "InvalidToken")],
)
def test_s3_and_http_refusals_name_the_credentials(answering, status, code):
    address = answering(status, code)
    for url in ["s3://bucket/data"] + [f"{address}/bundle.zip"] * (status != 400):
        with pytest.raises(StorageError, match="Check your credentials") as raised:
            local_copy(url)
        assert not isinstance(raised.value, Unreachable)


class HttpError(Exception):
    """As `gcsfs.retry.HttpError`, which holds the status in `code`."""

    def __init__(self, code):
        super().__init__(f"Anonymous caller, {code}")
        self.code = code


@pytest.mark.parametrize(
    ("error", "is_outage"),
    [
        (OSError("Forbidden: b/bucket/o\nno storage.objects.list access"), False),
        (HttpError(401), False),
        (type("RefreshError", (Exception,), {})("invalid_grant"), False),
        (HttpError(503), True),
    ],
)
def test_the_errors_of_gcsfs_are_told_apart(tmp_path, monkeypatch, error, is_outage):
    def fail(*_, **__):
        tries.append(1)
        raise error

    tries = []
    monkeypatch.setenv("TFROBUST_CACHE", str(tmp_path))
    monkeypatch.setattr(LocalFileSystem, "ls", fail)
    with pytest.raises(StorageError, match="connection" if is_outage else "credentials"):
        local_copy(f"file://{tmp_path}/data")
    assert len(tries) == 1 + is_outage


def test_a_refusal_during_a_run_is_said_once_and_not_waited_for(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        tries.append(1)
        raise PermissionError("The token has expired")

    tries = []
    monkeypatch.setenv("TFROBUST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tfrobust.core.storage.lease.RENEWAL_SECONDS", 1000)
    with working_folder(f"file://{tmp_path}/run", is_result=False, flush_seconds=1000) as work:
        monkeypatch.setattr(LocalFileSystem, "pipe_file", refuse)
        write_bytes(work.path / "1", b"one")
        work.sync()
        eventually(lambda: tries)
    report = capsys.readouterr().err
    assert report.count("Check your credentials") == 1 and "retried" not in report
    assert f"The files are in {work.path}" in report and len(tries) <= 3
