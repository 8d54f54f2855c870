"""What a run directory records about how its results.json was scored."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from common.datasets.benchmarks import get_benchmark
from common.datasets.dataset import is_prepared
from common.datasets.store import NORMALIZERS_BY_NAME
from common.datasets.tables import read_json
from common.errors import InputError
from common.evaluation.predictions import Prediction
from data import HOLDOUT_FRACTION, Split
from eval import EXACT_NORMALIZERS

FIRST_TRAINED_ON_FORMAT = 4  # from this format on, results.json has "trained_on"


class SourceRun(NamedTuple):
    """The run that wrote a results file."""

    directory: Path
    format_version: int
    dataset_name: str
    root: Path
    split_name: str
    holdout: float
    trained_on_count: int | None  # questions that its score excluded; None if not recorded


def find_source_run(results_path: Path) -> SourceRun | None:
    """Return the run if `results_path` is the results.json of a run directory."""
    metrics_path = results_path.with_name("metrics.json")
    if results_path.name != "results.json" or not metrics_path.is_file():
        return None
    try:
        metrics = read_json(metrics_path)
        flags = metrics["flags"]
        split_name = flags.get("split", "test")
        return SourceRun(
            directory=results_path.parent,
            format_version=metrics.get("format", 1),
            dataset_name=flags["data"],
            root=Path(flags["root"]),
            split_name=split_name,
            holdout=(metrics.get("training_flags") or flags).get("holdout", HOLDOUT_FRACTION),
            trained_on_count=(metrics.get(split_name) or {}).get("trained_on"),
        )
    except InputError, KeyError, TypeError, AttributeError:  # another program's metrics.json
        return None


def use_run_normalizers(split: Split, run: SourceRun) -> Split:
    """Compare answers as the run's data set does. An annotation file does not record that."""
    annotations = split.annotations
    assert annotations
    if annotations.normalizers is EXACT_NORMALIZERS:
        return split
    normalizers = NORMALIZERS_BY_NAME[get_benchmark(run.dataset_name).normalizers_name]
    return replace(split, annotations=replace(annotations, normalizers=normalizers))


def restore_trained_on(
    predictions: list[Prediction], run: SourceRun, dataset_name: str | None, root: Path
) -> list[Prediction]:
    """Set `is_trained_on` for a run of formats 1 to 3, by the model.pt beside the file."""
    if run.format_version >= FIRST_TRAINED_ON_FORMAT or run.trained_on_count == 0:
        return predictions
    dataset_name = dataset_name or run.dataset_name
    if not is_prepared(dataset_name, root):
        root = run.root
    checkpoint_path = run.directory / "model.pt"
    if not (checkpoint_path.exists() and is_prepared(dataset_name, root)):
        if run.trained_on_count is None:  # its score excluded no question
            return predictions
        raise InputError(
            f"{run.directory} excluded {run.trained_on_count:,} trained-on questions from its "
            f"score, and finding them needs its model.pt and the prepared data set {dataset_name}; "
            "restore both, or copy results.json to another directory to score every question"
        )
    from common.evaluation.evaluator import load_evaluator  # imports torch, which is slow
    from common.runtime.device import select_device

    cpu = select_device("cpu", None)
    evaluator = load_evaluator(checkpoint_path, dataset_name, cpu, root, trust_features=True)
    if run.split_name not in evaluator.train_overlap_masks:
        return predictions
    mask = evaluator.train_overlap_masks[run.split_name]
    trained_keys = set(map(str, evaluator.splits[run.split_name].ids[mask]))
    return [p._replace(is_trained_on=p.question_key in trained_keys) for p in predictions]
