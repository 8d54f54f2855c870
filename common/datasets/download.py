"""Resumable downloads. A file gets its final name only after it has been verified.

The partial file survives interruptions, truncated responses and error pages. It is discarded only
if it has the length that the server reports and still fails verification.
"""

import gzip
import hashlib
import json
import re
import shutil
import ssl
import time
import zipfile
import zlib
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from common.datasets.input_files import InputFile, translate_read_errors
from common.errors import CorruptFileError, InputError, sanitize_text
from common.storage.files import atomic_write
from common.utils.progress import make_progress_bar

MAX_RETRIES = 7  # consecutive requests that add no bytes
RETRY_DELAY_SECONDS = 2.0  # doubles with each of those requests
MAX_RETRY_AFTER_SECONDS = 900
TIMEOUT_SECONDS = 60
PERMANENT_HTTP_STATUSES = (401, 403, 404, 409, 410)
MAX_ERROR_PAGE_BYTES = 1024
BLOCK_BYTES = 2**20
GZIP_SIGNATURE = b"\x1f\x8b"
FILE_SIGNATURES = {
    ".zip": b"PK",
    ".gzip": GZIP_SIGNATURE,
    ".json": rb"(\xef\xbb\xbf)?\s*[\[{]|\xff\xfe|\xfe\xff",  # UTF-8, or UTF-16's byte order mark
}
CERTIFICATE_HINT = (
    'on macOS, run "Install Certificates.command" in Python\'s directory under Applications; '
    "on other systems, set SSL_CERT_FILE to the certificates of the system or the proxy"
)


class RemoteFile(NamedTuple):
    url: str
    required_name: str  # the file that is needed, which may be a member of the download
    gigabytes: float  # an estimate
    digest: str = ""  # SHA-256, or a git blob id

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[1]


class DownloadError(Exception):
    """The server did not deliver the file."""


class VerificationError(DownloadError):
    """The downloaded content is truncated or corrupt."""


def _get_partial_path(remote: RemoteFile, directory: Path) -> Path:
    return directory / f"{remote.name}.partial"


def get_partial_size(remote: RemoteFile, directory: Path) -> int:
    partial_path = _get_partial_path(remote, directory)
    return partial_path.stat().st_size if partial_path.exists() else 0


def _verify_digest(path: Path, expected: str) -> None:
    content = path.read_bytes()
    git_blob = b"blob %d\0" % len(content) + content
    git_blob_id = hashlib.sha1(git_blob, usedforsecurity=False).hexdigest()
    if expected not in (hashlib.sha256(content).hexdigest(), git_blob_id):
        raise ValueError("the file has the wrong checksum")


def _verify_format(path: Path, name: str) -> None:
    """Check the CRC of each member of a zip archive, or parse a JSON file."""
    print(f"checking {name}, which takes a few minutes for 20 GB", flush=True)
    if name.endswith(".zip"):
        with zipfile.ZipFile(path) as archive:
            if corrupt_member := archive.testzip():
                raise ValueError(f"{corrupt_member} has the wrong checksum")
    else:
        with gzip.open(path) if name.endswith(".gzip") else path.open("rb") as file:
            json.load(file)


def _is_gzip_encoded(name: str, head: bytes) -> bool:
    """Return whether the server has applied Content-Encoding: gzip to the file `name`."""
    return head.startswith(GZIP_SIGNATURE) and not name.endswith(".gzip")


def _decode_content(path: Path, name: str) -> None:
    """Undo a gzip encoding. This comes last, because HTTP ranges refer to the encoded bytes."""
    with path.open("rb") as file:
        head = file.read(len(GZIP_SIGNATURE))
    if _is_gzip_encoded(name, head):
        with atomic_write(path) as decoded_file, gzip.open(path) as encoded_file:
            shutil.copyfileobj(encoded_file, decoded_file)


def _verify_file(remote: RemoteFile, path: Path) -> None:
    try:
        with translate_read_errors(InputFile(path)):
            _decode_content(path, remote.name)
            if remote.digest:
                _verify_digest(path, remote.digest)
            else:
                _verify_format(path, remote.name)
    except (CorruptFileError, ValueError) as error:
        raise VerificationError(f"the server sent a truncated or corrupt file: {error}") from None
    except InputError, RuntimeError:
        pass  # an unsupported compression method or a password, which the reader reports


def _open_url(url: str, offset: int) -> HTTPResponse:
    """Request the bytes from `offset` on. The server may send the whole file instead."""
    headers = {"User-Agent": "debiased-vqa"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    try:
        return urlopen(Request(url, headers=headers), timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        error.close()
        if offset and error.code == HTTPStatus.RANGE_NOT_SATISFIABLE:
            return _open_url(url, 0)
        raise


def _parse_range(response: HTTPResponse) -> tuple[int, int | None]:
    """Return the offset of `response` in the file, and the file's size if it is reported."""
    content_range = response.headers.get("Content-Range", "")
    if match := re.fullmatch(r"bytes (\d+)-\d+/(\d+)?\*?", content_range):
        return int(match[1]), int(match[2]) if match[2] else None
    content_length = response.headers.get("Content-Length")
    return 0, int(content_length) if content_length else None


def _is_error_page(partial_path: Path, head: bytes, total_size: int | None) -> bool:
    """Return whether a response that starts with `head` is something other than the file."""
    name = partial_path.stem
    decoded_head = head
    if _is_gzip_encoded(name, head):
        with suppress(zlib.error):
            decoded_head = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16).decompress(head)
    if not re.match(FILE_SIGNATURES[Path(name).suffix], decoded_head):
        return True
    # An error message in JSON has the right signature, but it is short and has other content.
    with partial_path.open("rb") as file:
        partial_head = file.read(MAX_ERROR_PAGE_BYTES)
    if not total_size or len(partial_head) < MAX_ERROR_PAGE_BYTES:
        return False
    return total_size < MAX_ERROR_PAGE_BYTES and not partial_head.startswith(head)


def _append_response(url: str, partial_path: Path) -> bool:
    """Write one response to the partial file. Return whether the server confirmed its size."""
    # Request the last byte again, so that the server also reports the size of a complete file.
    last_offset = max(partial_path.stat().st_size - 1, 0)
    with _open_url(url, last_offset) as response, partial_path.open("r+b") as file:
        offset, total_size = _parse_range(response)
        block = response.read(MAX_ERROR_PAGE_BYTES)
        if offset == 0 and _is_error_page(partial_path, block, total_size):
            raise DownloadError("the server sent a web page or an error message, not the file")
        file.seek(offset)
        with make_progress_bar(
            None, partial_path.stem, total_size, initial=offset, unit="B", unit_scale=True
        ) as progress_bar:
            while block:
                # A response that only repeats existing bytes must not truncate the file.
                if file.read(len(block)) != block:
                    file.seek(offset)
                    file.write(block)
                    file.truncate()
                offset += len(block)
                progress_bar.update(len(block))
                block = response.read1(BLOCK_BYTES)
        if total_size is None:
            return False
        if offset < total_size:
            raise DownloadError(f"the response was truncated at {offset:,} of {total_size:,} bytes")
        file.truncate(total_size)
        return True


def _parse_retry_after(error: HTTPError) -> float:
    """Return the seconds that the Retry-After header specifies as a number or a date, or 0."""
    value = error.headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    date = parsedate_tz(value)
    return mktime_tz(date) - time.time() if date else 0.0


def _download_with_retries(remote: RemoteFile, url: str, partial_path: Path) -> None:
    """Complete the partial file. If it is complete but corrupt, clear it and raise."""
    failure_count = 0
    max_size = partial_path.stat().st_size
    while True:
        is_complete = False
        retry_after = 0.0
        try:
            is_complete = _append_response(url, partial_path)
            _verify_file(remote, partial_path)
            return
        except VerificationError as error:
            if is_complete:
                partial_path.write_bytes(b"")
                raise
            message = str(error)
        except HTTPError as error:
            message = f"HTTP {error.code}"
            if error.code in PERMANENT_HTTP_STATUSES:
                raise DownloadError(message) from None
            retry_after = _parse_retry_after(error)
            if retry_after > MAX_RETRY_AFTER_SECONDS:
                raise DownloadError(f"{message}, Retry-After {retry_after:,.0f} s") from None
        except (DownloadError, OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            message = str(cause)
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise InputError(f"cannot download {url} ({message}); {CERTIFICATE_HINT}") from None

        size = partial_path.stat().st_size
        failure_count = 0 if size > max_size else failure_count + 1
        max_size = max(size, max_size)
        if failure_count == MAX_RETRIES:
            raise DownloadError(message)
        backoff = RETRY_DELAY_SECONDS * 2 ** (failure_count - 1) if failure_count else 0.0
        delay = max(backoff, retry_after)
        if delay:
            print(f"{sanitize_text(message)}; retrying in {delay:.0f} s", flush=True)
            time.sleep(delay)


def download_file(remote: RemoteFile, directory: Path, mirror: str | None = None) -> None:
    """Download `remote` into `directory`, from the base URL `mirror` if there is one."""
    url = f"{mirror.rstrip('/')}/{remote.name}" if mirror else remote.url
    target_path = directory / remote.name
    partial_path = _get_partial_path(remote, directory)
    directory.mkdir(parents=True, exist_ok=True)
    partial_path.touch()
    try:
        try:
            _download_with_retries(remote, url, partial_path)
        except VerificationError:  # the old partial file may have been corrupt, so restart once
            _download_with_retries(remote, url, partial_path)
    except DownloadError as error:
        if partial_path.stat().st_size == 0:
            partial_path.unlink()
        raise InputError(
            f"cannot download {url} ({error}); run the same command later, or get {remote.name} "
            f"elsewhere and put it at {target_path}"
        ) from None
    partial_path.replace(target_path)
