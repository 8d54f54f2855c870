"""The two modes of eval.py: scoring a checkpoint, and scoring a results file."""

import sys
from argparse import Namespace
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from common.datasets.dataset import PreparedDataset, load_dataset
from common.datasets.fields import (
    RESULTS_FIELDS,
    FieldNames,
    find_field_columns,
    parse_field_names,
    read_table,
)
from common.datasets.input_files import InputFile, list_archive
from common.datasets.splits import add_vqa_ce_subsets
from common.datasets.tables import SUFFIXES, Table
from common.errors import InputError, format_items, sanitize_text
from common.evaluation import annotation_files, run_results
from common.evaluation.answer_table import check_output_path, write_answer_table
from common.evaluation.predictions import (
    Prediction,
    align_predictions,
    flatten_answers,
    read_predictions,
)
from common.evaluation.run_results import SourceRun
from data import HOLDOUT_FRACTION, Split
from eval import Score, normalize_lenient, score

VQA_CE_FILE_NAMES = ("counterexamples.json", "hard.json")


def score_checkpoint(args: Namespace) -> dict[str, Score | None]:
    """Return the detailed score of `args.split`, followed by the scores of the other splits."""
    from common.evaluation.evaluator import load_evaluator  # imports torch, which is slow
    from common.evaluation.train_overlap import UnknownTrainingDataError
    from common.runtime.device import DeviceConfig, select_device

    if args.out:
        check_output_path(args.out)

    def score_splits(device_config: DeviceConfig) -> dict[str, Score | None]:
        evaluator = load_evaluator(
            args.ckpt, args.data, device_config, args.root, args.trust_features
        )
        other_names = [name for name in evaluator.evaluation_splits if name != args.split]
        if args.json:
            other_names = []
        evaluator.preload_splits(args.split, *other_names)
        split = evaluator.splits[args.split]
        if not (split.annotations or args.out):
            raise InputError(f"{split.name} has no answers to score by; for the model's, add --out")
        question_keys = list(map(str, split.ids))
        try:
            overlap_mask = evaluator.train_overlap_masks[args.split]
        except UnknownTrainingDataError as error:
            if not args.out:
                raise
            answers = evaluator.predict(split)
            predictions = list(map(Prediction, question_keys, answers))
            unannotated_split = replace(split, annotations=None)
            write_answer_table(args.out, unannotated_split, predictions, args.rule)
            print(sanitize_text(f"nothing was scored: {error}"), file=sys.stderr)
            return {args.split: None}
        answers, split_score = evaluator.predict_and_evaluate(
            args.split, rule=args.rule, detailed=True
        )
        if args.out:
            rows = zip(question_keys, answers, overlap_mask)
            predictions = [
                Prediction(key, answer, is_trained_on=is_trained_on)
                for key, answer, is_trained_on in rows
            ]
            write_answer_table(args.out, split, predictions, args.rule)
        scores = {args.split: split_score}
        for name in other_names:
            scores[name] = evaluator.evaluate(name, rule=args.rule)
        return scores

    return select_device(args.device, args.precision).retry_on_out_of_memory(score_splits)


def read_results(path: Path, split: Split) -> list[str]:
    """Return the answers in a run's results.json, in the order of `split`."""
    table = read_table(InputFile(path), {})
    predictions = read_predictions(table, {}, is_from_run=True)
    return [prediction.answer for prediction in align_predictions(path, predictions, split)]


def score_results_file(args: Namespace) -> dict[str, Score | None]:
    """Return the detailed score of `args.results`, by `args.annotations` or by `args.data`."""
    if args.out:
        check_output_path(args.out, [args.results, *(args.annotations or [])])
    field_names = parse_field_names(args.fields or [], RESULTS_FIELDS)
    result_tables = [read_table(file, field_names) for file in _list_table_files([args.results])]
    run = run_results.find_source_run(args.results)
    dataset = None
    if args.annotations:
        split, predictions = _read_with_annotation_files(
            args, result_tables, field_names, bool(run)
        )
        if run:
            split = run_results.use_run_normalizers(split, run)
    else:
        dataset = load_dataset(args.data, args.root)
        split = _select_prepared_split(dataset, args.split, run)
        predictions = _read_without_annotation_files(result_tables, field_names, bool(run))
    predictions = align_predictions(args.results, predictions, split)
    if run:
        predictions = run_results.restore_trained_on(predictions, run, args.data, args.root)

    result = _score_predictions(predictions, split, args.rule, detailed=True)
    if dataset and not (run or result["trained_on"]) and args.split != "heldout":
        result |= _score_without_repeats(predictions, split, dataset, args.rule)
    if result["all"] == 0:
        _report_disjoint_answers(predictions, split)
    if args.out:
        write_answer_table(args.out, split, predictions, args.rule)
    return {"results": result}


def _list_table_files(paths: list[Path]) -> list[InputFile]:
    files = [file for path in paths for file in list_archive(path)]
    table_files = [file for file in files if not file.member or file.name.endswith(SUFFIXES)]
    if not table_files:
        raise InputError(f"{format_items(paths)} has no JSON or CSV file; specify one that does")
    return table_files


def _check_question_fields(tables: list[Table], field_names: FieldNames) -> None:
    """The names of question_id and question may apply to one file only, but not to none."""
    column_names = dict.fromkeys(name for table in tables for name in table.column_names)
    for field in ("question_id", "question"):
        if field in field_names and field_names[field] not in column_names:
            names = format_items(column_names, 20)
            raise InputError(f"no file has a field {field_names[field]}, only {names}")


def _read_with_annotation_files(
    args: Namespace, result_tables: list[Table], field_names: FieldNames, is_from_run: bool
) -> tuple[Split, list[Prediction]]:
    files = _list_table_files(args.annotations)
    id_files = [file for name in VQA_CE_FILE_NAMES for file in files if file.name == name]
    if id_files and (len(id_files) != 2 or len(files) == 2):
        names = " and ".join(VQA_CE_FILE_NAMES)
        raise InputError(f"VQA-CE needs VQA v2's val annotations, {names}")
    tables = [read_table(f, field_names, "annotations") for f in files if f not in id_files]
    _check_question_fields(tables + result_tables, field_names)
    is_same_file = any(args.results.samefile(path) for path in args.annotations)
    if is_same_file and "answer" not in field_names:
        reference_names = find_field_columns(result_tables[0], "answer", field_names)
        if field_names.get("prediction") in reference_names:  # never the fallback for a blank
            field_names = field_names | {"answer": reference_names[0]}
    records = annotation_files.read_annotation_records(tables, field_names)

    has_ids = bool(annotation_files.find_id_columns(tables[0], field_names))
    predictions = []
    for table in result_tables:
        predictions += read_predictions(
            table, field_names, is_from_run, is_same_file, needs_ids=has_ids
        )
        if not (has_ids or is_same_file):
            annotation_files.check_row_numbering(tables[0], table, field_names)
    name = " + ".join(path.name for path in args.annotations)
    records, predictions = annotation_files.select_predicted_splits(name, records, predictions)
    split = annotation_files.make_annotated_split(name, records)
    if id_files:
        split = add_vqa_ce_subsets(split, *id_files)
    return split, predictions


def _read_without_annotation_files(
    result_tables: list[Table], field_names: FieldNames, is_from_run: bool
) -> list[Prediction]:
    _check_question_fields(result_tables, field_names)
    if "answer" in field_names:
        hint = "answer=NAME specifies the references, and prediction=NAME the model's answer"
        raise InputError(f"--data has its own references, so remove answer= from --fields; {hint}")
    predictions = []
    for table in result_tables:
        predictions += read_predictions(table, field_names, is_from_run)
    return predictions


def _select_prepared_split(dataset: PreparedDataset, name: str, run: SourceRun | None) -> Split:
    is_run_dataset = run is not None and run.dataset_name == dataset.name
    if run and is_run_dataset and run.split_name != name:
        raise InputError(
            f"{run.directory} answered the {run.split_name} split; use --split {run.split_name}"
        )
    holdout = run.holdout if run and name == "heldout" else HOLDOUT_FRACTION
    split = dataset.make_splits(holdout).get(name)
    if not split or not split.annotations:
        raise InputError(f"{dataset.name} has no annotated {name} split; use --annotations")
    return replace(split, annotations=split.typed_annotations)


def _score_predictions(
    predictions: list[Prediction], split: Split, rule: str, detailed: bool = False
) -> Score:
    assert split.annotations
    answers, indices = flatten_answers(predictions)
    result = score(answers, split.annotations, split.name, rule, indices, detailed)
    return result | {"trained_on": sum(prediction.is_trained_on for prediction in predictions)}


def _score_without_repeats(
    predictions: list[Prediction], split: Split, dataset: PreparedDataset, rule: str
) -> Score:
    """Return the count of questions that repeat a training question, and the others' accuracy."""
    is_repeat = dataset.find_train_repeats(split)
    predictions = [
        prediction._replace(is_trained_on=is_trained_on)
        for prediction, is_trained_on in zip(predictions, is_repeat.tolist())
    ]
    accuracy = _score_predictions(predictions, split, rule)["all"]
    return {"repeats": int(is_repeat.sum()), "without_repeats": accuracy}


def _report_disjoint_answers(predictions: list[Prediction], split: Split) -> None:
    """Print an example if no prediction is any reference, as when references are choice indices."""
    annotations = split.annotations
    assert annotations
    references = set(map(normalize_lenient, chain.from_iterable(annotations.references))) - {""}
    if references.isdisjoint(normalize_lenient(prediction.answer) for prediction in predictions):
        index = int(np.argmax(annotations.is_answered))
        message = (
            f"no prediction is any question's answer: question {split.ids[index]} has the "
            f'prediction "{predictions[index].answer[:80]}" and the answer '
            f'"{annotations.main_answers[index][:80]}"'
        )
        print(sanitize_text(message), file=sys.stderr)
