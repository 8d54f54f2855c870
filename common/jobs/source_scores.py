"""The scores of the model that a test-time run starts from."""

import json
from pathlib import Path
from typing import Any, cast

from common.evaluation.evaluator import Evaluator
from common.jobs.run import Run
from common.runtime.fingerprint import find_edited_files
from common.runtime.run_directory import find_changed_inputs
from common.storage.format import FORMAT_VERSION
from eval import Score


def _read_source_metrics(run: Run, evaluator: Evaluator, directory: Path) -> dict[str, Any] | None:
    """Return the metrics of the training run in `directory`, if scoring anew would repeat them."""
    if not all((directory / name).exists() for name in ("metrics.json", "results.json")):
        return None
    metrics = json.loads((directory / "metrics.json").read_bytes())
    expected = {
        "format": FORMAT_VERSION,
        "model_digest": run.inputs["checkpoint"],
        "data": evaluator.dataset.title,
        **evaluator.device_config.describe(),
    }
    if any(metrics.get(key) != value for key, value in expected.items()) or "before" in metrics:
        return None
    inputs = metrics["inputs"]
    del inputs["script"]
    if not run.may_reuse or find_changed_inputs(inputs, run.inputs):
        return None
    return None if find_edited_files(inputs["code"]) else metrics


class SourceScores:
    """Reads what the source run has already scored, and evaluates the model for the rest."""

    def __init__(self, run: Run, evaluator: Evaluator, checkpoint_path: Path) -> None:
        self.evaluator = evaluator
        self.directory = checkpoint_path.parent
        self.metrics = _read_source_metrics(run, evaluator, self.directory)

    def evaluate(self, split_name: str) -> Score | None:
        if self.metrics:
            return cast(Score | None, self.metrics[split_name])
        return self.evaluator.evaluate(split_name)

    def evaluate_with_answers(self, split_name: str) -> tuple[Score | None, list[str]]:
        if self.metrics and split_name == "test":
            rows = json.loads((self.directory / "results.json").read_bytes())
            return self.metrics["test"], [row.get("answer", row.get("prediction")) for row in rows]
        answers, score = self.evaluator.predict_and_evaluate(split_name)
        return score, answers
