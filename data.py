"""From questions and answers to a batch: words to tokens, answers to classes and soft labels.

As a command, it prepares a data set once, under a name that the other scripts take as --data.

    python data.py cpv2                      # or minicp, slake-cp...: downloads what is missing
    python data.py cpv2 --from ~/vqa         # uses the files that are already there
    python data.py mine --from DIRECTORY     # your own questions, and features or photos

Questions are stored as text and tokenized by each run, so a checkpoint applies its own vocabulary
and answer list to any data set.
"""

import re
import unicodedata
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from eval import Annotations, Normalizer, compute_official_accuracy

HOLDOUT_FRACTION = 0.1  # of the training questions, which are held out for the in-domain score
MAX_HELDOUT_COUNT = 8000
QUESTION_LENGTH = 14  # tokens, in both papers

QUESTION_TYPES = re.split(  # the 65 of VQA, within which VQA-CP changes the answer prior
    r",\s",
    """how many, is the, what, what color is the, what is the, is this, is this a, what is, are the,
what kind of, is there a, what type of, is it, what are the, where is the, is there, does the,
what color are the, are these, are there, which, is, what is the man, is the man, are, how,
does this, what is on the, what does the, how many people are, what is in the, what is this, do,
what are, are they, what time, what sport is, are there any, is he, what color is, why,
where are the, what color, who is, what animal is, is the woman, is this an, do you,
how many people are in, what room is, has, is this person, what is the woman, can you, why is the,
is the person, what is the color of the, what is the person, could, was, is that a, what number is,
what is the name, what brand, none of the above""",
)
LONGEST_TYPES_FIRST = sorted(QUESTION_TYPES, key=len, reverse=True)
QUESTION_TYPE_PATTERN = re.compile(rf"({'|'.join(LONGEST_TYPES_FIRST)})\b")

# Each tokenizer rule maps patterns to their replacements. The first two are the papers' own.
UNSPACED_SCRIPTS = (  # Chinese, Thai and others, which are read one character at a time
    "\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"
)
TDS_RULE = {"[,?]": "", "'s": " 's"}
GENB_RULE = TDS_RULE | {"-": " ", '[."]': "", "n't": " not", r"\$": " dollar "}
ANY_SCRIPT_RULE = GENB_RULE | {f"[{UNSPACED_SCRIPTS}]": r" \g<0> "}
CLEANING_RULES = {"tds": TDS_RULE, "genb": GENB_RULE, "any script": ANY_SCRIPT_RULE}


def infer_question_types(questions: Iterable[str]) -> np.ndarray:
    """Return the index in QUESTION_TYPES of each question's longest matching prefix."""
    index_by_type = {name: index for index, name in enumerate(QUESTION_TYPES)}
    indices = []
    for question in questions:
        match = QUESTION_TYPE_PATTERN.match(" ".join(question.lower().split()))
        indices.append(index_by_type[match[1] if match else "none of the above"])
    return np.array(indices, np.int64)


@dataclass(frozen=True)
class Split:
    """Questions sorted by id, whatever order the files had."""

    name: str
    ids: np.ndarray  # integers or strings, as in the file
    questions: np.ndarray
    image_ids: np.ndarray  # strings
    annotations: Annotations | None

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, indices: np.ndarray | slice, name: str = "") -> Split:
        return Split(
            name or self.name,
            self.ids[indices],
            self.questions[indices],
            self.image_ids[indices],
            self.annotations.take(indices) if self.annotations else None,
        )

    @property
    def question_types(self) -> np.ndarray:
        """Each question's annotated type, or where it has none, the type of its prefix."""
        types = np.full(len(self), "", object)
        if self.annotations:
            types[:] = self.annotations.question_types
        is_untyped = types == ""
        type_indices = infer_question_types(self.questions[is_untyped])
        types[is_untyped] = np.array(QUESTION_TYPES, object)[type_indices]
        return types

    @property
    def typed_annotations(self) -> Annotations:
        """The annotations, with a type for every question."""
        assert self.annotations
        return replace(self.annotations, question_types=self.question_types)


def split_holdout(question_count: int, holdout: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and held-out indices. `holdout` is a fraction, or from 1 a count."""
    if holdout >= 1:
        heldout_count = int(holdout)
    else:
        heldout_count = min(round(holdout * question_count), MAX_HELDOUT_COUNT)
    permutation = np.random.RandomState(0).permutation(question_count)  # the same in every run
    return np.sort(permutation[heldout_count:]), np.sort(permutation[:heldout_count])


def clean_questions(questions: Iterable[str], rule: str) -> list[str]:
    """Return the questions as lowercase, space-separated words, by one of CLEANING_RULES."""
    text = "".join(question.replace("\n", " ") + "\n" for question in questions).lower()
    for pattern, replacement in CLEANING_RULES[rule].items():
        text = re.sub(pattern, replacement, text)
    return text.split("\n")[:-1]


def normalize_questions(questions: Iterable[str]) -> list[str]:
    """Remove case, spacing and punctuation, so that duplicate questions compare equal."""
    folded = [unicodedata.normalize("NFKC", question).casefold() for question in questions]
    characters = set("".join(folded))
    deletions = {ord(c): None for c in characters if unicodedata.category(c)[0] in "PZC"}
    return [question.translate(deletions) for question in folded]


def word_list(questions: Iterable[str], rule: str, extra_words: Iterable[str] = ()) -> list[str]:
    """Return the vocabulary: the words in order of first occurrence, then `extra_words`."""
    cleaned_questions = clean_questions(dict.fromkeys(questions), rule)
    words = chain.from_iterable(question.split() for question in cleaned_questions)
    return list(dict.fromkeys(chain(words, extra_words)))


def tokenise(
    questions: Iterable[str], vocabulary: Sequence[str], rule: str, length: int = QUESTION_LENGTH
) -> np.ndarray:
    """Return (questions, length) token ids. The padding id is len(vocabulary).

    Padding goes on the left, and replaces unknown words. Under the rule "tds", as in that paper's
    code, it goes on the right, and an unknown word becomes the last word of the vocabulary.
    """
    padding_id = len(vocabulary)
    unknown_id = padding_id - 1 if rule == "tds" else padding_id
    id_by_word = {word: index for index, word in enumerate(vocabulary)}
    word_counts = []
    token_ids = []
    for question in clean_questions(questions, rule):
        words = question.split()[:length]
        word_counts.append(len(words))
        token_ids += [id_by_word.get(word, unknown_id) for word in words]
    is_word = np.arange(length) < np.array(word_counts)[:, None]  # aligned to the left
    tokens = np.full(is_word.shape, padding_id)
    tokens[is_word if rule == "tds" else is_word[:, ::-1]] = token_ids
    return tokens


def answer_list(annotations: Annotations, min_count: int) -> list[str]:
    """Return the classes: the answers that are the main one of at least `min_count` questions."""
    normalize = annotations.normalizers.classes
    main_answers = annotations.main_answers[annotations.is_answered]
    class_counts = Counter(map(normalize, main_answers))
    classes = [name for name, count in class_counts.items() if count >= min_count]
    # A class keeps a spelling that an annotator used: "Yes" if nobody wrote "yes".
    spellings = set(chain.from_iterable(annotations.references))
    most_common_spelling: dict[str, str] = {}
    for answer, _ in Counter(main_answers).most_common():
        most_common_spelling.setdefault(normalize(answer), answer)
    return [name if name in spellings else most_common_spelling[name] for name in classes]


def find_answer_classes(
    answers: np.ndarray, classes: list[str], normalize: Normalizer
) -> np.ndarray:
    """Return each answer's index in `classes`, or len(classes) if it is not among them."""
    index_by_class = {normalize(name): index for index, name in enumerate(classes)}
    index_by_answer = {a: index_by_class.get(normalize(a), len(classes)) for a in set(answers)}
    return np.fromiter(map(index_by_answer.get, answers), np.int64)


def soft_labels(annotations: Annotations, classes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the class index of each annotator's answer, and the accuracy that it would score.

    Both are (questions, annotators). With ten annotators, an answer must be spelled like its class,
    as in both papers' code.
    """
    annotator_counts = np.array([len(row) for row in annotations.references])
    max_count = annotator_counts.max()
    is_answer = np.arange(max_count) < annotator_counts[:, None]  # the rest is padding
    answers = np.empty(is_answer.shape, object)
    answers[is_answer] = np.fromiter(chain.from_iterable(annotations.references), object)
    has_ten = annotator_counts[:, None] >= 10
    indices = np.full(answers.shape, len(classes))
    for mask, normalize in (
        (is_answer & has_ten, annotations.normalizers.unanimous),
        (is_answer & ~has_ten, annotations.normalizers.few_annotators),
    ):
        indices[mask] = find_answer_classes(answers[mask], classes, normalize)
    match_counts = np.stack([(indices == column[:, None]).sum(1) for column in indices.T], 1)
    accuracy_table = np.zeros((max_count + 1, max_count + 1), np.float32)
    for match_count, annotator_count in product(range(max_count + 1), range(1, max_count + 1)):
        accuracy = compute_official_accuracy(match_count, annotator_count)
        accuracy_table[match_count, annotator_count] = accuracy
    return indices, accuracy_table[match_counts, annotator_counts[:, None]]


class FeatureTable(Protocol):
    """An (images, K, D) array, or any object that an array of indices selects images from."""

    def __getitem__(self, indices: np.ndarray, /) -> Any: ...


@dataclass(frozen=True)
class Examples[Features: FeatureTable]:
    """A split as arrays, from which a whole batch is gathered at once."""

    features: Features
    image_indices: np.ndarray  # (questions,) into `features`
    tokens: np.ndarray  # (questions, T)
    labels: tuple[np.ndarray, np.ndarray] | None = None  # from soft_labels; None at test time
    num_answers: int = 0

    def make_dense_labels(self, indices: np.ndarray) -> np.ndarray:
        a = np.zeros((len(indices), self.num_answers + 1), np.float32)
        if self.labels:
            class_indices, accuracies = self.labels
            np.put_along_axis(a, class_indices[indices], accuracies[indices], axis=1)
        return a[:, :-1]  # the last column collected the answers that are not classes

    def batch(self, indices: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        """Return the features v (B, K, D), the tokens q (B, T) and the soft labels a (B, A)."""
        v = self.features[self.image_indices[indices]]
        return v, self.tokens[indices], self.make_dense_labels(indices)


def make_batch_indices(question_count: int, batch_size: int, *seed: int) -> list[np.ndarray]:
    """Shuffle the questions, and return the indices of each batch of an epoch."""
    permutation = np.random.RandomState(seed).permutation(question_count)
    return np.split(permutation, range(batch_size, question_count, batch_size))


# The command line. Only what follows needs the rest of the repo.


def make_parser() -> ArgumentParser:
    from common import flags
    from common.datasets.benchmarks import BENCHMARKS
    from common.datasets.photos import DEFAULT_ENCODER

    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add_paths = partial(add, type=Path, nargs="+", metavar="PATH")
    number = flags.make_number_type
    add("name", type=flags.parse_dataset_name, help=f"{', '.join(BENCHMARKS)}, or your own")
    add("--from", dest="input_directory", type=Path, help="has questions, and features or photos")
    add_paths("--train", help="the training questions, then any file of their answers")
    add_paths("--test", help="the test questions, then any file of their answers")
    add_paths("--val", help="the validation questions, then any file of their answers")
    add_paths("--features", help="files, directories or zips of features, or a prepared data set")
    add_paths("--images", help="directories or zips of photos")
    add("--fields", nargs="+", metavar="FIELD=NAME", help="such as image_id=img question_id=qid")
    add("--encoder", help=f"the photo encoder's hub name or directory (default: {DEFAULT_ENCODER})")
    add("--device", help="the photo encoder's device (default: cuda if available)")
    add("--skip-missing", action="store_true", help="skip questions whose image is missing")
    add("--regions", type=number(int, 1, 1024), help="truncate or repeat regions to this count")
    add("--scale", type=number(float, 1e-9), help="factor on the features (default: by their RMS)")
    add("--min-count", type=number(int, 1), help="questions per class (default: by the data size)")
    add("--mirror", metavar="URL", help="download missing files from this URL, by their names")
    reject = parser.reject_flags
    reject("mirror", "on data of your own", lambda args: args.name not in BENCHMARKS)
    reject("val", "on a benchmark's files", lambda args: args.name in BENCHMARKS and not args.train)
    reject("images encoder device", "with --features", lambda args: args.features)
    return parser


def run(argv: Sequence[str] | None = None) -> Path:
    from common.datasets.dataset import load_dataset
    from common.datasets.options import PrepareOptions
    from common.datasets.prepare import prepare_dataset
    from common.datasets.summary import summarize_dataset
    from common.utils.shell import format_command

    args = make_parser().parse_args(argv)
    prepare_dataset(PrepareOptions(**vars(args)))
    dataset = load_dataset(args.name, args.root)
    print(*summarize_dataset(dataset), sep="\n")
    next_command = ["genb"] if dataset.train else ["eval", "--ckpt", "RUN"]
    print("next:", format_command(*next_command, "--data", args.name, root=args.root))
    return args.root / args.name


def main() -> None:
    from common.errors import command

    command(run)()


if __name__ == "__main__":
    main()
