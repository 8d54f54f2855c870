"""Saving and loading `model.pt`: a network, its preprocessing and what it was trained on."""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

import data
from backbones import BACKBONES, Backbone
from common.errors import InputError
from common.storage.files import atomic_write
from common.storage.format import FORMAT_VERSION
from common.storage.migration import migrate_checkpoint
from common.storage.safe_pickle import read_torch_file

LOGIT_TOLERANCE = 1e-3  # relative to the largest logit, since machines round differently
STORED_KEYS = {  # the key in model.pt of each Checkpoint field whose name differs from it
    "vocabulary": "words",
    "tokenizer_rule": "tokenising",
    "dataset_name": "data",
    "heldout_ids": "heldout",
    "answer_frequencies": "shares",
    "question_length": "length",
    "num_regions": "regions",
    "trained_pair_hashes": "trained",
    "trained_content_hashes": "contents",
}
MISMATCH_HINT = "undo any edit to the network or the tokenizer, or train again"


def build_network(architecture: dict[str, Any], vocab_size: int, num_answers: int) -> nn.Module:
    """Return a new network of plain PyTorch layers. `common.fast.accelerate` makes it faster."""
    sizes = dict(architecture)
    backbone = BACKBONES[sizes.pop("backbone")]
    feature_dim = sizes.pop("width")
    return backbone.network_class(vocab_size, num_answers, feature_dim, **sizes)


class FeatureStatistics(TypedDict):
    """Of a sample of images, each averaged over its regions."""

    count: int
    channel_means: list[float]
    total_variance: float  # summed over the channels
    norm_mean: float
    norm_std: float


@dataclass
class Checkpoint:
    """A field that an earlier format lacks gets its default."""

    network: nn.Module
    architecture: dict[str, Any]  # "backbone", "width" (feature_dim) and the constructor's sizes
    vocabulary: list[str]
    answers: list[str]
    tokenizer_rule: str  # a key of data.CLEANING_RULES, or a WordPiece rule
    dataset_name: str  # of the training data
    holdout: float
    heldout_ids: list[str] = field(default_factory=list)  # the questions held out from training
    flags: dict[str, Any] = field(default_factory=dict)  # of the training command
    lineage: str = ""  # the methods that produced it, such as "updn+tds"

    # Each is (question types, A).
    prior: Tensor | None = None  # the mean prediction on the training split
    offsets: Tensor | None = None  # added to the log-probabilities
    answer_frequencies: Tensor | None = None  # how often each answer is correct in that split

    question_length: int = 14  # in words
    num_regions: int = 5  # of the reference input, and of the training images if those are recorded
    scale: float = 1.0  # multiplies all features
    encoder: dict[str, Any] | None = None  # the settings of the encoder that produced the features

    # What common/evaluation/provenance.py records about the training data.
    probes: dict[str, list[float]] = field(default_factory=dict)  # feature projections by image id
    probe_norms: dict[str, float] = field(default_factory=dict)
    feature_statistics: FeatureStatistics | None = None
    feature_checksum: int | None = None
    trained_pair_hashes: Tensor | None = None  # of each (image id, question)
    trained_content_hashes: Tensor | None = None  # of each (image features, question)
    saw_vqa: bool = False  # whether the pretrained weights were trained on VQA's and GQA's answers

    @property
    def backbone(self) -> Backbone:
        return BACKBONES[self.architecture["backbone"]]

    def tokenize(self, questions: Iterable[str]) -> np.ndarray:
        tokenize = getattr(self.network, "tokenise", data.tokenise)
        return tokenize(questions, self.vocabulary, self.tokenizer_rule, self.question_length)

    def save(self, path: str | Path) -> None:
        content: dict[str, object] = {}
        for name, value in vars(self).items():
            key = STORED_KEYS.get(name, name)
            content[key] = value.cpu() if isinstance(value, Tensor) else value
        del content["network"]
        content["format"] = FORMAT_VERSION
        content["logits"] = _compute_reference_logits(self)
        content["weights"] = {key: value.cpu() for key, value in self.network.state_dict().items()}
        write_torch_file(Path(path), content)


@torch.no_grad()
def _compute_reference_logits(checkpoint: Checkpoint) -> Tensor:
    """Return the (2, A) logits of a constant input, which change if the network's code does."""
    feature_dim = checkpoint.architecture["width"]
    if checkpoint.backbone.needs_boxes:
        feature_dim += 4
    noise = np.random.RandomState(0).rand(2, checkpoint.num_regions, feature_dim)
    v = torch.from_numpy(3 * noise**3).float()
    words = checkpoint.vocabulary[:: len(checkpoint.vocabulary) // 8 + 1]
    q = torch.from_numpy(checkpoint.tokenize([" ".join(words[:3]), " ".join(words[::-1])]))
    network = checkpoint.network
    if not next(network.parameters()).is_cpu:
        network = copy.deepcopy(network).cpu()
    return network.eval()(v, q)


def write_torch_file(path: Path, content: Mapping[str, object]) -> None:
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # how PyTorch reports a full disk
            message = f"cannot write {path} ({error}); free disk space and run again"
            raise InputError(message) from None


def read_checkpoint_file(path: Path, hint: str = "use a model.pt that a run wrote") -> Any:
    """Load a file of tensors and plain data, without executing anything in it."""
    with path.open("rb") as file:
        try:
            return read_torch_file(file)
        except Exception as error:  # a corrupt file can raise nearly any exception
            if re.search("GLOBAL|would run", str(error)):
                raise InputError(f"{path} holds code, which is never run; {hint}") from None
            cause = f"is truncated or not a PyTorch checkpoint ({type(error).__name__})"
            raise InputError(f"{path} {cause}; {hint}") from None


def find_checkpoint(path: str | Path | None) -> Path:
    """Return the checkpoint file that `path` names: the file itself, or its run's directory."""
    if path is None:
        cause = "--ckpt is needed"
    else:
        path = Path(path)
        if path.is_dir():
            path /= "model.pt"
        if path.is_file():
            return path
        cause = f"{path} does not exist"
    available_paths = sorted(Path("runs").glob("**/model.pt"))
    if not available_paths:
        raise InputError(f"{cause}; runs/ has none, so train one with updn.py")
    raise InputError(f"{cause}; choose one of {', '.join(map(str, available_paths))}")


def _restore_checkpoint(content: dict[str, Any]) -> Checkpoint:
    content = migrate_checkpoint(content)
    network = build_network(content["architecture"], len(content["words"]), len(content["answers"]))
    network.load_state_dict(content["weights"])

    field_names = {key: name for name, key in STORED_KEYS.items()}
    values = {}
    for key, value in content.items():
        if key not in ("format", "weights", "logits"):
            values[field_names.get(key, key)] = value
    return Checkpoint(network, **values)


def _check_reference_logits(checkpoint: Checkpoint, recorded: Tensor, path: Path) -> None:
    current = _compute_reference_logits(checkpoint)
    tolerance = LOGIT_TOLERANCE * recorded.abs().max().item()
    if current.shape != recorded.shape or not torch.allclose(current, recorded, 0, tolerance):
        cause = f"this code no longer computes the logits that {path} recorded"
        raise InputError(f"{cause}; {MISMATCH_HINT}")


def load(path: str | Path) -> Checkpoint:
    """Load a `model.pt`, or the one in a run's directory. Its network has plain PyTorch layers."""
    path = find_checkpoint(path)
    content = read_checkpoint_file(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        hint = "if it is the authors', convert it with python -m tools.import_checkpoint"
        raise InputError(f"{path} was not written by this code; {hint}")
    if content["format"] > FORMAT_VERSION:
        cause = f"is from a later release (format {content['format']})"
        raise InputError(f"{path} {cause}; upgrade this code")
    try:
        checkpoint = _restore_checkpoint(content)
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = f"is corrupt, or holds another network than this code's ({error!r:.200})"
        raise InputError(f"{path} {cause}; {MISMATCH_HINT}") from None
    if not all(weight.isfinite().all() for weight in content["weights"].values()):
        raise InputError(f"{path} has weights that are not finite; train or copy it again")
    if content.get("logits") is not None:  # format 1 has none
        _check_reference_logits(checkpoint, content["logits"], path)
    return checkpoint
