"""Give a data set of your own changing priors, by splitting it as VQA-CP was split.

The questions of one type that have the same main answer form a group, and each group goes to train
or to test, except for a --minority of its questions. So a type's usual answer in train is rarely
right in test. Only the training questions are split; the data set's own test split is not read.

    python -m tools.shift --data mine --name mine-cp
"""

from collections import defaultdict
from typing import Final

import numpy as np

from common import flags
from common.datasets import store
from common.datasets.benchmarks import BENCHMARKS
from common.datasets.dataset import is_prepared, load_dataset
from common.errors import InputError, command
from common.storage.files import lock_directory
from common.utils.shell import format_command
from data import Split

TEST_FRACTION = 1 / 3  # as in VQA-CP
SINGLE_ANSWER_MINORITY = 0.1  # in VQA-CP, 9% of the annotators disagree on a yes/no question
MIN_SINGLE_ANSWER_FRACTION = 0.75  # of the questions, for SINGLE_ANSWER_MINORITY to be the default
COMMAND_KEY: Final = "cut"  # the metadata key of the flags that reproduce a shifted data set

type Groups = dict[tuple[str, str], list[int]]  # (question type, answer) -> question indices


def group_questions(split: Split) -> Groups:
    annotations = split.typed_annotations
    answers = map(annotations.normalizers.classes, annotations.main_answers)
    groups = defaultdict(list)
    for index, key in enumerate(zip(annotations.question_types, answers)):
        groups[key].append(index)
    return groups


def assign_groups(groups: Groups, rng: np.random.RandomState) -> np.ndarray:
    """Return a mask of the questions whose group is assigned to the test split.

    The groups are visited in random order. As in VQA-CP, a group stays in train if train still
    lacks its type or its answer, because a model cannot predict an answer that it never saw. Any
    other group goes to test if that brings the test split closer to TEST_FRACTION.
    """
    keys = sorted(groups)
    test_mask = np.zeros(sum(map(len, groups.values())), bool)
    remaining_count = TEST_FRACTION * len(test_mask)
    train_types = set()
    train_answers = set()
    for key_index in rng.permutation(len(keys)):
        question_type, answer = keys[key_index]
        indices = groups[question_type, answer]
        is_covered = question_type in train_types and answer in train_answers
        if is_covered and len(indices) < 2 * remaining_count:
            test_mask[indices] = True
            remaining_count -= len(indices)
        else:
            train_types.add(question_type)
            train_answers.add(answer)
    return test_mask


def sample_minority(groups: Groups, fraction: float, rng: np.random.RandomState) -> list[int]:
    """Return the indices of a random `fraction` of each group, and always of less than half of it.

    Counts are rounded at random, so that small groups also contribute `fraction` on average.
    """
    minority_indices: list[int] = []
    for indices in groups.values():
        count = min(int(fraction * len(indices) + rng.rand()), (len(indices) - 1) // 2)
        minority_indices.extend(rng.choice(indices, count, replace=False))
    return minority_indices


def get_default_minority(split: Split) -> float:
    """Return 0 if annotators disagree, because soft labels then show train the other answers."""
    references = split.typed_annotations.references
    has_single_answer = [len(set(answers)) == 1 for answers in references]
    if np.mean(has_single_answer) >= MIN_SINGLE_ANSWER_FRACTION:
        return SINGLE_ANSWER_MINORITY
    return 0


def make_test_mask(split: Split, minority: float, seed: int) -> np.ndarray:
    rng = np.random.RandomState(seed)
    groups = group_questions(split)
    test_mask = assign_groups(groups, rng)
    if test_mask.any():  # otherwise no prior changes, and the caller rejects the data set
        test_mask[sample_minority(groups, minority, rng)] ^= True
    return test_mask


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    parser.add_argument(
        "--data", type=flags.parse_dataset_name, required=True, help="a prepared data set"
    )
    parser.add_argument(
        "--name", type=flags.parse_dataset_name, required=True, help="the new data set's name"
    )
    parser.add_argument(
        "--seed", type=flags.make_number_type(int, 0, 2**32 - 1), default=0, help="of the split"
    )
    parser.add_argument(
        "--minority",
        type=flags.make_number_type(float, 0, 0.5),
        help="the fraction of each group that goes to the other split "
        f"(default: {SINGLE_ANSWER_MINORITY} if questions have one answer, else 0)",
    )
    return parser


def run(argv: flags.Argv = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.name in (args.data, *BENCHMARKS):
        parser.error(f"--name {args.name} is built in or already prepared")
    source = load_dataset(args.data, args.root)
    source.check_trainable()
    minority = get_default_minority(source.train) if args.minority is None else args.minority
    test_mask = make_test_mask(source.train, minority, args.seed)
    output_directory = args.root / args.name
    with lock_directory(args.root, wait=True):
        exists = is_prepared(args.name, args.root)
        if exists and COMMAND_KEY not in store.read_metadata(output_directory):
            raise InputError(f"{args.name} is already prepared; choose another --name")
        if not test_mask.any():
            raise InputError(
                f"{args.data} has too few answers that occur under several question types, and "
                "only those can move to test; give each question a question_type"
            )
        train = source.train.take(~test_mask, "train")
        test = source.train.take(test_mask, "test")
        metadata = source.metadata | {"flags": [], "sources": {}, "skipped": {}}
        metadata[COMMAND_KEY] = ["--data", args.data, "--name", args.name, "--seed", args.seed]
        metadata[COMMAND_KEY] += ["--minority", minority]
        store.write_dataset(output_directory, metadata, [train, test], source.glove)
    sizes = f"{len(train):,} train and {len(test):,} test questions"
    print(f"{args.name}: {sizes} (--minority {minority:g})")
    print("next:", format_command("updn", "--data", args.name, root=args.root))


if __name__ == "__main__":
    command(run)()
