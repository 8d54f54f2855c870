"""Downloads from a loopback server end with the right bytes, despite errors and interruptions."""

import gzip
import hashlib
import io
import json
import random
import ssl
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock
from urllib.error import URLError

import pytest
from conftest import REPO

from common.datasets import download
from common.datasets.download import RemoteFile, download_file, get_partial_size
from common.errors import InputError


def make_zip(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("ids.json", content)
    return buffer.getvalue()


JSON_CONTENT = json.dumps(random.Random(0).sample(range(10**6), 5000)).encode()
FILES = {
    "a.zip": make_zip(JSON_CONTENT),
    "a.json": JSON_CONTENT,
    "a.gzip": gzip.compress(JSON_CONTENT),
}
HTML_PAGE = b"\n<!DOCTYPE html><p>Down for maintenance"
DIRECTORY = Path("downloads")
parametrize_file_name = pytest.mark.parametrize("name", FILES)
parametrize_range_support = pytest.mark.parametrize("supports_ranges", [True, False])
parametrize_content_length = pytest.mark.parametrize("sends_length", [True, False])


@dataclass
class ServerState:
    url: str = ""
    files: dict = field(default_factory=FILES.copy)
    requested_offsets: list = field(default_factory=list)
    unavailable_count: int = 0  # this many of the next responses have status 503
    retry_after: str = ""  # the header of those responses
    truncated_count: int = 0  # this many of the next responses end after `truncated_size` bytes
    truncated_size: int = 100
    supports_ranges: bool = True
    sends_length: bool = True
    uses_gzip_encoding: bool = False
    may_disconnect: threading.Event = field(default_factory=threading.Event)


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        state = self.server.state
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        state.requested_offsets.append(offset)
        if not state.supports_ranges:
            offset = 0
        content = state.files.get(self.path[1:])
        if content and state.uses_gzip_encoding:
            content = gzip.compress(content, mtime=0)
        if state.unavailable_count:
            state.unavailable_count -= 1
            self.send_response(503)
            if state.retry_after:
                self.send_header("Retry-After", state.retry_after)
            self.end_headers()
        elif content is None:
            self.send_error(404)
        elif offset >= len(content):
            self.send_error(416)
        else:
            self.send_content(state, content, offset)

    def send_content(self, state, content, offset):
        body = content[offset:]
        self.send_response(206 if offset else 200)
        if offset:
            self.send_header("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")
        if state.uses_gzip_encoding:
            self.send_header("Content-Encoding", "gzip")
        if state.sends_length:
            self.send_header("Content-Length", len(body))
        self.end_headers()
        is_truncated = state.truncated_count > 0
        if is_truncated:
            state.truncated_count -= 1
            body = body[: state.truncated_size]
        with suppress(ConnectionError):
            self.wfile.write(body)
        if is_truncated:
            state.may_disconnect.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    http_server = ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler)
    state = ServerState(url=f"http://127.0.0.1:{http_server.server_port}")
    state.may_disconnect.set()
    http_server.state = state
    threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(download, "RETRY_DELAY_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield state
    state.may_disconnect.set()
    http_server.shutdown()
    http_server.server_close()


def read_downloads():
    return {path.name: path.read_bytes() for path in DIRECTORY.iterdir()}


def download_and_check(server, name="a.zip", digest=""):
    download_file(RemoteFile(f"{server.url}/{name}", "", 0, digest), DIRECTORY)
    assert read_downloads() == {name: server.files[name]}


def write_partial_file(name, content):
    DIRECTORY.mkdir()
    partial_path = DIRECTORY / f"{name}.partial"
    partial_path.write_bytes(content)
    return partial_path


@parametrize_file_name
@parametrize_content_length
def test_truncated_responses_are_resumed(server, name, sends_length):
    server.truncated_count = 6
    server.sends_length = sends_length
    download_and_check(server, name)
    assert server.requested_offsets == list(range(0, 600, 99))


def test_download_completes_without_range_support_after_503(server):
    server.truncated_count = 1
    server.supports_ranges = False
    server.unavailable_count = 2
    download_and_check(server)


def test_retries_stop_at_max_retries(server):
    server.unavailable_count = 100
    with pytest.raises(InputError, match="HTTP 503"):
        download_and_check(server)
    assert len(server.requested_offsets) == download.MAX_RETRIES


@pytest.fixture
def delays(server, monkeypatch):
    """Record the delays between retries, with a fixed clock and the default backoff."""
    recorded = []
    monkeypatch.setattr(download, "RETRY_DELAY_SECONDS", 2.0)
    monkeypatch.setattr(download, "time", Mock(sleep=recorded.append, time=lambda: 1000))
    return recorded


@pytest.mark.parametrize(
    ("retry_after", "expected_delays"),
    [
        ("", [2, 4, 8, 16, 32, 64]),
        ("invalid", [2, 4, 8, 16, 32, 64]),
        ("30", [30, 30, 30, 30, 32, 64]),
        (formatdate(1100, usegmt=True), [100] * 6),
    ],
)
def test_retry_delay_is_exponential_or_retry_after(server, delays, retry_after, expected_delays):
    server.unavailable_count = 6
    server.retry_after = retry_after
    download_and_check(server)
    assert delays == expected_delays


def test_long_retry_after_is_reported_without_waiting(server, delays):
    server.unavailable_count = 1
    server.retry_after = "86400"
    with pytest.raises(InputError, match="Retry-After 86,400 s"):
        download_and_check(server)
    assert delays == []


@pytest.mark.parametrize("name", ["a.json", "a.zip"])
@parametrize_content_length
def test_gzip_encoded_response_is_resumed_and_decoded(server, name, sends_length):
    server.uses_gzip_encoding = True
    server.sends_length = sends_length
    server.truncated_count = 1
    server.truncated_size = 2000
    download_and_check(server, name, hashlib.sha256(FILES[name]).hexdigest())
    assert server.requested_offsets == [0, 1999]


def test_gzip_encoded_error_page_preserves_partial_download(server):
    partial_path = write_partial_file("a.json", JSON_CONTENT[:500])
    server.uses_gzip_encoding = True
    server.files["a.json"] = HTML_PAGE
    with pytest.raises(InputError, match="sent a web page"):
        download_and_check(server, "a.json")
    assert partial_path.read_bytes() == JSON_CONTENT[:500]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_byte_order_mark_is_accepted(server, encoding):
    server.files["a.json"] = JSON_CONTENT.decode().encode(encoding)
    download_and_check(server, "a.json")


def test_404_is_not_retried_and_mirror_replaces_base_url(server):
    remote = RemoteFile(f"{server.url}/missing/a.zip", "", 0)
    with pytest.raises(InputError, match=r"HTTP 404.*put it at downloads.a\.zip"):
        download_file(remote, DIRECTORY)
    download_file(remote, DIRECTORY, mirror=f"{server.url}/")
    assert len(server.requested_offsets) == 2
    assert read_downloads() == {"a.zip": FILES["a.zip"]}


@parametrize_file_name
def test_html_response_is_not_saved(server, name):
    server.files[name] = HTML_PAGE
    with pytest.raises(InputError, match="sent a web page"):
        download_and_check(server, name)
    assert read_downloads() == {}


@parametrize_file_name
@parametrize_range_support
@pytest.mark.parametrize("page", [HTML_PAGE, b"Back soon", b'{"error": "back soon"}'])
def test_error_page_preserves_partial_download(server, name, supports_ranges, page):
    partial_path = write_partial_file(name, FILES[name][:-50])
    server.files[name] = page
    server.supports_ranges = supports_ranges
    with pytest.raises(InputError, match="sent a web page"):
        download_and_check(server, name)
    assert partial_path.read_bytes() == FILES[name][:-50]
    server.files[name] = FILES[name]
    download_and_check(server, name)


@parametrize_file_name
@parametrize_content_length
def test_truncated_restart_preserves_partial_download(server, name, sends_length):
    partial_path = write_partial_file(name, FILES[name][:-50])
    server.truncated_count = 100
    server.supports_ranges = False
    server.sends_length = sends_length
    with pytest.raises(InputError, match="truncated"):
        download_and_check(server, name)
    assert partial_path.read_bytes() == FILES[name][:-50]


CORRUPTIONS = {
    "zeroed range": lambda content: content[:5000] + bytes(99) + content[5099:],
    "zeroed range, incomplete": lambda content: content[:5000] + bytes(99) + content[5099:-50],
    "duplicated range": lambda content: content[:5000] + content[4000:],
    "duplicated start": lambda content: content[:5000] + content,
    "all zeros": lambda content: bytes(len(content)),
}


@parametrize_file_name
@parametrize_range_support
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_partial_download_is_restarted(server, name, supports_ranges, corruption):
    write_partial_file(name, CORRUPTIONS[corruption](FILES[name]))
    server.supports_ranges = supports_ranges
    download_and_check(server, name)


def test_file_corrupt_on_server_is_not_saved(server):
    server.files["a.zip"] = CORRUPTIONS["zeroed range"](FILES["a.zip"])
    with pytest.raises(InputError, match=r"ids\.json has the wrong checksum"):
        download_and_check(server)
    assert server.requested_offsets == [0, 0]
    assert read_downloads() == {}


def test_complete_partial_download_requests_only_last_byte(server):
    write_partial_file("a.zip", FILES["a.zip"])
    download_and_check(server)
    assert server.requested_offsets == [len(FILES["a.zip"]) - 1]


def test_digest_is_sha256_or_git_blob_id(server):
    server.files["a.json"] = b"[]"
    with pytest.raises(InputError, match="wrong checksum"):
        download_and_check(server, "a.json", "0" * 64)
    download_and_check(server, "a.json", "0637a088a01e8ddab3bf3fa98dbe804cbde1a0dc")
    download_and_check(server, "a.json", hashlib.sha256(b"[]").hexdigest())


def test_killed_download_is_resumed(server):
    server.truncated_count = 1
    server.truncated_size = 20_000
    server.may_disconnect.clear()
    remote = RemoteFile(f"{server.url}/a.zip", "", 0)
    code = (
        "import sys, pathlib; from common.datasets.download import RemoteFile, download_file; "
        "download_file(RemoteFile(sys.argv[1], '', 0), pathlib.Path(sys.argv[2]))"
    )
    command = [sys.executable, "-c", code, remote.url, DIRECTORY.absolute()]
    with subprocess.Popen(command, cwd=REPO) as process:
        deadline = time.monotonic() + 30
        while get_partial_size(remote, DIRECTORY) < 20_000 and time.monotonic() < deadline:
            time.sleep(0.01)
        process.kill()
    server.may_disconnect.set()
    download_and_check(server)
    assert server.requested_offsets == [0, 19_999]


def test_certificate_error_is_not_retried_and_has_hint(server, monkeypatch):
    error = URLError(ssl.SSLCertVerificationError("unable to get local issuer certificate"))
    urlopen = Mock(side_effect=error)
    monkeypatch.setattr(download, "urlopen", urlopen)
    with pytest.raises(InputError, match=r"Install Certificates\.command"):
        download_and_check(server)
    assert urlopen.call_count == 1


def test_unsupported_zip_compression_is_not_downloaded_again(server, capsys):
    content = bytearray(FILES["a.zip"])
    content[content.rindex(b"PK\1\2") + 10] = 9  # Deflate64, in the central directory
    server.files["a.zip"] = bytes(content)
    download_and_check(server)
    assert server.requested_offsets == [0]
    assert "checking a.zip" in capsys.readouterr().out
