"""Listing and opening input files, which may be gzipped or members of zip archives."""

import errno
import gzip
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name
from threading import Lock
from typing import IO, NamedTuple, cast

from common.errors import CorruptFileError, InputError, format_items
from common.storage.digests import get_file_signature

MAX_DEPTH = 3  # levels of subdirectories that are searched; photos are found at any depth
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
ZIP_ENCRYPTED_FLAG = 0x1
ZARR_MARKER_FILES = {".zgroup", "zarr.json"}
SkippedFiles = dict[Path, str]  # the reason for skipping each path
_ARCHIVE_LOCK = Lock()  # ZipFile supports concurrent reads, but not concurrent calls of open()

CORRUPTION_ERRORS: tuple[type[Exception], ...] = (zipfile.BadZipFile, zlib.error, EOFError, OSError)
for _error_name in ("lzma:LZMAError", "compression.zstd:ZstdError"):
    with suppress(ImportError):  # Python can be built without these modules
        CORRUPTION_ERRORS += (resolve_name(_error_name),)


class InputFile(NamedTuple):
    """A plain or gzipped file, or the `member` of the zip archive at `path`."""

    path: Path
    member: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.member}" if self.member else str(self.path)

    @property
    def name(self) -> str:
        """The base name of the decompressed file."""
        base_name = self.member.rpartition("/")[2] or self.path.name
        return base_name.removesuffix(".gz")

    @property
    def is_compressed(self) -> bool:
        return self.name != self.path.name

    def get_size(self) -> int:
        """Return the size in bytes, after extraction from a zip archive but before gunzip."""
        with translate_read_errors(self):
            if self.member:
                return _open_archive(self.path).getinfo(self.member).file_size
            return self.path.stat().st_size

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the decompressed content for binary reading."""
        with translate_read_errors(self), ExitStack() as stack:
            if self.member:
                with _ARCHIVE_LOCK:
                    file = stack.enter_context(_open_archive(self.path).open(self.member))
            else:
                file = stack.enter_context(self.path.open("rb"))
            if (self.member or self.path.name).endswith((".gz", ".gzip")):
                file = cast(IO[bytes], stack.enter_context(gzip.open(file)))
            yield file


@contextmanager
def translate_read_errors(input_file: InputFile) -> Iterator[None]:
    """Raise CorruptFileError for invalid content. System errors, such as EIO, propagate."""
    if not input_file.path.exists():
        raise InputError(f"{input_file.path} does not exist; check the path")
    try:
        yield
    except NotImplementedError:
        raise InputError(
            f"{input_file} uses a compression method that Python does not support; extract it"
        ) from None
    except CORRUPTION_ERRORS as error:
        # zipfile wraps an OSError in BadZipFile. EINVAL is a seek to a corrupt offset.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
            raise cause from None
        message = f"{input_file} is truncated or corrupt ({error}); replace it with a new copy"
        raise CorruptFileError(input_file.path, message) from None


@lru_cache(maxsize=8)
def _open_cached_archive(path: Path, signature: tuple[int, ...]) -> zipfile.ZipFile:
    """`signature` is part of the cache key, so that a modified archive is opened again."""
    try:
        return zipfile.ZipFile(path, metadata_encoding="utf-8")  # macOS omits the UTF-8 flag
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)  # the format's default, code page 437


def _open_archive(path: Path) -> zipfile.ZipFile:
    """Return a shared ZipFile: parsing its directory for each member would take quadratic time."""
    return _open_cached_archive(path, tuple(get_file_signature(path)))


def close_archives() -> None:
    _open_cached_archive.cache_clear()


def list_archive(path: Path) -> list[InputFile]:
    """List the members of a zip archive, except hidden ones. Any other file lists as itself."""
    with translate_read_errors(InputFile(path)):
        if path.suffix.lower() != ".zip":
            return [InputFile(path)]
        members = _open_archive(path).infolist()
    files = []
    for member in members:
        if member.flag_bits & ZIP_ENCRYPTED_FLAG:
            raise InputError(f"{path} is encrypted with a password; extract it")
        base_name = member.filename.rpartition("/")[2]  # empty for a directory
        if base_name and not base_name.startswith("."):
            files.append(InputFile(path, member.filename))
    return files


def _walk_directory(root: Path, skipped: SkippedFiles) -> Iterator[Path]:
    """Yield the files below `root` in sorted order. Symbolic links are followed once."""
    visited = set()
    for parent, subdirectories, file_names in os.walk(root, followlinks=True):
        directory = Path(parent)
        is_zarr = directory.suffix == ".zarr" or not ZARR_MARKER_FILES.isdisjoint(file_names)
        if is_zarr:
            skipped[directory] = "it is Zarr; convert it to HDF5 as docs/data.md shows"
        if is_zarr or directory.resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(directory.resolve())
        subdirectories[:] = sorted(name for name in subdirectories if name[0] not in "._")
        if len(directory.relative_to(root).parts) > MAX_DEPTH:
            file_names = [name for name in file_names if name.lower().endswith(PHOTO_SUFFIXES)]
        for name in sorted(file_names):
            if not name.startswith("."):
                yield directory / name


def list_directory(directory: Path, skipped: SkippedFiles) -> list[InputFile]:
    """List the files and archive members below `directory`. Unreadable ones go to `skipped`."""
    files: list[InputFile] = []
    for path in _walk_directory(directory, skipped):
        try:
            # A broken link is reported, but a pipe or a device is ignored.
            if path.is_file() or not path.exists():
                files += list_archive(path)
        except (InputError, OSError) as error:
            record_skipped_file(skipped, path, error)
    return files


def list_paths(paths: Iterable[Path], skipped: SkippedFiles) -> list[InputFile]:
    """List the files in `paths`, each of which is a file, an archive or a directory."""
    files: list[InputFile] = []
    for path in paths:
        files += list_directory(path, skipped) if path.is_dir() else list_archive(path)
    return files


def record_skipped_file(skipped: SkippedFiles, file: Path | InputFile, error: Exception) -> None:
    skipped[Path(str(file))] = str(error).replace(f"{file} ", "it ", 1)


def describe_skipped_files(skipped: SkippedFiles) -> str:
    """Return a suffix for an error about a missing input, which may be one of these files."""
    if not skipped:
        return ""
    reasons = (f"{path} ({reason})" for path, reason in skipped.items())
    return f". Skipped: {format_items(reasons, 3)}"
