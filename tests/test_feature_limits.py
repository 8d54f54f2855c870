"""Feature files past a limit are rejected from their headers, and valid ones are not corrupt."""

import gzip
import io
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
import torch
from conftest import write_h5
from raw_files import make_tsv_rows, write_tsv

from common.datasets.feature_files import arrays, detect_feature_file, tsv
from common.datasets.input_files import InputFile
from common.errors import CorruptFileError, InputError

HUGE = 10**6  # reading an array with two such axes would raise MemoryError
HDF5_PATH = Path("f.h5")


def read_images(path):
    return list(detect_feature_file(InputFile(path)).read())


@pytest.mark.parametrize(
    ("shapes", "expected_message"),
    [
        ({"features": (2, HUGE, HUGE)}, "1,000,000 regions of dimension 1,000,000"),
        ({"features": (2, HUGE * HUGE)}, "1 regions of dimension 1,000,000,000,000"),
        ({"features": (2, 8, HUGE, HUGE)}, "1,000,000,000,000 regions of dimension 8"),
        ({"features": (2, 0, 8)}, "0 regions of dimension 8"),
        ({"features": (2, 3, 0)}, "3 regions of dimension 0"),
        ({"features": (2, 8, 0, 2)}, "0 regions of dimension 8"),
        ({"features": (2, 8, HUGE), "boxes": (2, 4, HUGE)}, "1,000,000 regions of dimension 8"),
        ({"ids": (HUGE, HUGE)}, '"ids" has .* bytes'),
        ({"widths": (HUGE, HUGE), "heights": (2,)}, '"widths" has .* bytes'),
        ({"features": (6, 8), "pos_boxes": (HUGE, HUGE)}, '"pos_boxes" has .* bytes'),
    ],
)
def test_hdf5_shape_is_rejected_before_reading(shapes, expected_message):
    with h5py.File(HDF5_PATH, "w") as file:
        for key, shape in ({"features": (2, 3, 8), "ids": (2,)} | shapes).items():
            file.create_dataset(key, shape, "i4")  # without values, this takes no disk space
    with pytest.raises(InputError, match=expected_message):
        read_images(HDF5_PATH)


def test_hdf5_span_is_rejected_before_reading():
    with h5py.File(HDF5_PATH, "w") as file:
        file.update(ids=[1], pos_boxes=[[0, HUGE * HUGE]])
        file.create_dataset("features", (HUGE * HUGE, 8), "f4")
    with pytest.raises(InputError, match="1,000,000,000,000 regions of dimension 8"):
        read_images(HDF5_PATH)


def test_mismatched_spatial_features_are_not_read():
    with h5py.File(HDF5_PATH, "w") as file:
        file.update(ids=[1], features=np.ones((1, 3, 8)), boxes=np.ones((1, 3, 4)))
        file.create_dataset("spatial_features", (1, 3, HUGE * HUGE), "f4")
    (image,) = read_images(HDF5_PATH)
    assert np.isnan(image.size).all()


def test_locked_hdf5_is_reported_as_locked():
    fcntl = pytest.importorskip("fcntl")
    write_h5(HDF5_PATH, ids=[1], features=np.ones((1, 3, 8)))
    with HDF5_PATH.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # as HDF5 does in a process that writes the file
        with pytest.raises(InputError, match="is locked; close it"):
            read_images(HDF5_PATH)
    assert len(read_images(HDF5_PATH)) == 1


def test_missing_hdf5_filter_is_reported_with_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with h5py.File(HDF5_PATH, "w") as file:
        file["ids"] = [1]
        file.create_dataset("features", (1, 3, 8), "f4", compression=511, allow_unknown_filter=True)
    with pytest.raises(InputError, match="filter 511; run pip install hdf5plugin"):
        read_images(HDF5_PATH)


def read_array_file(path):
    return list(arrays.read_array_files({"0": InputFile(Path(path))}))


def make_npy_header(dtype, shape):
    buffer = io.BytesIO()
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer, header)
    return buffer.getvalue()


@pytest.mark.parametrize(("dtype", "shape"), [("<f4", (HUGE, HUGE)), ("S1000000", (HUGE,))])
def test_npy_and_npz_shapes_are_rejected_from_the_header(dtype, shape):
    header = make_npy_header(dtype, shape)
    Path("0.npy").write_bytes(header)
    with zipfile.ZipFile("0.npz", "w") as archive:
        archive.writestr("features.npy", header)
    for path in ("0.npy", "0.npz"):
        with pytest.raises(InputError, match="exceeds the limit"):
            read_array_file(path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_broadcast_tensor_is_rejected_from_its_shape(is_zip):
    tensor = torch.ones(1, dtype=torch.half).expand(HUGE, HUGE)
    torch.save(tensor, "0.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(InputError, match=r"shape \(1000000, 1000000\), which exceeds the limit"):
        read_array_file("0.pt")


def test_oversized_array_file_is_rejected_before_loading(monkeypatch):
    zeros = np.zeros((100, 100))
    np.save("0.npy", zeros)
    np.savez_compressed("0.npz", zeros)
    Path("0.npy.gz").write_bytes(gzip.compress(Path("0.npy").read_bytes()))
    monkeypatch.setattr(arrays, "MAX_FILE_BYTES", 10_000)
    monkeypatch.setattr(np, "load", Mock(side_effect=AssertionError))
    for path in ("0.npy", "0.npz", "0.npy.gz"):
        with pytest.raises(InputError, match="exceeds the limit of 10,000 bytes"):
            read_array_file(path)


def test_tsv_line_over_the_limit_is_not_reported_as_corrupt(monkeypatch):
    rows = make_tsv_rows()
    write_tsv(Path(), rows)
    monkeypatch.setattr(tsv, "MAX_LINE_BYTES", len(rows[0]))
    assert len(read_images(Path("f.tsv"))) == len(rows)
    monkeypatch.setattr(tsv, "MAX_LINE_BYTES", len(rows[0]) - 1)
    with pytest.raises(InputError, match="line 1 exceeds the limit") as error:
        read_images(Path("f.tsv"))
    assert not isinstance(error.value, CorruptFileError)  # which would delete a download
