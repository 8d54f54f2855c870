"""What a run saves in its directory, and what it prints at its start and end."""

import json
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from common.checkpoint import Checkpoint
from common.errors import sanitize_text
from common.evaluation.evaluator import Evaluator
from common.evaluation.report import format_score_table
from common.jobs.run import Run
from common.runtime.device import DeviceConfig
from common.runtime.metric_logger import LogLine
from common.storage.digests import compute_file_digests
from common.storage.files import atomic_write, write_json
from common.storage.migration import read_metrics
from common.utils.shell import format_command
from common.version import VERSION
from eval import EXACT_NORMALIZERS


def print_header(run: Run, title: str, device_config: DeviceConfig, sizes: str) -> None:
    print(sanitize_text(f"{run.method}, {title} on {device_config.device}: {sizes}"), flush=True)
    defaults = [
        f"--{flag} {value}" for flag, value in run.applied_defaults.items() if flag != "data"
    ]
    if defaults:
        print("defaults for this data and network:", *defaults, flush=True)
    if device_config.cpu_fallback_reason:
        print(f"the GPU is not used: {device_config.cpu_fallback_reason}", flush=True)


def print_epoch(line: LogLine, epoch_count: int) -> None:
    names = [name for name in line if name not in ("epoch", "seconds", "questions_per_second")]
    terms = [f"{name} {line[name]:.2f}" for name in names]
    throughput = f"{line['questions_per_second']:,.0f} questions/s"
    print(f"epoch {line['epoch']}/{epoch_count}", *terms, throughput, sep="  ", flush=True)


def write_log(run: Run, log_lines: Sequence[LogLine]) -> None:
    with atomic_write(run.directory / "log.jsonl") as file:
        file.write("".join(json.dumps(line) + "\n" for line in log_lines).encode())


def write_results(
    run: Run, evaluator: Evaluator, split_name: str, answers: Sequence[Sequence[str]]
) -> None:
    """Write results.json in the data's official format, from each question's list of answers.

    Two optional keys let eval.py reproduce the run's score from this file alone.
    """
    train_annotations = evaluator.dataset.train.annotations
    split = evaluator.splits[split_name]
    annotations = split.annotations or train_annotations
    is_gqa = annotations is not None and annotations.normalizers is EXACT_NORMALIZERS
    id_key, answer_key = ("questionId", "prediction") if is_gqa else ("question_id", "answer")
    overlap_mask = evaluator.train_overlap_masks[split_name]
    rows = []
    for question_id, question_answers, is_trained_on in zip(split.ids, answers, overlap_mask):
        row = {id_key: question_id, answer_key: question_answers[-1]}
        if is_trained_on:
            row["trained_on"] = True
        if len(question_answers) > 1:
            row["stream_answers"] = question_answers
        rows.append(row)
    run.write_record()
    write_json(run.directory / "results.json", rows)


def finish_run(
    run: Run,
    evaluator: Evaluator,
    checkpoint: Checkpoint,
    log_lines: Sequence[LogLine],
    scores: dict[str, Any],
) -> None:
    """Save the model and the log, and last metrics.json, which marks the run as finished."""
    model_path = run.directory / "model.pt"
    checkpoint.save(model_path)
    write_log(run, log_lines)
    run.write_record()
    (model_digest,) = compute_file_digests([model_path], run.args.root).values()
    metrics = {
        **run.record,
        **evaluator.device_config.describe(),
        "versions": {
            "debiased-vqa": VERSION,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "numpy": np.__version__,
        },
        "data": evaluator.dataset.title,
        "lineage": checkpoint.lineage,
        "model_digest": model_digest,
        "seconds": sum(line["seconds"] for line in log_lines),
        **scores,
    }
    write_json(run.directory / "metrics.json", metrics, indent=2)
    (run.directory / "resume.pt").unlink(missing_ok=True)


def print_report(run: Run, labels: dict[str, str], next_script: str, *arguments: str) -> None:
    """Print the scores whose keys are in `labels`, the remarks, and the command to run next."""
    metrics = read_metrics(run.directory)
    print(format_score_table([(label, metrics.get(key)) for key, label in labels.items()]))
    lines = [metrics["summary"]] if "summary" in metrics else []
    lines += metrics["remarks"]
    if run.is_reused:
        lines.append(f"nothing was run: {run.directory} was finished before")
    else:
        lines.append(f"saved in {run.directory}")
    print(*map(sanitize_text, lines), sep="\n")
    model_path = run.directory / "model.pt"
    print(
        "next:", format_command(next_script, "--ckpt", model_path, *arguments, root=run.args.root)
    )
