"""Migrations that open the prepared data, checkpoints and run directories of earlier releases."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.errors import CorruptFileError, InputError
from common.storage.format import RUN_OUTPUT_FILES
from data import QUESTION_LENGTH, Split
from eval import (
    EXACT_NORMALIZERS,
    OFFICIAL_NORMALIZERS,
    AnswerNormalizers,
    normalize_lenient,
    normalize_official,
)

if TYPE_CHECKING:  # preparing data and scoring a file do not import torch
    from torch import Tensor, nn
    from torch.optim import Optimizer

RELEASES = {1: "0.1.0", 2: "0.2.0", 3: "0.3.0"}  # by format version
# A run of an earlier release keeps its own defaults for these flags.
DEFAULTED_FLAGS = "epochs bs lr clip hidden embed length pretrained loss".split()


def migrate_metadata(
    metadata: dict[str, Any], features_directory: Path, normalizers_name: str
) -> dict[str, Any]:
    """Add what prepared data of format 1 lacked: its normalizers, root and feature sources."""
    origins: dict[str, Any] = {part: {} for part in metadata["features"]}
    for part in origins:
        with suppress(OSError, ValueError, KeyError):  # opening the features reports these
            index = json.loads((features_directory / part / "index.json").read_bytes())
            origins[part] = index["sources"]
    return metadata | {
        "origins": origins,
        "root": os.path.abspath(features_directory.parent),
        "spelling": "exact" if metadata["exact"] else normalizers_name,
    }


def migrate_state_dict(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the weight-normalized layers of formats 1 and 2 to PyTorch's keys.

    BAN's attention, which has no bias, keeps its `gain` and `direction`.
    """
    migrated = {}
    for key, value in state_dict.items():
        match = re.fullmatch(r"(.*\.)(gain|direction)", key)
        if match and f"{match[1]}bias" in state_dict:
            suffix = "original0" if match[2] == "gain" else "original1"
            key = f"{match[1]}parametrizations.weight.{suffix}"
        migrated[key] = value
    return migrated


def migrate_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a model.pt with today's keys."""
    if content["format"] < 3:
        content = content | {"weights": migrate_state_dict(content["weights"])}
    return {"saw_vqa": content["tokenising"] == "wordpiece"} | content  # which format 1 lacks


def _migrate_optimizer_state(
    state_dict: dict[str, Any], module: nn.Module, optimizer: Optimizer
) -> dict[str, Any]:
    """Reorder a weight-normalized layer from (direction, bias, gain) to (bias, gain, direction)."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    index_by_parameter = {parameter: index for index, parameter in enumerate(parameters)}
    new_indices: dict[int, int] = {}
    for layer in module.modules():
        if hasattr(layer, "parametrizations"):
            first = index_by_parameter[next(layer.parameters())]
            new_indices |= {first: first + 2, first + 1: first, first + 2: first + 1}
    state = {new_indices.get(index, index): value for index, value in state_dict["state"].items()}
    return state_dict | {"state": state}


def migrate_training_state(
    content: dict[str, Any], modules: list[nn.Module], optimizers: list[Optimizer]
) -> dict[str, Any]:
    """Return the content of a resume.pt with today's keys. Its parts alternate between the two."""
    if content.get("format", 2) >= 3:
        return content
    parts = []
    states = batched(content["parts"], 2, strict=True)
    for module, optimizer, (weights, moments) in zip(modules, optimizers, states, strict=True):
        parts.append(migrate_state_dict(weights))
        parts.append(_migrate_optimizer_state(moments, module, optimizer))
    return content | {"parts": parts}


def _normalize_as_format3(answer: str) -> str:
    """Like `normalize_lenient`, but "2.50" differs from "2.5", as in formats 2 and 3."""
    text = answer.strip().removesuffix(".").removesuffix("。")
    return text if re.fullmatch(r"-?\d+[.,]\d+", text) else normalize_lenient(answer)


def restore_training_data(train: Split, rule: str, version: int) -> tuple[Split, str]:
    """Return the questions and tokenizer rule with which an earlier release started a run."""
    annotations = train.typed_annotations
    normalizers = annotations.normalizers
    if version > 1:
        replacements = [_normalize_as_format3 if n is normalize_lenient else n for n in normalizers]
        normalizers = AnswerNormalizers(*replacements)
        train = replace(train, annotations=replace(annotations, normalizers=normalizers))
        return train.take(annotations.is_answered), rule
    if normalizers is not EXACT_NORMALIZERS:
        normalizers = OFFICIAL_NORMALIZERS._replace(few_annotators=normalize_official)
    return replace(train, annotations=replace(annotations, normalizers=normalizers)), "genb"


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        message = f"{path} is truncated or not valid JSON ({error}); restore it"
        raise CorruptFileError(path, message) from None


def read_run_record(directory: Path) -> dict[str, Any] | None:
    """Return run.json, with the flags that its release lacked; None if nothing was saved yet."""
    has_outputs = any((directory / name).exists() for name in RUN_OUTPUT_FILES)
    if not (has_outputs and (directory / "run.json").exists()):
        return None
    record: dict[str, Any] = {"format": 1} | _read_json(directory / "run.json")
    if record["format"] == 1 and "epochs" in record["flags"]:
        record["flags"]["length"] = QUESTION_LENGTH
    if record["format"] <= 2 and record["method"] == "rubi":
        record["flags"]["loss"] = "bce"
    return record


def read_metrics(directory: Path) -> dict[str, Any]:
    """Return a finished run's metrics.json, with a remark if an earlier release started the run."""
    if not (directory / "metrics.json").exists():
        raise InputError(f"{directory} is not a finished run; name a directory with metrics.json")
    metrics = _read_json(directory / "metrics.json")
    if "format" not in metrics:
        metrics["format"] = 1
        metrics["inputs"] = (read_run_record(directory) or {}).get("inputs", {})
        if "before" in metrics:  # a test-time run, whose held-out stream was too short
            metrics["heldout_once"] = metrics.pop("heldout", None)
    metrics.setdefault("remarks", [])
    if metrics["format"] in RELEASES:
        remark = f"{directory} is from release {RELEASES[metrics['format']]}, with its defaults"
        if metrics["format"] == 1:
            remark += ", and counts any questions that its model trained on"
        metrics["remarks"].append(f"{remark}; move it, or pass another --out, to run today's code")
    return metrics


def list_legacy_name_flags(flags: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the subsets of non-default `flags` by which formats 1 and 2 named a run directory."""
    omitted_sets = [(), ("device",), ("out", "root", "device", "ckpt")]
    return [
        {flag: value for flag, value in flags.items() if flag not in omitted}
        for omitted in omitted_sets
    ]


def migrate_shift_flags(metadata: dict[str, Any]) -> dict[str, Any]:
    """Before tools.shift had --minority, it moved whole groups, as --minority 0 does."""
    if "cut" in metadata and "--minority" not in metadata["cut"]:
        return metadata | {"cut": [*metadata["cut"], "--minority", 0]}
    return metadata
