"""Listing directories and reading the members of zip archives."""

import random
import zipfile
from pathlib import Path

import pytest

from common.datasets.input_files import InputFile, list_archive, list_directory
from common.errors import CorruptFileError


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_member_name_without_utf8_flag_is_decoded(tmp_path, encoding):
    encoded_name = "café.txt".encode(encoding)
    placeholder = b"x" * len(encoded_name)  # an ASCII name gets no flag
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(placeholder.decode(), "content")
    path.write_bytes(path.read_bytes().replace(placeholder, encoded_name))
    (member,) = list_archive(path)
    assert member.name == "café.txt"
    with member.open() as file:
        assert file.read() == b"content"


@pytest.mark.parametrize(
    ("method", "module"),
    [
        (zipfile.ZIP_DEFLATED, "zlib"),
        (zipfile.ZIP_BZIP2, "bz2"),
        (zipfile.ZIP_LZMA, "lzma"),
        (zipfile.ZIP_ZSTANDARD, "compression.zstd"),
    ],
)
def test_corrupt_member_raises_corrupt_file_error(tmp_path, method, module):
    pytest.importorskip(module)
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("a", str(random.Random(0).sample(range(10**6), 1000)))
    content = bytearray(path.read_bytes())
    content[35:90] = b"\xff" * 55  # the member's data starts at offset 31
    path.write_bytes(content)
    with pytest.raises(CorruptFileError), InputFile(path, "a").open() as file:
        file.read()


def test_only_photos_are_listed_below_max_depth():
    paths = [Path("a/b/c/train.csv"), Path("a/b/c/d/e/1.PNG"), Path("a/b/c/d/train.csv")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert [file.path for file in list_directory(Path(), {})] == paths[:2]
