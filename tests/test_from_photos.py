"""Preparing a dataset from photos, with a fake encoder."""

import shutil
import sys

import pytest
from conftest import IMAGE_COUNT, TINY_FLAGS, read_json, run_command, write_features, write_json
from raw_files import (
    ROOT,
    install_fake_encoder,
    list_converted_features,
    make_photo_bytes,
    parse_suggested_flag,
    prepare_and_load,
)

from common.datasets.dataset import load_dataset
from common.datasets.photos import DEFAULT_ENCODER
from common.errors import InputError

WRONG_SPLIT_MESSAGE = "its split's photos are in"


@pytest.fixture(autouse=True)
def encoded_photos(raw_directory, monkeypatch):
    """Replace the features in `raw` with photos. Return the list of encoded photos."""
    (raw_directory / "features.h5").unlink()
    (raw_directory / "photos").mkdir()
    for i in range(IMAGE_COUNT + 5):
        (raw_directory / f"photos/{i}.jpg").write_bytes(make_photo_bytes(i))
    return install_fake_encoder(monkeypatch)


def get_photo_number(dataset, image_id):
    """Return the argument of make_photo_bytes that gave this image's features."""
    return dataset.features.get_by_id(image_id)[0, 0] / len(DEFAULT_ENCODER) - 1


def write_split_directories(directory, test_offset, test_id_prefix=""):
    """Write 20 photos in each of train/ and test/. The questions differ only in punctuation."""
    shutil.rmtree(directory)
    for split, question, offset, id_prefix in (
        ("train", "Is it red?", 0, ""),
        ("test", "is it, RED!", test_offset, test_id_prefix),
    ):
        (directory / split).mkdir(parents=True)
        rows = []
        for i in range(20):
            (directory / split / f"{id_prefix}{i}.jpg").write_bytes(make_photo_bytes(i + offset))
            rows.append({"image_id": f"{id_prefix}{i}", "question": question, "answer": i % 2})
        write_json(directory / f"{split}.json", rows)


def test_only_referenced_photos_are_encoded(raw_directory, encoded_photos):
    dataset = prepare_and_load(raw_directory)
    assert dataset.encoder == {"name": DEFAULT_ENCODER}
    assert dataset.title == "tiny"
    assert len(encoded_photos) == IMAGE_COUNT
    assert get_photo_number(dataset, "7") == 7


def test_features_take_precedence_without_images_or_encoder_flag(raw_directory):
    write_features(raw_directory / "features.h5")
    assert prepare_and_load(raw_directory).encoder is None
    shutil.make_archive("other", "zip", raw_directory / "photos")
    assert prepare_and_load(raw_directory, "tiny", "--images", "other.zip").encoder
    assert prepare_and_load(raw_directory, "tiny", "--encoder", "vit").encoder == {"name": "vit"}


def test_only_modified_photo_is_encoded_again(raw_directory, encoded_photos):
    fingerprint = prepare_and_load(raw_directory).fingerprint
    assert prepare_and_load(raw_directory).fingerprint == fingerprint
    assert len(encoded_photos) == IMAGE_COUNT
    (raw_directory / "photos/7.jpg").write_bytes(make_photo_bytes(99))
    with pytest.raises(InputError, match=r"7\.jpg has changed"):
        load_dataset("tiny", ROOT)
    dataset = prepare_and_load(raw_directory)
    assert [get_photo_number(dataset, image_id) for image_id in "678"] == [6, 99, 8]
    assert len(encoded_photos) == IMAGE_COUNT + 1
    assert len(list_converted_features()) == 1


def test_missing_photo_is_reported_before_encoding(
    raw_directory, encoded_photos, get_command_error
):
    (raw_directory / "photos/7.jpg").unlink()
    assert "1 images have no photo (such as 7)" in get_command_error(
        "data", "tiny", "--from", raw_directory
    )
    assert not encoded_photos
    assert "7" not in prepare_and_load(raw_directory, "tiny", "--skip-missing").train.image_ids


def test_features_are_reusable_after_photos_are_deleted(
    raw_directory, encoded_photos, get_command_error
):
    fingerprint = prepare_and_load(raw_directory, "tiny", "--encoder", "vit").fingerprint
    shutil.rmtree(raw_directory / "photos")
    flags = parse_suggested_flag(
        get_command_error("data", "tiny", "--from", raw_directory), "--features"
    )
    dataset = prepare_and_load(raw_directory, "tiny", *flags)
    assert (dataset.fingerprint, dataset.encoder) == (fingerprint, {"name": "vit"})
    assert len(encoded_photos) == IMAGE_COUNT


def test_photo_cache_is_shared_between_datasets(raw_directory, encoded_photos, capsys):
    prepare_and_load(raw_directory)
    assert f"encoding {IMAGE_COUNT} photos" in capsys.readouterr().out
    (raw_directory / "photos/7.jpg").unlink()
    dataset = prepare_and_load(raw_directory, "subset", "--skip-missing")
    assert len(dataset.features.index_by_id) == IMAGE_COUNT - 1
    assert len(encoded_photos) == IMAGE_COUNT


def test_same_photo_under_another_id_counts_as_train_overlap(raw_directory, capsys):
    write_split_directories(raw_directory, test_offset=5, test_id_prefix="copy")
    prepare_and_load(raw_directory)
    assert "repeats: 15 test questions" in capsys.readouterr().out
    run_command("updn", *TINY_FLAGS, "--holdout", 0, "--out", "out")
    score = read_json("out/metrics.json")["test"]
    assert (score["trained_on"], score["questions"]) == (15, 5)


def test_one_id_matches_a_different_photo_in_each_split(raw_directory, get_command_error):
    write_split_directories(raw_directory, test_offset=50)
    message = get_command_error(
        "data", "tiny", "--from", raw_directory, "--images", raw_directory / "train"
    )
    assert WRONG_SPLIT_MESSAGE in message
    for flags in ([], ["--features", ROOT / "tiny"]):
        dataset = prepare_and_load(raw_directory, "tiny", *flags)
        assert get_photo_number(dataset, dataset.train.image_ids[0]) == 0
        assert get_photo_number(dataset, dataset.test.image_ids[0]) == 50


@pytest.mark.parametrize(
    ("train_name", "test_name"), [("train", "val"), ("Train", "Test"), ("training", "testing")]
)
def test_test_id_never_matches_a_training_photo(
    raw_directory, get_command_error, train_name, test_name
):
    write_split_directories(raw_directory, test_offset=50)
    train_directory = (raw_directory / "train").rename(raw_directory / train_name)
    test_directory = (raw_directory / "test").rename(raw_directory / test_name)
    dataset = prepare_and_load(raw_directory)
    assert get_photo_number(dataset, dataset.test.image_ids[0]) == 50
    message = get_command_error(
        "data", "tiny", "--from", raw_directory, "--images", train_directory
    )
    assert WRONG_SPLIT_MESSAGE in message
    (test_directory / "1.jpg").unlink()
    assert WRONG_SPLIT_MESSAGE in get_command_error("data", "tiny", "--from", raw_directory)


def test_checkpoint_rejects_features_with_other_preprocessing(
    raw_directory, get_command_error, monkeypatch
):
    module = sys.modules["common.datasets.encoder"]
    encoder_class = module.Encoder

    def prepare_with_mean(mean):
        encoder = encoder_class(DEFAULT_ENCODER, "cpu")
        encoder.settings.update(weights="digest", mean=mean)
        monkeypatch.setattr(module, "Encoder", lambda name, device: encoder)
        prepare_and_load(raw_directory)

    prepare_with_mean(0.5)
    run_command("updn", *TINY_FLAGS, "--out", "out")
    prepare_with_mean(0)
    assert "(mean 0, not 0.5)" in get_command_error("eval", "--ckpt", "out")
