"""The summary that data.py prints of a prepared data set."""

from collections.abc import Iterator

from common.datasets.dataset import PreparedDataset
from common.errors import sanitize_text
from data import Split, answer_list, clean_questions, word_list
from eval import compute_ceiling, count_alternatives

MIN_ALTERNATIVES_FRACTION = 0.01  # of the questions; above it, --rule any is suggested


def summarize_dataset(dataset: PreparedDataset) -> Iterator[str]:
    """Yield the lines of the summary."""
    evaluation_splits = [split for split in (dataset.test, dataset.val) if split]
    sizes = [f"{len(split):,} {split.name}" for split in (dataset.train, *evaluation_splits)]
    yield sanitize_text(f"{dataset.title}: {', '.join(sizes[:-1])} and {sizes[-1]} questions")
    for name, count in dataset.metadata["skipped"].items():
        yield f"excluded: {count:,} {name} questions that have no photo or features"
    if dataset.train:
        yield _describe_classes(dataset)
    yield from _describe_test_references(dataset)
    if dataset.train:
        yield _describe_words(dataset)
        yield from _describe_repeats(dataset, evaluation_splits)
    yield _describe_features(dataset)


def _describe_classes(dataset: PreparedDataset) -> str:
    train_annotations = dataset.train.typed_annotations
    classes = answer_list(train_annotations, dataset.min_count)
    answer_count = len(answer_list(train_annotations, 1))
    line = (
        f"answers: {len(classes):,} of {answer_count:,} are classes "
        f"(--min-count {dataset.min_count})"
    )
    annotations = dataset.test.annotations
    if annotations is None:
        return f"{line}; the test questions have no answers"
    return f"{line}, which allows a test score of {compute_ceiling(classes, annotations):.2f}"


def _describe_test_references(dataset: PreparedDataset) -> Iterator[str]:
    annotations = dataset.test.annotations
    if annotations is None:
        return
    blank_count = (~annotations.is_answered).sum()
    if blank_count:
        yield f"blank: {blank_count:,} test questions have no answer and are not scored"
    alternatives_count = count_alternatives(annotations)
    if alternatives_count > MIN_ALTERNATIVES_FRACTION * (len(dataset.test) - blank_count):
        yield f"alternatives: {describe_alternatives(alternatives_count)}"


def describe_alternatives(question_count: int) -> str:
    return (
        f"{question_count:,} questions' answers all differ; if any one of them is correct, add "
        "--rule any to eval.py"
    )


def _describe_words(dataset: PreparedDataset) -> str:
    rule = dataset.benchmark.tokenizer_rule
    length = dataset.question_length
    test_questions = clean_questions(dataset.test.questions, rule)
    questions = clean_questions(dataset.train.questions, rule) + test_questions
    truncated_count = sum(len(question.split()) > length for question in questions)
    vocabulary = set(word_list(dataset.train.questions, rule, dataset.glove))
    test_words = [word for question in test_questions for word in question.split()[:length]]
    unknown_count = sum(word not in vocabulary for word in test_words)
    return (
        f"words: {truncated_count / len(questions):.2%} of questions are truncated at {length}; "
        f"{unknown_count / max(len(test_words), 1):.2%} of the test's are unknown; "
        f"{len(dataset.glove) or 'no'} GloVe vectors"
    )


def _describe_repeats(dataset: PreparedDataset, splits: list[Split]) -> Iterator[str]:
    for split in splits:
        count = dataset.find_train_repeats(split).sum()
        yield f"repeats: {count:,} {split.name} questions are also asked of the same image in train"


def _describe_features(dataset: PreparedDataset) -> str:
    features = dataset.features
    origin = f" from {dataset.encoder['name']}" if dataset.encoder else ""
    return sanitize_text(
        f"features: {len(features.index_by_id):,} images with {features.num_regions} regions of "
        f"width {features.feature_dim}{origin}; root mean square {dataset.metadata['rms']:.3g} "
        f"(--scale {dataset.scale:g})"
    )
