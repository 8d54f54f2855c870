"""Helpers that write eval.py's input files and run it."""

import csv
import json
from pathlib import Path

from conftest import run_command, write_json


def make_annotation(question_id, references, **fields):
    answers = [{"answer": reference} for reference in references]
    return {"question_id": question_id, "answers": answers, **fields}


def write_eval_inputs(annotations, id_answer_pairs):
    """Write r.json and a.json, and return the flags that score one by the other."""
    results = [{"question_id": key, "answer": answer} for key, answer in id_answer_pairs]
    return make_eval_flags(write_json("r.json", results), write_json("a.json", annotations))


def make_eval_flags(results_path, annotations_path):
    return ["--results", results_path, "--annotations", annotations_path]


def run_eval(capsys, *flags):
    """Return the score that eval.py prints with --json."""
    capsys.readouterr()
    run_command("eval", *flags, "--json")
    return json.loads(capsys.readouterr().out)


def write_text(name, text):
    Path(name).write_text(text, encoding="utf-8", newline="")
    return name


def read_csv_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))
