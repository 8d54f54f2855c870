"""Encoding photos, with tiny networks of random weights."""

import json
import shutil
import zipfile
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from conftest import read_json, write_json
from test_photos import GRADIENT, RGB, save_photo, save_rotated_jpeg

from common.datasets.input_files import InputFile
from common.datasets.photos import encode_photos
from common.errors import InputError
from tools.prediction import encode_photo

transformers = pytest.importorskip("transformers")

from common.datasets.encoder import Encoder  # noqa: E402

LAYER_SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCH_SIZES = {"image_size": 32, "patch_size": 8}
VIT_CONFIG = {**LAYER_SIZES, **PATCH_SIZES, "intermediate_size": 8}
TEXT_CONFIG = {**LAYER_SIZES, "intermediate_size": 8, "vocab_size": 9}
NETWORKS = {
    "vit": ("ViTForImageClassification", VIT_CONFIG),
    "registers": ("Dinov2WithRegistersModel", LAYER_SIZES | PATCH_SIZES),
    "resnet": ("ResNetModel", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
    "clip": ("CLIPModel", {"vision_config": VIT_CONFIG, "text_config": TEXT_CONFIG}),
    "masked": ("ViTMAEModel", {**VIT_CONFIG, "mask_ratio": 0.0}),
    "text": ("BertModel", TEXT_CONFIG),
}
PROCESSOR_CONFIG = {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 40},
    "crop_size": 32,
    "image_mean": [0.5, 0.25, 0.0],
    "image_std": [0.5, 0.5, 0.5],
}


def save_network(kind, directory):
    class_name, config = NETWORKS[kind]
    network_class = getattr(transformers, class_name)
    network_class(network_class.config_class(**config)).save_pretrained(directory)
    write_json(Path(directory, "preprocessor_config.json"), PROCESSOR_CONFIG)
    return str(directory)


@pytest.fixture
def encoder():
    return Encoder(save_network("vit", "vit"), "cpu")


def compute_features(encoder, photo):
    return encoder.encode([encoder.read(photo)])[0]


def save_distinct_photos(count):
    return {str(i): save_photo(np.roll(RGB, i, axis=1), f"{i}.png") for i in range(count)}


def test_downscaled_jpeg_keeps_its_exif_orientation(encoder):
    rotated = encoder.read(save_rotated_jpeg(GRADIENT))
    assert np.allclose(rotated, encoder.read(save_photo(GRADIENT)), atol=3)


@pytest.mark.parametrize("kind", ["vit", "registers", "resnet", "clip"])
def test_region_features_depend_on_the_pixels_in_their_box(kind):
    encoder = Encoder(save_network(kind, kind), "cpu")
    pixels = np.full((40, 200, 3), 128, "u1")
    before = compute_features(encoder, save_photo(pixels))
    pixels[:10, 150:] = (255, 0, 0)  # the top right corner, which a center crop would remove
    after = compute_features(encoder, save_photo(pixels))
    assert after.shape == (16, 8)
    most_changed_region = abs(after - before).sum(1).argmax()
    assert encoder.boxes[most_changed_region].tolist() == [0.75, 0, 1, 0.25]


def test_features_are_the_patch_tokens_of_the_normalized_photo(encoder):
    pixels = np.random.RandomState(0).randint(256, size=(32, 32, 3), dtype="u1")
    normalized = (torch.tensor(pixels) / 255 - torch.tensor([0.5, 0.25, 0])) / 0.5
    tokens = encoder.network(normalized.permute(2, 0, 1)[None]).last_hidden_state.detach()
    assert np.allclose(compute_features(encoder, save_photo(pixels)), tokens[0, 1:], atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"image_processor_type": "ViTImageProcessor"},  # with its default mean and std
        {"image_processor_type": "ViTImageProcessor", "do_rescale": False},
        {"image_processor_type": "ViTImageProcessor", "rescale_factor": 1 / 127.5},
        {"image_processor_type": "ViTImageProcessor", "do_normalize": False},
        {"image_processor_type": "EfficientNetImageProcessor", "include_top": True},
        {"image_processor_type": "EfficientNetImageProcessor", "rescale_offset": True},
        {"image_processor_type": "MobileViTImageProcessor", "crop_size": 32},  # reverses channels
    ],
)
def test_features_match_the_models_image_processor(options):
    save_network("vit", "vit")
    write_json("vit/preprocessor_config.json", {"size": 32, **options})
    encoder = Encoder("vit", "cpu")
    encoder.settings = json.loads(json.dumps(encoder.settings))  # as a checkpoint restores them
    pixels = np.random.RandomState(1).randint(256, size=(32, 32, 3), dtype="u1")
    processor = transformers.AutoImageProcessor.from_pretrained("vit", backend="pil")
    pixel_values = processor(pixels, return_tensors="pt")["pixel_values"].float()
    expected = encoder.network(pixel_values).last_hidden_state.detach()[0, 1:]
    assert np.allclose(compute_features(encoder, save_photo(pixels)), expected, atol=1e-4)


def test_standard_processor_has_the_settings_that_stored_features_record(encoder):
    preprocessing = {"size": 32, "grid": 4, "mean": [0.5, 0.25, 0.0], "std": [0.5, 0.5, 0.5]}
    assert encoder.settings.keys() == {"name", "weights", *preprocessing}
    assert json.dumps(preprocessing)[1:-1] in json.dumps(encoder.settings)


def test_border_cell_is_split_between_regions(encoder):
    column_indices = torch.arange(7.0).expand(1, 1, 7, 7)
    encoder.network = lambda pixel_values: SimpleNamespace(last_hidden_state=column_indices)
    first_row = compute_features(encoder, save_photo(RGB))[:4, 0]
    assert first_row * 7 == pytest.approx([3, 15, 27, 39])


def test_settings_rebuild_the_encoder_unless_its_weights_changed(encoder):
    settings = json.loads(json.dumps(encoder.settings))
    assert (settings["name"], settings["size"]) == (str(Path("vit").absolute()), 32)
    assert Encoder(shutil.copytree("vit", "copy"), "cpu").settings["weights"] == settings["weights"]
    photo = save_photo(RGB)
    features, _ = encode_photo(settings, photo.path, "cpu")
    assert np.array_equal(features, compute_features(encoder, photo))
    save_network("vit", "vit")
    with pytest.raises(InputError, match="have changed"):
        encode_photo(settings, photo.path, "cpu")


@pytest.mark.parametrize(
    ("kind", "config_overrides", "expected_message"),
    [
        ("text", {}, "not an image encoder"),
        ("masked", {}, "not deterministic"),
        ("vit", {"num_hidden_layers": 2}, "missing weights"),
        ("vit", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "custom code"),
    ],
)
def test_unusable_model_is_rejected_without_running_its_code(
    kind, config_overrides, expected_message
):
    config_path = Path(save_network(kind, "model"), "config.json")
    write_json(config_path, read_json(config_path) | config_overrides)
    Path("model/own.py").write_text("open('executed', 'w')")
    with pytest.raises(InputError, match=expected_message) as error:
        Encoder("model", "cpu")
    assert "\n" not in str(error.value)
    assert not Path("executed").exists()


def test_unavailable_device_is_rejected(encoder):
    with pytest.raises(InputError, match="use --device cpu"):
        Encoder("vit", "cuda:99")


def test_zipped_photos_are_encoded_in_order(encoder):
    photos = save_distinct_photos(19)
    with zipfile.ZipFile("all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for photo in photos.values():
            archive.write(photo.path)
    members = {key: InputFile(Path("all.zip"), photo.name) for key, photo in photos.items()}
    images = list(encode_photos(members, encoder, Path("cache")))
    assert [image.image_id for image in images] == list(photos)
    for image in images:
        expected = compute_features(encoder, photos[image.image_id])
        assert np.allclose(image.features, expected, atol=2e-3)
        assert np.array_equal(image.boxes / np.tile(image.size, 2), encoder.boxes)


def test_only_uncached_photos_are_encoded(encoder):
    photos = save_distinct_photos(20)

    def count_encoded_photos(encoder, limit=None):
        with patch.object(encoder, "encode", wraps=encoder.encode) as encode:
            images = list(islice(encode_photos(photos, encoder, Path("cache")), limit))
        for image in images:
            expected = compute_features(encoder, photos[image.image_id])
            assert np.allclose(image.features, expected, atol=2e-3)
        return sum(len(call.args[0]) for call in encode.call_args_list)

    assert count_encoded_photos(encoder, limit=9) == 16  # two batches
    assert count_encoded_photos(encoder) == 4
    assert count_encoded_photos(encoder) == 0
    cache_file = next(Path("cache").iterdir())
    cache_file.write_bytes(cache_file.read_bytes()[:300])
    assert count_encoded_photos(encoder) == 1
    save_photo(255 - RGB, "3.png")
    assert count_encoded_photos(encoder) == 1
    assert count_encoded_photos(Encoder(save_network("vit", "vit"), "cpu")) == 20


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_gpu_features_match_cpu_features(kind):
    cpu_encoder = Encoder(save_network(kind, kind), "cpu")
    gpu_encoder = Encoder(kind, "cuda")
    assert cpu_encoder.settings == gpu_encoder.settings
    photo = save_photo(RGB)
    expected = compute_features(cpu_encoder, photo)
    assert np.allclose(compute_features(gpu_encoder, photo), expected, atol=0.02)
