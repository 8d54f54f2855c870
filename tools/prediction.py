"""One model's answers and attention for one question, as tools.ask and tools.plot show them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.checkpoint import Checkpoint
from common.datasets.dataset import PreparedDataset
from common.datasets.input_files import InputFile
from common.datasets.questions import normalize_image_id
from common.errors import InputError
from common.evaluation.probabilities import compute_log_probabilities
from data import CLEANING_RULES, clean_questions, infer_question_types

TOP_ANSWER_COUNT = 5
MAX_WORD_COUNT = 400  # more than any model reads
UNKNOWN_WORD = "☃"  # in no vocabulary


class Regions(NamedTuple):
    features: np.ndarray  # (K, D)
    boxes: np.ndarray  # (K, 4) corners, as fractions of the image's size; NaN if not stored


class Prediction(NamedTuple):
    top: dict[str, float]  # the most probable answers and their probabilities, highest first
    unread: list[str]  # the words that are out of vocabulary, or truncated
    attention: np.ndarray | None  # (K,), if the network has an `attention` method
    boxes: np.ndarray  # as in Regions


def load_regions(dataset: PreparedDataset, image_id: str) -> Regions:
    store = dataset.features
    key = normalize_image_id(image_id)
    if key not in store.index_by_id:
        raise InputError(
            f"this model reads precomputed features, and {dataset.title} has no image {image_id}; "
            f"pass an image id, such as {store.ids[0]}"
        )
    return Regions(store.get_by_id(key), store.get_normalized_boxes()[store.index_by_id[key]])


def encode_photo(settings: dict, photo_path: Path, device: str | None) -> Regions:
    """Encode a photo with the encoder whose `settings` a checkpoint recorded."""
    from common.datasets.encoder import Encoder  # needs an optional dependency

    if not photo_path.is_file():
        raise InputError(f"{photo_path} is not a file; pass a photo, and then the question")
    encoder = Encoder(settings["name"], device)
    if encoder.settings["weights"] != settings["weights"]:
        raise InputError(
            f"the weights of {settings['name']} have changed since training; "
            "restore them, or prepare the data and train again"
        )
    encoder.settings = settings
    (features,) = encoder.encode([encoder.read(InputFile(photo_path))])
    return Regions(features, encoder.boxes)


def find_unread_words(checkpoint: Checkpoint, question: str) -> list[str]:
    """Return the words that an unknown word can replace without changing the tokens."""
    rule = checkpoint.tokenizer_rule if checkpoint.tokenizer_rule in CLEANING_RULES else "genb"
    all_words = clean_questions([question], rule)[0].split()
    words = all_words[:MAX_WORD_COUNT]
    variants = [[*words[:index], UNKNOWN_WORD, *words[index + 1 :]] for index in range(len(words))]
    tokens, *variant_tokens = checkpoint.tokenize([" ".join(text) for text in (words, *variants)])
    unread = [word for word, other in zip(words, variant_tokens) if np.array_equal(other, tokens)]
    return list(dict.fromkeys(unread + all_words[MAX_WORD_COUNT:]))


def make_features(checkpoint: Checkpoint, regions: Regions) -> Tensor:
    """Return v, (1, K, D), rounded and scaled as in training."""
    features = regions.features.astype(np.float16).astype(np.float32) * checkpoint.scale
    if checkpoint.backbone.needs_boxes:
        features = np.concatenate([features, regions.boxes], 1, dtype=np.float32)
    return torch.from_numpy(features[None])


def compute_attention(network: nn.Module, v: Tensor, q: Tensor) -> np.ndarray | None:
    if not hasattr(network, "attention"):
        return None
    weights = network.attention(network.encode_image(v), network.encode_question(q))  # type: ignore[operator]
    return weights[0].cpu().numpy()


@torch.no_grad()
def predict_answers(
    checkpoint: Checkpoint, v: Tensor, question: str, boxes: np.ndarray
) -> Prediction:
    network = checkpoint.network.eval()
    device = next(network.parameters()).device
    v = v.to(device)
    q = torch.from_numpy(checkpoint.tokenize([question])).to(device)
    (type_index,) = infer_question_types([question])
    offsets = 0 if checkpoint.offsets is None else checkpoint.offsets[type_index].to(device)
    probabilities = compute_log_probabilities(network(v, q), offsets)[0].exp()
    top_indices = probabilities.argsort(descending=True)[:TOP_ANSWER_COUNT].tolist()
    return Prediction(
        top={checkpoint.answers[index]: probabilities[index].item() for index in top_indices},
        unread=find_unread_words(checkpoint, question),
        attention=compute_attention(network, v, q),
        boxes=boxes,
    )
