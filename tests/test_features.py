"""Every layout of feature files gives the same dataset, and invalid files give a one-line error."""

import pickle
import shutil
from functools import partial

import h5py
import numpy as np
import pytest
import torch
from conftest import (
    IMAGE_COUNT,
    make_tiny_boxes,
    make_tiny_features,
    read_json,
    write_features,
    write_h5,
    write_json,
)
from raw_files import (
    ROOT,
    encode_base64,
    make_tsv_row,
    make_tsv_rows,
    parse_suggested_flag,
    prepare_and_load,
    write_tsv,
    write_zipped_tsv,
)

from common.datasets.dataset import is_prepared, load_dataset
from common.errors import InputError

FEATURES = make_tiny_features()
BOXES = make_tiny_boxes()
IMAGE_IDS = np.arange(IMAGE_COUNT)
BOX_DIVISORS = [640, 480, 640, 480]
ROWS = make_tsv_rows()
LXMERT_ROWS = make_tsv_rows(lxmert=True)
save_legacy = partial(torch.save, _use_new_zipfile_serialization=False)


def write_indexed_hdf5_files(directory, index_name, protocol):
    for name, image_ids in (("train36", IMAGE_IDS[1::2]), ("val36", IMAGE_IDS[::2][::-1])):
        boxes = BOXES[image_ids]
        write_h5(
            directory / f"{name}.hdf5",
            image_features=FEATURES[image_ids],
            image_bb=boxes,
            spatial_features=np.pad(boxes / BOX_DIVISORS, ((0, 0), (0, 0), (0, 2))),
        )
        row_by_id = {image_id: row for row, image_id in enumerate(image_ids)}  # NumPy integers
        (directory / f"{name}_{index_name}.pkl").write_bytes(pickle.dumps(row_by_id, protocol))


def write_channels_first(directory):
    write_h5(
        directory / "no_suffix",
        ids=IMAGE_IDS,
        features=FEATURES.swapaxes(1, 2),
        boxes=BOXES.swapaxes(1, 2),
        widths=[640] * IMAGE_COUNT,
        heights=[480] * IMAGE_COUNT,
    )


def write_hdf5_with_json_index(directory):
    write_h5(directory / "all.h5", image_features=FEATURES[::-1])
    row_by_id = {i: IMAGE_COUNT - 1 - i for i in range(IMAGE_COUNT)}
    write_json(directory / "all_imgid2idx.json", row_by_id)


def make_per_image_writer(name_format, save_image, zipped=False):
    def write_files(directory):
        array_directory = directory / "arrays"
        array_directory.mkdir()
        for i in range(IMAGE_COUNT):
            save_image(array_directory / name_format.format(i), FEATURES[i], BOXES[i])
        torch.save({"weights": torch.ones(1)}, array_directory / "model.pth")  # not an image
        if zipped:
            shutil.make_archive(directory / "arrays", "zip", array_directory)
            shutil.rmtree(array_directory)

    return write_files


def save_css(path, features, boxes, save=torch.save):
    save({"image_feature": torch.tensor(features)}, path)


def save_rubi(path, features, boxes, save=torch.save):
    normalized = torch.tensor(boxes / BOX_DIVISORS)
    save({"pooled_feat": torch.tensor(features), "rois": boxes, "norm_rois": normalized}, path)


def save_mcan(path, features, boxes):
    np.savez(path, x=features.T, bbox=boxes, num_bbox=3, image_w=640, image_h=480)


def save_with_edited_copy(path, features, boxes):
    np.save(path, features)
    np.save(path.with_suffix(".shifted.npy"), features + 1)


def save_with_numpy_scalars(path, features, boxes):
    sizes = {"image_w": np.int64(640), "image_h": np.uint16(480)}
    torch.save({"features": features, "boxes": boxes, "keep": boxes > 0, **sizes}, path)


def write_tsv_with_float64_boxes(directory):
    rows = [row.split(b"\t") for row in ROWS]
    for fields in rows:
        fields[4] = encode_base64(BOXES[int(fields[0])], "<f8").encode()
    write_tsv(directory, map(b"\t".join, rows))


def write_virtual_dataset(directory):
    layout = h5py.VirtualLayout(FEATURES.shape, "f4")
    for start in (0, 20):
        write_h5(directory / f"shard{start}.h5", features=FEATURES[start : start + 20])
        layout[start : start + 20] = h5py.VirtualSource(f"shard{start}.h5", "features", (20, 3, 6))
    with h5py.File(directory / "features.h5", "w") as file:
        file["ids"] = IMAGE_IDS
        file.create_virtual_dataset("features", layout)


def write_external_link(directory):
    write_h5(directory / "shard0.h5", values=FEATURES)
    link = h5py.ExternalLink("shard0.h5", "values")
    write_h5(directory / "features.h5", ids=IMAGE_IDS, features=link)


def write_overlapping_tsv_files(directory):
    (directory / "a.tsv").write_bytes(b"".join(ROWS[:30]))
    (directory / "b.tsv").write_bytes(b"".join(ROWS[10:] + ROWS[-1:]))


def write_zipped_and_extracted_tsv(directory):
    write_zipped_tsv(directory, ROWS)
    write_tsv(directory, ROWS)


def write_tsv_and_hdf5(directory):
    write_tsv(directory, ROWS)
    write_channels_first(directory)


LAYOUTS_WITHOUT_BOXES = {
    "JSON index": write_hdf5_with_json_index,
    "pth": make_per_image_writer("{}.pth", save_css),
    "pth, zipped": make_per_image_writer("{}.pth", save_css, zipped=True),
    "pth with a NumPy array": make_per_image_writer(
        "{}.pth", lambda path, features, _: torch.save({"image_feature": features}, path)
    ),
    "pth, legacy format": make_per_image_writer(
        "{}.pth", partial(save_css, save=save_legacy), zipped=True
    ),
    "npy": make_per_image_writer(
        "{:012}.npy", lambda path, features, _: np.save(path, features[None])
    ),
    "npy beside an edited copy": make_per_image_writer("{}.npy", save_with_edited_copy),
    "virtual dataset": write_virtual_dataset,
    "external link": write_external_link,
}
LAYOUTS = {
    "six columns": lambda directory: (directory / "f.tsv.0").write_bytes(b"".join(ROWS)),
    "ten columns": partial(write_tsv, lines=LXMERT_ROWS),
    "byte order mark and blank line": partial(write_tsv, lines=[b"\xef\xbb\xbf", *ROWS, b"\n"]),
    "six columns, zipped": partial(write_zipped_tsv, lines=ROWS),
    "ten columns, zipped": partial(write_zipped_tsv, lines=LXMERT_ROWS),
    "zipped and extracted": write_zipped_and_extracted_tsv,
    "imgid2idx": partial(write_indexed_hdf5_files, index_name="imgid2idx", protocol=4),
    "imgid2img": partial(write_indexed_hdf5_files, index_name="imgid2img", protocol=2),
    "channels first": write_channels_first,
    "float64 boxes": write_tsv_with_float64_boxes,
    "RUBi": make_per_image_writer("COCO_val2014_{:012}.jpg.pth", save_rubi),
    "RUBi, legacy format": make_per_image_writer("{}.pth", partial(save_rubi, save=save_legacy)),
    "MCAN": make_per_image_writer("COCO_val2014_{:012}.jpg.npz", save_mcan, zipped=True),
    "NumPy scalars": make_per_image_writer("{}.pt", save_with_numpy_scalars),
    "overlapping": write_overlapping_tsv_files,
    "TSV and HDF5": write_tsv_and_hdf5,
    **LAYOUTS_WITHOUT_BOXES,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_dataset(raw_directory, layout):
    expected_fingerprint = prepare_and_load(raw_directory, "plain").fingerprint
    (raw_directory / "features.h5").unlink()
    LAYOUTS[layout](raw_directory)
    dataset = prepare_and_load(raw_directory)
    assert dataset.fingerprint == expected_fingerprint
    assert len(dataset.features.index_by_id) == IMAGE_COUNT

    indices = dataset.features.find_indices(IMAGE_IDS.astype(str))
    gathered = np.empty(FEATURES.shape, "f2")
    dataset.features.gather(indices, gathered)
    assert np.array_equal(gathered, FEATURES.astype("f2"))
    expected_boxes = np.nan if layout in LAYOUTS_WITHOUT_BOXES else BOXES / BOX_DIVISORS
    boxes = dataset.features.get_normalized_boxes()[indices]
    np.testing.assert_allclose(boxes, expected_boxes, rtol=1e-5)


def test_features_are_memory_mapped_float16(raw_directory):
    (part,) = prepare_and_load(raw_directory).features.parts
    assert isinstance(part.base, np.memmap)
    assert np.array_equal(part, FEATURES.astype("f2"))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_grid_cells_become_regions_with_boxes(raw_directory, axes):
    grids = np.random.RandomState(0).rand(IMAGE_COUNT, 2, 2, 8).astype("f2")
    write_h5(raw_directory / "features.h5", ids=IMAGE_IDS, features=grids.transpose(axes))
    features = prepare_and_load(raw_directory).features
    assert np.array_equal(features.get_by_id("7"), grids[7].reshape(4, 8))
    assert features.get_normalized_boxes()[7, 1].tolist() == [0.5, 0, 1, 0.5]


def write_ragged_features(directory, layout):
    """Write images with 3, 2 and 1 regions, in turn."""
    region_counts = 3 - IMAGE_IDS % 3
    mask = np.arange(3) < region_counts[:, None]
    if layout == "tsv":
        rows = [make_tsv_row(i, FEATURES[i, mask[i]], BOXES[i, mask[i]], False) for i in IMAGE_IDS]
        write_tsv(directory, rows)
    elif layout == "padded":
        write_features(directory / "features.h5", np.where(mask[..., None], FEATURES, 0))
    else:
        ends = np.cumsum(region_counts)
        write_h5(
            directory / "features.h5",
            ids=IMAGE_IDS,
            features=FEATURES[mask],
            image_bb=BOXES[mask],
            pos_boxes=np.stack([ends - region_counts, ends], axis=1),
        )


@pytest.mark.parametrize("layout", ["tsv", "padded", "spans"])
def test_ragged_regions_error_suggests_working_regions_flag(
    raw_directory, get_command_error, layout
):
    write_ragged_features(raw_directory, layout)
    flags = parse_suggested_flag(
        get_command_error("data", "tiny", "--from", raw_directory), "--regions"
    )
    expected = FEATURES.astype("f2")
    repeated = prepare_and_load(raw_directory, "tiny", *flags).features.get_by_id("1")
    assert np.array_equal(repeated, expected[1, [0, 1, 0]])
    truncated = prepare_and_load(raw_directory, "tiny", "--regions", 2).features.get_by_id("0")
    assert np.array_equal(truncated, expected[0, :2])


def delete_hdf5(directory):
    (directory / "features.h5").unlink()


def truncate_hdf5(directory):
    path = directory / "features.h5"
    path.write_bytes(path.read_bytes()[:3000])


def write_truncated_zip(directory):
    delete_hdf5(directory)
    (directory / "f.zip").write_bytes(b"PK\3\4")


def write_zarr(directory):
    delete_hdf5(directory)
    (directory / "trainval.zarr").mkdir()
    write_json(directory / "trainval.zarr/.zgroup", {})


def write_conflicting_features(directory, name):
    (directory / name).parent.mkdir(exist_ok=True)
    write_features(directory / name, FEATURES + 1)


def write_without_shard(directory, write_shards, shard_name):
    write_shards(directory)
    (directory / shard_name).unlink()


def write_shard_without_features(directory):
    write_virtual_dataset(directory)
    write_h5(directory / "shard20.h5", x=[1])


def make_tsv_writer(third_row):
    return partial(write_tsv, lines=[*ROWS[:2], third_row, *ROWS[3:]])


def make_hdf5_writer(**overrides):
    arrays = {"ids": IMAGE_IDS, "features": FEATURES} | overrides
    return lambda directory: write_h5(directory / "features.h5", **arrays)


INVALID_FILES = {  # keyed by the expected part of the error message
    "found no features": delete_hdf5,
    "features.h5 (it is truncated": truncate_hdf5,
    "f.zip (it is truncated": write_truncated_zip,
    "it is Zarr; convert it": write_zarr,
    "whose image has no features (such as image 39 of": partial(write_tsv, lines=ROWS[1:]),
    "the features' ids are 000, 001": make_hdf5_writer(ids=[f"{i:03}" for i in IMAGE_IDS]),
    "line 41, image 39: it differs from another image": partial(
        write_tsv, lines=ROWS + make_tsv_rows(features=FEATURES + 1)
    ),
    "image 0: it differs": partial(write_conflicting_features, name="copy.h5"),
    "give each a unique id": partial(write_conflicting_features, name="test/features.h5"),
    "feature dimension 2 after images with 6": lambda directory: write_h5(
        directory / "more.h5", ids=[77], features=np.ones((1, 3, 2))
    ),
    "f.tsv, line 3, image 37: the row is truncated": make_tsv_writer(ROWS[2][:-9] + b"\n"),
    "line 3, image 37: the row is truncated or corrupt (feature dimension 5": make_tsv_writer(
        ROWS[2][:-18] + b"\n"
    ),
    "line 3, image 37: the row is truncated or corrupt (": make_tsv_writer(
        ROWS[2][:-9] + b"!" + ROWS[2][-8:]
    ),
    "image 37: 2 regions after images with 3": make_tsv_writer(
        make_tsv_row(37, FEATURES[0, :2], BOXES[0, :2], lxmert=False)
    ),
    "line 1, image 39: 70000 does not fit float16": partial(
        write_tsv, lines=make_tsv_rows(features=np.full(FEATURES.shape, 7e4))
    ),
    "image 0: nan does not fit": make_hdf5_writer(features=FEATURES * np.nan),
    "features_imgid2idx.pkl": lambda directory: write_h5(
        directory / "features.h5", features=FEATURES
    ),
    "2,048 regions of dimension 36": make_hdf5_writer(ids=[1], features=np.zeros((1, 2048, 36))),
    "all zero": make_hdf5_writer(features=np.zeros(FEATURES.shape)),
    '"widths" and "heights" for its 40': make_hdf5_writer(widths=[1] * 41, heights=[1] * 41),
    '"boxes" is not an array': make_hdf5_writer(**{"boxes/0": [1]}),
    "has the id inf": make_hdf5_writer(ids=[np.inf, *range(1, IMAGE_COUNT)]),
    "shard20.h5, which is missing": partial(
        write_without_shard, write_shards=write_virtual_dataset, shard_name="shard20.h5"
    ),
    'shard20.h5 lacks "features"': write_shard_without_features,
    "shard0.h5, which is missing": partial(
        write_without_shard, write_shards=write_external_link, shard_name="shard0.h5"
    ),
}


@pytest.mark.parametrize("expected_message", INVALID_FILES)
def test_invalid_file_is_reported_and_prepares_nothing(
    raw_directory, get_command_error, expected_message
):
    INVALID_FILES[expected_message](raw_directory)
    assert expected_message in get_command_error("data", "tiny", "--from", raw_directory)
    assert not is_prepared("tiny", ROOT)


@pytest.mark.parametrize(
    ("write_shards", "key"), [(write_virtual_dataset, "features"), (write_external_link, "values")]
)
def test_modified_shard_invalidates_dataset(raw_directory, write_shards, key):
    write_shards(raw_directory)
    old_fingerprint = prepare_and_load(raw_directory).fingerprint
    with h5py.File(raw_directory / "shard0.h5", "r+") as file:
        file[key][0] = 9
    with pytest.raises(InputError, match=r"shard0\.h5 has changed"):
        load_dataset("tiny", ROOT)
    assert prepare_and_load(raw_directory).fingerprint != old_fingerprint


def test_skip_missing_drops_questions_without_features(raw_directory, capsys):
    def count_questions(split):
        questions = read_json(raw_directory / f"{split}_questions.json")
        return sum(question["image_id"] == 39 for question in questions)

    write_tsv(raw_directory, ROWS[1:])  # without image 39
    dataset = prepare_and_load(raw_directory, "tiny", "--skip-missing")
    assert len(dataset.train) == 200 - count_questions("train")
    assert len(dataset.test) == 65 - count_questions("test")
    assert f"excluded: {count_questions('train')} train" in capsys.readouterr().out
