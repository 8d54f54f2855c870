"""Format scores as text tables for the terminal."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from common.datasets.summary import MIN_ALTERNATIVES_FRACTION, describe_alternatives
from common.errors import sanitize_text
from eval import Score

RULE_DESCRIPTIONS = {
    "official": "VQA v2's official rule",
    "simple": "min(n / 3, 1)",
    "any": "any one match",
}


def format_percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def format_grid(rows: Iterable[Iterable[str]], left_aligned_count: int = 1) -> str:
    """Align `rows` in columns: the first `left_aligned_count` to the left, the others right."""
    sanitized_rows = [[sanitize_text(cell) for cell in row] for row in rows]
    format_specs = []
    for index, column in enumerate(zip(*sanitized_rows)):
        alignment = "<" if index < left_aligned_count else ">"
        width = max(map(len, column))
        format_specs.append(f"{alignment}{width}")
    return "\n".join("  ".join(map(format, row, format_specs)) for row in sanitized_rows)


def get_score_columns(scores: Sequence[Score]) -> list[str]:
    """Return the names of the metrics that have a value in at least one of `scores`."""
    subset_names = [name for score in scores for name in score["counts"]]
    candidates = dict.fromkeys(["all", *subset_names, "mean", "shuffled_images", "image_gain"])
    return [name for name in candidates if any(score.get(name) is not None for score in scores)]


def describe_exclusions(score: Score) -> Iterator[str]:
    """Yield one line for each category of questions that `score` excludes or may misjudge."""
    split_name = sanitize_text(score["split"])
    trained_on_count = score.get("trained_on")
    if trained_on_count == 1:
        yield f"{split_name}: 1 question that the model trained on is left out"
    elif trained_on_count:
        yield f"{split_name}: {trained_on_count:,} questions that the model trained on are left out"
    if score.get("blank"):
        yield f"{split_name}: {score['blank']:,} questions have a blank answer and are not scored"
    if score.get("repeats"):
        yield (
            f"{split_name}: {score['repeats']:,} questions repeat a training question; without "
            f"them, all is {format_percent(score['without_repeats'])}"
        )
    alternatives_count = score.get("alternatives", 0)
    has_alternatives = alternatives_count > MIN_ALTERNATIVES_FRACTION * score["questions"]
    if has_alternatives and score["rule"] != "any":
        yield f"{split_name}: {describe_alternatives(alternatives_count)}"


def format_score_table(labeled_scores: Iterable[tuple[str, Score | None]]) -> str:
    """Format one row per score, then the exclusions. A split without annotations has no score."""
    labels = []
    scores = []
    for label, score in labeled_scores:
        if score:
            labels.append(label)
            scores.append(score)
    if not scores:
        return "nothing to score"
    columns = get_score_columns(scores)
    rows = [["", "split", "questions", *columns]]
    exclusions: list[str] = []
    for label, score in zip(labels, scores):
        values = [format_percent(score.get(column)) for column in columns]
        rows.append([label, score["split"], f"{score['questions']:,}", *values])
        exclusions.extend(describe_exclusions(score))
    return "\n".join([format_grid(rows, left_aligned_count=2), *dict.fromkeys(exclusions)])


def _format_question_types(score: Score) -> list[str]:
    """Return the accuracy of each question type, as lines of two side-by-side columns."""
    accuracies = score["question_types"]
    rows = [[name, format_percent(accuracies[name])] for name in accuracies if name]
    entries = format_grid(rows).splitlines()
    line_count = (len(entries) + 1) // 2
    return ["      ".join(entries[index::line_count]) for index in range(line_count)]


def _describe_scoring(score: Score) -> Iterator[str]:
    """Yield the rule of `score`, its lenient accuracy, and its upper bound if it has one."""
    rule = f"{sanitize_text(score['split'])} is scored by {RULE_DESCRIPTIONS[score['rule']]}"
    yield f"{rule}; with spelling forgiven, all is {format_percent(score['forgiven'])}"
    if "ceiling" in score:
        yield f"the model's answer list allows at most {format_percent(score['ceiling'])}"


def format_score_details(scores: Mapping[str, Score | None]) -> str:
    """Format the score table, with the first score's question types above and its rule below."""
    table = format_score_table(scores.items())
    first_score = next(iter(scores.values()))
    if not first_score:
        return table
    lines = _format_question_types(first_score)
    if lines:
        lines.append("")
    return "\n".join([*lines, table, *_describe_scoring(first_score)])


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\|`*_<>\[\]&~$])", r"\\\1", sanitize_text(text))


def format_markdown_table(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yield the lines of a table whose first row is the header. Markup in a cell is escaped."""
    for index, row in enumerate(rows):
        yield f"| {' | '.join(map(escape_markdown, row))} |"
        if index == 0:
            yield "|---|" + "--:|" * (len(row) - 1)
