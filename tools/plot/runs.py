"""The runs in a figure: their records, their labels, and whether they are out of date."""

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from backbones import BACKBONES
from common.checkpoint import find_checkpoint
from common.datasets.dataset import PreparedDataset, is_prepared, load_dataset
from common.errors import InputError, format_items, sanitize_text
from common.jobs.inputs import compute_input_fingerprints
from common.runtime.fingerprint import find_edited_files
from common.runtime.run_directory import LOCATION_FLAGS, find_changed_inputs
from common.storage.digests import compute_file_digests
from common.storage.migration import RELEASES, read_metrics, read_run_record


@dataclass(frozen=True)
class PlottedRun:
    directory: Path
    is_finished: bool
    format_version: int
    lineage: str  # such as "updn+tds"
    dataset_title: str
    flags: dict[str, Any]
    training_flags: dict[str, Any]  # of the source checkpoint; empty for a training run
    inputs: dict[str, Any]  # the fingerprints of its code, data and source checkpoint
    label: str = ""  # runs with the same label are pooled


def read_run(directory: Path) -> PlottedRun:
    is_finished = (directory / "metrics.json").exists()
    record = read_metrics(directory) if is_finished else read_run_record(directory)
    if not record:
        raise InputError(
            f"{directory} holds no run's output; pass a run's directory, after its first epoch"
        )
    return PlottedRun(
        directory=directory,
        is_finished=is_finished,
        format_version=record["format"],
        lineage=record["lineage"] if is_finished else record["method"],
        dataset_title=record["data"] if is_finished else record["flags"]["data"],
        flags=record["flags"],
        training_flags=record.get("training_flags", {}),
        inputs=record["inputs"],
    )


def find_changed_data(run: PlottedRun, dataset: PreparedDataset) -> list[str]:
    backbone_name = (run.training_flags or run.flags).get("backbone", "updn")
    current_inputs = compute_input_fingerprints(dataset, BACKBONES[backbone_name])
    return find_changed_inputs(run.inputs, current_inputs)


def load_unchanged_dataset(runs: Sequence[PlottedRun], root: Path) -> PreparedDataset:
    """Load the data set of `runs`. Raise if it has changed since any of them ran."""
    dataset = load_dataset(runs[0].flags["data"], root)
    for run in runs:
        changes = find_changed_data(run, dataset)
        if changes:
            raise InputError(
                f"{changes[0]} changed since {run.directory} ran; run its command again"
            )
    return dataset


def describe_staleness(run: PlottedRun, root: Path) -> str:
    """Say why the run's command would now give another result, or return "" if it would not."""
    if run.format_version in RELEASES:
        return f"(release {RELEASES[run.format_version]})"
    args = Namespace(**run.flags | {"root": root})
    edited_files = map(Path, find_edited_files(run.inputs["code"]))
    # The files of this repo have relative paths, and the user's have absolute ones.
    changes = [path.name if path.is_absolute() else path.as_posix() for path in edited_files]
    with suppress(InputError):  # an input that cannot be loaded cannot be compared
        if is_prepared(args.data, root):
            changes += find_changed_data(run, load_dataset(args.data, root))
    with suppress(InputError):
        if "--pretrained weights" in run.inputs:
            _, version = BACKBONES[args.backbone].network_class.inspect_pretrained(args)
            changes += find_changed_inputs(run.inputs, {"--pretrained weights": version})
        if "checkpoint" in run.inputs:
            source_path = find_checkpoint(Path(args.ckpt))
            (digest,) = compute_file_digests([source_path], root).values()
            changes += find_changed_inputs(run.inputs, {"checkpoint": digest})
            if not changes:  # the run that trained the source checkpoint may be out of date
                return describe_staleness(read_run(source_path.parent), root)
    return f"(before {format_items(changes, 3)} changed)" if changes else ""


def get_settings(run: PlottedRun) -> dict[str, object]:
    """Return the flags that can distinguish `run` in a label: all but the seed and the paths."""
    settings = {}
    for prefix, flags in (("trained with ", run.training_flags), ("", run.flags)):
        for name, value in flags.items():
            if name not in ("seed", *LOCATION_FLAGS):
                settings[prefix + name] = value
    return settings


def describe_method(run: PlottedRun, runs: Sequence[PlottedRun]) -> str:
    """Return the run's lineage, and the settings in which another run of that lineage differs."""
    other_settings = [get_settings(other) for other in runs if other.lineage == run.lineage]
    words = [run.lineage]
    for name, value in get_settings(run).items():
        if any(settings.get(name, value) != value for settings in other_settings):
            words.append(f"{name}={value}")
    return " ".join(words)


def assign_code_version(run: PlottedRun, code_versions: list[dict[str, str]]) -> int:
    """Merge the run's code into the first version that agrees with it, and return its number.

    A fingerprint lists the modules that a process had loaded, so two runs of the same code may list
    different files. Versions agree if no file that both list differs.
    """
    code = run.inputs.get("code", {})
    # Two scripts of the same name are compared even if they are in different directories.
    script_name = re.split("[+.]", run.lineage)[-1]  # "updn+directory.mine" gives "mine"
    script_digests = sorted(code[path] for path in code if Path(path).stem == script_name)
    code = code | {"script": " ".join(script_digests)}
    for number, version in enumerate(code_versions, 1):
        if all(version.get(path, digest) == digest for path, digest in code.items()):
            version.update(code)
            return number
    code_versions.append(code)
    return len(code_versions)


def load_runs(
    directories: Sequence[Path], root: Path, custom_labels: Sequence[str] | None = None
) -> list[PlottedRun]:
    """Read and label the runs. Without `custom_labels`, only seeds of one method share a label."""
    runs = [read_run(directory) for directory in directories]
    dataset_names = {run.flags["data"] for run in runs}
    dataset_titles = {run.dataset_title for run in runs if run.is_finished}
    if len(dataset_names) > 1 or len(dataset_titles) > 1:
        raise InputError("these runs are on different data sets; pass the runs of one")
    labeled_runs = []
    code_versions: dict[str, list[dict[str, str]]] = defaultdict(list)  # by label
    for index, run in enumerate(runs):
        name = custom_labels[index] if custom_labels else describe_method(run, runs)
        label = f"{name} {describe_staleness(run, root)}".strip()
        if not custom_labels:
            version = assign_code_version(run, code_versions[label])
            if version > 1:
                label += f" #{version}"
        labeled_runs.append(replace(run, label=sanitize_text(label)))
    return labeled_runs
