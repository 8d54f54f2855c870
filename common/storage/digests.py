"""Digests of files, which detect changed inputs."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from common.storage.files import write_json
from common.utils.progress import make_progress_bar

DIGEST_CACHE_FILE = "_digests.json"  # for each path, its signature followed by its digest
FileDigests = dict[str, str | list[int]]  # by path; format 1 stored [size, mtime] instead


def compute_short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def get_file_signature(path: Path | str) -> list[int]:
    """Return the size, mtime and ctime of `path`, or of its target if it is a symbolic link."""
    stat = os.stat(path)
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _compute_digest(path: str, progress_bar: tqdm) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
            progress_bar.update(len(block))
    return digest.hexdigest()[:16]


def compute_file_digests(paths: Iterable[Path | str], root: Path) -> FileDigests:
    """Return each file's digest by absolute path. A file is read only if its signature is new."""
    signatures = {os.path.abspath(path): get_file_signature(path) for path in dict.fromkeys(paths)}
    cache = {}
    with suppress(OSError, ValueError):
        cache = json.loads((root / DIGEST_CACHE_FILE).read_bytes())
    stale_paths = [path for path in signatures if cache.get(path, [])[:-1] != signatures[path]]
    if stale_paths:
        byte_count = sum(signatures[path][0] for path in stale_paths)
        bar = make_progress_bar(None, "checking files", byte_count, unit="B", unit_scale=True)
        with bar:
            for path in stale_paths:
                cache[path] = [*signatures[path], _compute_digest(path, bar)]
        existing_entries = {path: entry for path, entry in cache.items() if os.path.exists(path)}
        with suppress(OSError):  # `root` may be read-only
            write_json(root / DIGEST_CACHE_FILE, existing_entries)
    return {path: cache[path][-1] for path in signatures}


def find_changed_files(recorded: FileDigests, root: Path) -> list[str]:
    """Return the paths whose content differs from `recorded`. Deleted files do not count."""
    paths = [path for path in recorded if os.path.isfile(path)]
    current: FileDigests = {path: get_file_signature(path)[:2] for path in paths}
    current |= compute_file_digests([p for p in paths if isinstance(recorded[p], str)], root)
    return [path for path in paths if current[path] != recorded[path]]


def _count_missing_components(path: str) -> int:
    return sum(not ancestor.exists() for ancestor in [Path(path), *Path(path).parents])


def relocate_path(path: str, recorded_root: str, current_root: str) -> str:
    """Return where `path` is after the data root has moved: moved with it, or left in place."""
    is_on_same_drive = os.path.isabs(path) and Path(path).anchor == Path(recorded_root).anchor
    if recorded_root == current_root or not is_on_same_drive:
        return path
    moved_path = os.path.normpath(os.path.join(current_root, os.path.relpath(path, recorded_root)))
    return min(moved_path, path, key=_count_missing_components)
