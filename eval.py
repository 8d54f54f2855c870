"""Score a checkpoint or a results file with VQA v2's official accuracy (Antol et al., 2015).

An answer is fully correct if three annotators gave it. Each of the ten annotators is left out in
turn and the ten scores are averaged, so 1, 2, 3 and 4 or more matches score 0.3, 0.6, 0.9 and 1. A
checkpoint also gets `image_gain`: the accuracy that it loses when the images are shuffled.

    python eval.py --ckpt runs/genb-cpv2 --out answers.csv
    python eval.py --results results.json --annotations annotations.json
"""

import json
import re
import unicodedata
from argparse import ArgumentParser
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

Normalizer = Callable[[str], str]
Score = dict[str, Any]  # has these keys, and one for each subset, such as "yes/no"
SCORE_KEYS = """all alternatives blank ceiling counts forgiven image_gain mean misspelled
question_types questions repeats rule shuffled_images split trained_on without_repeats""".split()

# The lists of the official evaluator (github.com/GT-Vision-Lab/VQA, BSD).
PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
NUMBER_WORDS = "zero one two three four five six seven eight nine ten".split()
CONTRACTIONS = """
'ow's'at 'twas ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't
hadn't've hasn't haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am
might've mightn't mightn't've must've mustn't needn't not've o'clock oughtn't shan't she'd've
should've shouldn't shouldn't've somebody'd've somebody'll somebody's someone'd someone'd've
someone'll someone's something'd something'd've something'll that's there'd there'd've there're
there's they'd they'd've they'll they're they've wasn't we'd've we've weren't what'll what're
what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're
why's won't would've wouldn't wouldn't've y'all y'all'd've y'all'll you'd you'd've you'll you're
you've""".split()
DIGITS = {word: str(digit) for digit, word in enumerate(NUMBER_WORDS)}
MISSING_APOSTROPHES = {
    word[:index] + word[index + 1 :]: word
    for word in CONTRACTIONS
    for index, character in enumerate(word)
    if character == "'"
}
ARTICLES = {"a": "", "an": "", "the": ""}
WORD_REPLACEMENTS = DIGITS | ARTICLES | {"none": "0", "somebody'd": "somebodyd"}
WORD_REPLACEMENTS |= MISSING_APOSTROPHES


@cache
def strip_whitespace(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


@cache
def normalize_official(answer: str) -> str:
    """Remove punctuation, articles and case, and write numbers as digits, as VQA v2 does."""
    original = strip_whitespace(answer)
    has_thousands_separator = re.search(r"\d,\d", original)
    text = original
    for mark in PUNCTUATION:
        if mark in original:
            delete = has_thousands_separator or f"{mark} " in original or f" {mark}" in original
            text = text.replace(mark, "" if delete else " ")
    words = re.sub(r"\.(?!\d)", "", text).lower().split()
    words = [WORD_REPLACEMENTS.get(word, word) for word in words]
    return " ".join(word for word in words if word)


@cache
def normalize_lenient(answer: str) -> str:
    """Ignore case, spacing, a final period and the format of a number. "B+" is still not "B-"."""
    text = unicodedata.normalize("NFC", answer).strip().lower()
    text = re.sub(r"(?<=[^.])[.。]$", "", text)
    if re.fullmatch(r"-?\d+(\.\d+|,\d\d?)", text):  # 2.50 and 2,5 are 2.5; 1,000 is ambiguous
        return text.replace(",", ".").rstrip("0").rstrip(".")
    return " ".join(DIGITS.get(word, word) for word in text.split())


class AnswerNormalizers(NamedTuple):
    """Two answers count as equal if the normalizer for their case maps them to the same string."""

    classes: Normalizer  # for building a model's answer list
    few_annotators: Normalizer  # for a question with fewer than ten answers
    differing: Normalizer  # for ten answers that differ
    unanimous: Normalizer  # for ten identical answers


OFFICIAL_NORMALIZERS = AnswerNormalizers(
    classes=normalize_official,
    few_annotators=normalize_lenient,
    differing=normalize_official,
    unanimous=strip_whitespace,
)
LENIENT_NORMALIZERS = OFFICIAL_NORMALIZERS._replace(  # for data that nobody has cleaned
    classes=normalize_lenient, unanimous=normalize_lenient
)
TEXTVQA_NORMALIZERS = LENIENT_NORMALIZERS._replace(unanimous=normalize_official)
EXACT_NORMALIZERS = AnswerNormalizers(str, str, str, str)  # GQA's rule


@dataclass(frozen=True)
class Annotations:
    """The annotators' answers, with one row for each question."""

    references: np.ndarray  # a tuple of strings, with one for each annotator
    main_answers: np.ndarray  # the most common reference; blank if the question has none
    question_types: np.ndarray  # "" where none is annotated
    subset_masks: dict[str, np.ndarray]  # the subsets that are also scored separately
    normalizers: AnswerNormalizers

    def take(self, indices: np.ndarray | slice) -> Annotations:
        return replace(
            self,
            references=self.references[indices],
            main_answers=self.main_answers[indices],
            question_types=self.question_types[indices],
            subset_masks={name: mask[indices] for name, mask in self.subset_masks.items()},
        )

    @property
    def is_answered(self) -> np.ndarray:
        return np.array([bool(answer.strip()) for answer in self.main_answers], bool)


def annotate(
    references: Sequence[Sequence[str]], normalizers: AnswerNormalizers = LENIENT_NORMALIZERS
) -> Annotations:
    """Build Annotations from a list of one or more answers for each question."""
    tuples = np.fromiter(map(tuple, references), object)
    main_answers = np.array([Counter(row).most_common(1)[0][0] for row in references], object)
    return Annotations(tuples, main_answers, np.full(len(references), "", object), {}, normalizers)


def compute_official_accuracy(match_count: int, annotator_count: int) -> float:
    """Average min(matches / 3, 1) over each way of leaving one annotator out."""
    if annotator_count <= 3:  # too few to find three matches among the rest
        return match_count / annotator_count
    without_a_match = min((match_count - 1) / 3, 1)
    without_a_mismatch = min(match_count / 3, 1)
    mismatch_count = annotator_count - match_count
    return (match_count * without_a_match + mismatch_count * without_a_mismatch) / annotator_count


def compute_simple_accuracy(match_count: int, annotator_count: int) -> float:
    """Return min(matches / 3, 1), as in TDS's paper. The divisor is at most `annotator_count`."""
    return min(match_count / min(annotator_count, 3), 1)


def compute_any_match_accuracy(match_count: int, annotator_count: int) -> float:
    """Return 1 for any match. This is for data whose references are alternative answers."""
    return min(match_count, 1)


ACCURACY_RULES = {
    "official": compute_official_accuracy,
    "simple": compute_simple_accuracy,
    "any": compute_any_match_accuracy,
}


def normalize_references(
    references: Sequence[str], normalizers: AnswerNormalizers
) -> tuple[Normalizer, list[str]]:
    """Return the normalizer that applies to one question, and its normalized references."""
    if len(references) < 10:
        normalize = normalizers.few_annotators
    elif len(set(map(strip_whitespace, references))) == 1:
        normalize = normalizers.unanimous
    else:
        normalize = normalizers.differing
    return normalize, list(map(normalize, references))


def compute_accuracies(
    predictions: Sequence[str], annotations: Annotations, rule: str = "official"
) -> np.ndarray:
    """Return each prediction's accuracy, from 0 to 1."""
    accuracies = []
    for prediction, row in zip(predictions, annotations.references, strict=True):
        normalize, references = normalize_references(row, annotations.normalizers)
        match_count = references.count(normalize(prediction))
        accuracies.append(ACCURACY_RULES[rule](match_count, len(references)))
    return np.array(accuracies)


def compute_ceiling(
    classes: Sequence[str], annotations: Annotations, rule: str = "official"
) -> float:
    """Return the best accuracy, in percent, that predictions from `classes` can reach."""
    normalizers = annotations.normalizers
    reachable = {normalize: set(map(normalize, classes)) for normalize in normalizers}
    best_accuracies = []
    for row in annotations.references[annotations.is_answered]:
        normalize, references = normalize_references(row, normalizers)
        match_counts = map(references.count, reachable[normalize].intersection(references))
        best_accuracies.append(ACCURACY_RULES[rule](max(match_counts, default=0), len(references)))
    return 100 * float(np.mean(best_accuracies))


def count_alternatives(annotations: Annotations) -> int:
    """Count the questions whose few references all differ, as alternative answers do."""
    return sum(1 < len(row) < 10 and len(set(row)) == len(row) for row in annotations.references)


def compute_mean_percent(accuracies: np.ndarray) -> float | None:
    return 100 * float(accuracies.mean()) if len(accuracies) else None


def compute_score_details(
    predictions: Sequence[str], accuracies: np.ndarray, annotations: Annotations, rule: str
) -> Score:
    """Return the accuracy of each question type, and what a looser comparison would change."""
    accuracies_by_type = defaultdict(list)
    for question_type, accuracy in zip(annotations.question_types, accuracies):
        accuracies_by_type[question_type].append(accuracy)
    by_type = {name: 100 * fmean(values) for name, values in sorted(accuracies_by_type.items())}
    textvqa_annotations = replace(annotations, normalizers=TEXTVQA_NORMALIZERS)
    textvqa_accuracies = compute_accuracies(predictions, textvqa_annotations, rule)
    lenient_accuracies = np.maximum(accuracies, textvqa_accuracies)
    return {
        "question_types": by_type,
        "forgiven": compute_mean_percent(lenient_accuracies),
        "misspelled": int(((accuracies == 0) & (lenient_accuracies > 0)).sum()),
    }


def score(
    predictions: Sequence[str],
    annotations: Annotations,
    split: str,
    rule: str = "official",
    indices: np.ndarray | None = None,
    detailed: bool = False,
) -> Score:
    """Return the accuracy in percent, overall and for each subset; None for an empty subset.

    `indices` gives each prediction's question, unless there is one for each question, in order. A
    question with several predictions counts once, with their mean accuracy.
    """
    if indices is None:
        indices = np.arange(len(annotations.main_answers))
    is_scored = annotations.is_answered[indices]
    blank_count = len(np.unique(indices[~is_scored]))
    indices = indices[is_scored]
    scored_predictions = np.array(predictions, object)[is_scored]
    accuracies = compute_accuracies(scored_predictions.tolist(), annotations.take(indices), rule)

    indices, first_positions, inverse = np.unique(indices, return_index=True, return_inverse=True)
    accuracies = np.bincount(inverse, accuracies) / np.bincount(inverse)  # one for each question
    annotations = annotations.take(indices)

    result: Score = {"all": compute_mean_percent(accuracies)}
    for name, mask in annotations.subset_masks.items():
        result[name] = compute_mean_percent(accuracies[mask])
    if result.get("tail") is not None and result.get("head") is not None:  # GQA-OOD
        result["mean"] = (result["tail"] + result["head"]) / 2
    result |= {
        "split": split,
        "rule": rule,
        "questions": len(indices),
        "counts": {name: int(mask.sum()) for name, mask in annotations.subset_masks.items()},
        "blank": blank_count,
        "alternatives": count_alternatives(annotations),
    }
    if detailed:
        first_predictions = scored_predictions[first_positions].tolist()
        result |= compute_score_details(first_predictions, accuracies, annotations, rule)
    return result


# The command line. Only what follows needs the rest of the repo.


def make_parser() -> ArgumentParser:
    from common import flags

    parser = flags.Parser(__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--ckpt", type=Path, help="a model.pt, or its run directory")
    source.add_argument("--results", type=Path, help="a table of question ids and predictions")
    add = parser.add_argument
    rule_help = "official: VQA v2's; simple: min(n/3, 1); any: one match is fully correct"
    add("--annotations", type=Path, nargs="+", help="the files with the reference answers")
    add("--fields", nargs="+", metavar="FIELD=NAME", help="such as prediction=output")
    add("--rule", choices=ACCURACY_RULES, default="official", help=rule_help)
    add("--out", type=Path, help="a .csv file for each question's prediction and score")
    add("--json", action="store_true", help="print the score as one JSON object")
    flags.add_split_flags(parser)
    flags.add_device_flags(parser)
    parser.reject_flags("fields", "with --ckpt", lambda args: args.ckpt)
    parser.reject_flags(
        "device precision trust_features", "with --results", lambda args: args.results
    )
    parser.reject_flags("data split root", "with --annotations", lambda args: args.annotations)
    return parser


def run(argv: Sequence[str] | None = None) -> None:
    from common.evaluation import report, results

    parser = make_parser()
    args = parser.parse_args(argv)
    if args.results and not (args.annotations or args.data):
        parser.error("--results needs --annotations or --data")
    if args.annotations and not args.results:
        parser.error("--annotations needs --results")
    scores = results.score_results_file(args) if args.results else results.score_checkpoint(args)
    if args.json:
        print(json.dumps(next(iter(scores.values()))))
    else:
        print(report.format_score_details(scores))


def main() -> None:
    from common.errors import command

    command(run)()


if __name__ == "__main__":
    main()
