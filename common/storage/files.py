"""Atomic writes and directory locks."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from common.errors import InputError, sanitize_text


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file, which replaces `path` once it is complete and flushed to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(path.name + ".partial")
    try:
        with partial_path.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=indent).encode() + b"\n")


@contextmanager
def lock_directory(directory: Path, wait: bool) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. If another process has it, `wait` or raise."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise InputError(f"another run is writing to {directory}; wait for it") from None
        print(sanitize_text(f"waiting for another data.py in {directory}"), flush=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
