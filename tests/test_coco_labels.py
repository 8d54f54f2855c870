"""Features from the zip archive of COCO's labels."""

import zipfile

import pytest
from conftest import IMAGE_COUNT
from raw_files import prepare_and_load

LABEL_FILES = {
    "coco/README.txt": "COCO 2017",
    "coco/labels/train2017/000000000001.txt": "3 0.5 0.5 0.25 0.25\n79 0.25 0.5 0.5 1\n",
    # Twelve objects of increasing width: three of class 0, then nine of class 1.
    "coco/labels/val2017/000000000002.txt": "".join(
        f"{int(i > 3)} 0.5 0.5 {i / 16} 0.5\n" for i in range(1, 13)
    ),
    "coco/labels/train2017/000000000003.txt": "",
    "coco/labels/train2017/000000000025.txt": "",
    "coco/labels/train2017/000000000099.txt": "0 0.5 0.5 1 1\n",
}


def write_label_archive(directory, label_files):
    path = directory / "coco2017labels.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in label_files.items():
            archive.writestr(name, content)
    return path


def test_regions_are_the_largest_objects(raw_directory):
    dataset = prepare_and_load(
        raw_directory, "tiny", "--features", write_label_archive(raw_directory, LABEL_FILES)
    )
    assert dataset.make_splits(0.1)["test"].name == "tiny (on boxes) test"
    store = dataset.features
    assert (len(store.index_by_id), store.num_regions, store.feature_dim) == (IMAGE_COUNT, 10, 88)

    two_objects = store.get_by_id("1")
    assert two_objects[:, :80].argmax(1).tolist() == [79, 3] * 5
    assert two_objects[0].tolist() == [0] * 79 + [16, 1, 2, 2, 4, 8, 0, 0, 0]
    boxes = store.get_normalized_boxes()[store.index_by_id["1"]]
    assert boxes[:2].tolist() == [[0, 0, 0.5, 1], [0.375, 0.375, 0.625, 0.625]]

    twelve_objects = store.get_by_id("2")
    assert twelve_objects[:, 82].tolist() == [i / 4 for i in range(12, 2, -1)]
    assert twelve_objects[:, 84:].tolist() == [[0, 0, 0, 8]] * 9 + [[0, 0, 8, 0]]

    assert not store.get_by_id("3").any()  # an empty file
    assert not store.get_by_id("4").any()  # no file


@pytest.mark.parametrize(
    ("content", "image_id", "expected_message"),
    [
        ("0 0.5 0.5 1 1", 99, "found no features"),
        ("1 2 3", 1, "no boxes"),
        ("80 0 0 1 1", 1, "no boxes"),
    ],
)
def test_invalid_labels_are_rejected(
    raw_directory, get_command_error, content, image_id, expected_message
):
    path = write_label_archive(raw_directory, {f"labels/train2017/{image_id:012}.txt": content})
    assert expected_message in get_command_error(
        "data", "tiny", "--from", raw_directory, "--features", path
    )
