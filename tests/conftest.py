"""A tiny data set, the authors' recorded steps, and helpers that run the commands."""

import copy
import importlib
import json
import sys
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
import pytest
import torch
from torch import nn

from common.errors import command
from common.fast import accelerate
from tools.import_checkpoint import convert_parameter_name

REPO = Path(__file__).parent.parent
SHORT_RUN_FLAGS = ["--data", "tiny", "--bs", 32, "--epochs", 2, "--lr", 0.02]
TINY_FLAGS = [*SHORT_RUN_FLAGS, "--hidden", 8, "--embed", 6]
GAIN = "parametrizations.weight.original0"
DIRECTION = "parametrizations.weight.original1"
IMAGE_COUNT = 40
REGION_COUNT = 3
FEATURE_DIM = 6
NOUNS = ["dog", "cat", "man", "cow", "hen"]
QUESTION_TEMPLATES = [  # answer type, question type, question, answers
    ("yes/no", "is the", "Is the {} wet?", ["yes", "no"]),
    ("number", "how many", "How many {}s are there?", ["1", "2"]),
    ("other", "what color is the", "What color is the {}'s hat?", ["red", "blue"]),
]
SPLIT_IDS = {"train": range(1000, 1200), "test": range(2000, 2065)}


def make_tiny_features():
    """Channel k is high in the images where template k has its second answer."""
    rng = np.random.RandomState(0)
    has_second_answer = rng.rand(IMAGE_COUNT, 1, 3) < 0.4
    signal = np.dstack([has_second_answer, ~has_second_answer])
    return (3 * signal + rng.rand(IMAGE_COUNT, REGION_COUNT, FEATURE_DIM)).astype("f4")


def make_tiny_boxes():
    corners = np.random.RandomState(1).randint(1, 200, (IMAGE_COUNT, REGION_COUNT, 2))
    return np.concatenate([corners, corners + 100], 2).astype("f4")


def make_tiny_split(question_ids):
    """Return distinct questions and their annotations, which the features determine."""
    features = make_tiny_features()
    combinations = list(np.ndindex(IMAGE_COUNT, len(QUESTION_TEMPLATES), len(NOUNS)))
    combinations = np.random.RandomState(0).permutation(combinations).tolist()
    questions = []
    annotations = []
    for question_id in question_ids:
        image_id, template_index, noun_index = combinations[question_id % len(combinations)]
        answer_type, question_type, template, answers = QUESTION_TEMPLATES[template_index]
        answer_index = int(features[image_id, :, template_index].mean() > 1.7)
        references = [answers[answer_index]] * 8 + [answers[1 - answer_index]] * 2
        ids = {"question_id": question_id, "image_id": image_id}
        questions.append({**ids, "question": template.format(NOUNS[noun_index])})
        annotations.append(
            {
                **ids,
                "answer_type": answer_type,
                "question_type": question_type,
                "multiple_choice_answer": answers[answer_index],
                "answers": [{"answer": a, "answer_id": i} for i, a in enumerate(references, 1)],
            }
        )
    return questions, annotations


def make_random_batch(batch_size, vocab_size=9, num_answers=7, dtype=torch.float64):
    """Return v, q and a. The questions have all lengths, and few words so as to share prefixes."""
    q = torch.randint(3, (batch_size, 14)) * (vocab_size // 3)
    q[torch.arange(14) < torch.randint(14, (batch_size, 1))] = vocab_size
    a = torch.rand(batch_size, num_answers) * (torch.rand(batch_size, num_answers) < 0.4)
    return torch.rand(batch_size, 4, 6, dtype=dtype) * 3, q, a.to(dtype)


def write_h5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_features(path, features=None):
    write_h5(
        path,
        ids=np.arange(IMAGE_COUNT),
        features=make_tiny_features() if features is None else features,
        boxes=make_tiny_boxes(),
        widths=np.full(IMAGE_COUNT, 640),
        heights=np.full(IMAGE_COUNT, 480),
    )


def write_raw_files(directory):
    directory.mkdir(exist_ok=True)
    for split, question_ids in SPLIT_IDS.items():
        questions, annotations = make_tiny_split(question_ids)
        write_json(directory / f"{split}_questions.json", questions)
        write_json(directory / f"{split}_annotations.json", annotations)
    write_features(directory / "features.h5")
    return directory


def write_json(path, value):
    Path(path).write_text(json.dumps(value))
    return Path(path)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_log(directory):
    return [json.loads(line) for line in Path(directory, "log.jsonl").read_text().splitlines()]


def load_weights(directory):
    return torch.load(Path(directory, "model.pt"), weights_only=True)["weights"]


def compute_accuracy(directory):
    """Return the fraction of a run's answers that are the main one. The prior reaches 0.65."""
    _, annotations = make_tiny_split(SPLIT_IDS["test"])
    main_answers = np.array([row["multiple_choice_answer"] for row in annotations])
    answers = np.array([row["answer"] for row in read_json(Path(directory, "results.json"))])
    return np.mean(answers == main_answers)


def run_command(module, *arguments):
    """Run a command in this process, as if it had been typed in a shell."""
    script = importlib.import_module(module)
    with (
        patch.object(sys, "argv", [f"{module}.py", *map(str, arguments)]),
        patch("common.jobs.run.is_command_line", return_value=True),
    ):
        command(vars(script).get("main") or script.run)()


@pytest.fixture
def get_command_error(capsys):
    """Returns a function that runs a command which must fail, and returns its one error line."""

    def get_error(module, *arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            run_command(module, *arguments)
        code = exit_info.value.code
        line = code if isinstance(code, str) else capsys.readouterr().err.rstrip("\n")
        assert code
        assert line.startswith("error: ")
        assert "\n" not in line
        return line

    return get_error


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VQA_DATA", raising=False)
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def raw_directory(tmp_path):
    return write_raw_files(tmp_path / "raw")


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """Holds the prepared tiny data set, and UpDn trained on it. No test changes either."""
    directory = tmp_path_factory.mktemp("shared")
    root_flags = ["--root", directory / "data"]
    run_command("data", "tiny", "--from", write_raw_files(directory / "raw"), *root_flags)
    flags = ["--hidden", 32, "--epochs", 40, "--device", "cpu", "--out", directory / "updn"]
    run_command("updn", *TINY_FLAGS, *flags, *root_flags)
    return directory


@pytest.fixture
def tiny_dataset(shared_directory, monkeypatch):
    """Makes the prepared tiny data set available as --data tiny."""
    monkeypatch.setenv("VQA_DATA", str(shared_directory / "data"))


@pytest.fixture
def ckpt(shared_directory, tiny_dataset):
    return shared_directory / "updn" / "model.pt"


def are_state_dicts_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def disable_dropout(network):
    for layer in network.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0
    return network


def copy_accelerated(network):
    return accelerate(copy.deepcopy(network))


def record_gradients(network, optimizer):
    """Return a dict that holds the gradients of `optimizer`'s latest step."""
    gradients = {}

    def record(*_):
        for name, parameter in network.named_parameters():
            if parameter.grad is not None:
                gradients[name] = parameter.grad.clone()

    optimizer.register_step_pre_hook(record)
    return gradients


class Trace:
    """Training steps recorded from the authors' code."""

    def __init__(self, method):
        with np.load(REPO / "tests" / "traces" / f"{method}_released.npz") as file:
            self.tensors = {key: torch.from_numpy(file[key]) for key in file}

    def __getitem__(self, key):
        return self.tensors[key]

    def get_original_state_dict(self, prefix):
        """Return the tensors under `prefix`, with the authors' parameter names."""
        keys = [key for key in self.tensors if key.startswith(prefix)]
        return {key.removeprefix(prefix): self.tensors[key] for key in keys}

    def get_state_dict(self, prefix):
        """Return the tensors under `prefix`, with this repo's parameter names."""

        def convert_name(name):
            if name.startswith(("generate.", "net.")):
                return name.replace("generate.", "generator.").removeprefix("net.")
            name = convert_parameter_name(name)
            return f"network.{name}" if prefix.endswith("bias/") else name

        return {
            convert_name(name): value
            for name, value in self.get_original_state_dict(prefix).items()
        }


def assert_matches(actual, recorded):
    assert recorded
    assert actual.keys() == recorded.keys()
    for name, value in recorded.items():
        assert (actual[name].cpu() - value).abs().max() <= 1e-5 * value.abs().max() + 1e-7, name


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
