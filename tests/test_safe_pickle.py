"""Pickles and PyTorch files are read correctly, and their code is never run."""

import io
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from common.errors import InputError
from common.storage import safe_pickle
from common.storage.safe_pickle import read_pickle, read_torch_file


class DirectoryCreator:
    """Unpickling this without restrictions creates the directory "created"."""

    def __reduce__(self):
        return os.mkdir, ("created",)


def serialize_legacy(content):
    """Return `content` in the format of PyTorch before 1.6."""
    buffer = io.BytesIO()
    torch.save(content, buffer, _use_new_zipfile_serialization=False)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("suffix", "save"),
    [("pth", lambda path, array: torch.save(array, path)), ("npy", np.save), ("npz", np.savez)],
)
def test_array_file_runs_no_code(raw_directory, get_command_error, suffix, save):
    save(raw_directory / f"0.{suffix}", np.array([DirectoryCreator()]))
    assert "other than numeric arrays" in get_command_error("data", "tiny", "--from", raw_directory)
    assert not Path("created").exists()


def test_legacy_torch_file_runs_no_code(raw_directory, get_command_error):
    content = {"features": torch.ones(3, 6), "other": DirectoryCreator()}
    (raw_directory / "0.pth").write_bytes(serialize_legacy(content))
    assert "other than numeric arrays" in get_command_error("data", "tiny", "--from", raw_directory)
    assert "which is never run" in get_command_error("eval", "--ckpt", raw_directory / "0.pth")
    assert not Path("created").exists()


def test_legacy_torch_file_round_trips_and_fails_when_truncated():
    matrix = torch.randn(4, 6)
    tensors = {
        "matrix": matrix,
        "view": matrix.T[1::2, 1:],
        "scalar": matrix[2, 3],
        "half": matrix.half(),
        "long": torch.arange(5),
        "parameter": torch.nn.Parameter(matrix.double()),
        "bool": matrix > 0,
        "short": (9 * matrix).short(),
        "char": (9 * matrix).char(),
    }
    other_values = {
        "fortran_order": matrix.numpy().T,
        "big_endian": matrix.numpy().astype(">f8"),
        "numpy_scalar": np.int32(7),
        "numpy_bool": matrix.numpy() > 0,
        "shape": matrix.shape,
    }
    serialized = serialize_legacy(tensors | other_values)
    loaded = read_torch_file(io.BytesIO(serialized))
    for key, tensor in tensors.items():
        assert np.array_equal(loaded[key], tensor.detach().numpy()), key
    for key, value in other_values.items():
        assert np.array_equal(loaded[key], value), key
    for length in range(len(serialized)):
        with pytest.raises((EOFError, ValueError, pickle.UnpicklingError)):
            read_torch_file(io.BytesIO(serialized[:length]))


def test_legacy_torch_file_with_unsupported_view_is_rejected():
    negated_view = serialize_legacy(torch._neg_view(torch.ones(3)))
    # Replace the None at the end of the storage's persistent id, which is its view metadata.
    storage_view = serialize_legacy(torch.ones(3)).replace(b"K\x03Nt", b"K\x03K\x01t")
    for serialized in (negated_view, storage_view):
        with pytest.raises(pickle.UnpicklingError, match="view"):
            read_torch_file(io.BytesIO(serialized))


def test_authors_checkpoint_error_suggests_import_tool(get_command_error):
    Path("model.pth").write_bytes(serialize_legacy({"w_emb.emb.weight": torch.ones(2, 2)}))
    assert "tools.import_checkpoint" in get_command_error("eval", "--ckpt", "model.pth")


def test_pickle_runs_no_code():
    path = Path("code.pkl")
    path.write_bytes(b"cos\nmkdir\n(S'created'\ntR.")
    with pytest.raises(InputError, match=r"would run os\.mkdir"):
        read_pickle(path)
    assert not Path("created").exists()


def test_python_2_pickle_is_decoded_as_latin_1():
    path = Path("python2.pkl")
    path.write_bytes(b"(dp1\nS'caf\\xe9'\np2\nI1\nsVdog\np3\nL2L\ns.")
    assert read_pickle(path) == {"café": 1, "dog": 2}


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_file_may_contain_any_plain_numpy_value(is_zip):
    content = {"empty": np.zeros((0, 4)), "names": np.array(["dog", "café"])}
    for dtype in ("?", "i1", "i2", "i8", "u1", "u2", "u4", "u8", "f2", "f8", "c8", "S2", "U2"):
        content[f"array {dtype}"] = np.arange(3).astype(dtype)
        content[f"scalar {dtype}"] = content[f"array {dtype}"][1]
    torch.save(content, "0.pt", _use_new_zipfile_serialization=is_zip)
    with open("0.pt", "rb") as file:
        loaded = read_torch_file(file)
    for key, value in content.items():
        assert np.array_equal(loaded[key], value), key


@pytest.mark.parametrize(
    "serialized",
    [
        b"\x80\x02}r" + (2**24).to_bytes(4, "little") + b".",  # a memo index, in binary
        b"(dp16777216\n.",  # the same, in text
        b"\x80\x04\x8e" + (2**28).to_bytes(8, "little") + b"x.",  # the length of a bytes object
    ],
)
def test_declared_size_in_pickle_is_rejected_without_allocation(serialized):
    path = Path("index.pkl")
    path.write_bytes(serialized)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="not a pickle of plain data"):
            read_pickle(path)
        with pytest.raises((ValueError, pickle.UnpicklingError)):
            read_torch_file(io.BytesIO(serialized))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**22


def test_oversized_pickle_is_rejected(monkeypatch):
    monkeypatch.setattr(safe_pickle, "MAX_PICKLE_BYTES", 100)
    path = Path("index.pkl")
    path.write_bytes(pickle.dumps(list(range(100))))
    with pytest.raises(InputError, match="exceeds the limit of 100 bytes"):
        read_pickle(path)
