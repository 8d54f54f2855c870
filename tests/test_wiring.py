"""Flags, data and constants reach the equations that use them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    SHORT_RUN_FLAGS,
    TINY_FLAGS,
    make_tiny_boxes,
    make_tiny_features,
    make_tiny_split,
    read_json,
    run_command,
    write_json,
)
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import updn
from baselines import bias_models, eta
from common import checkpoint
from common.datasets.data_loader import load_batches
from common.evaluation.evaluator import load_evaluator
from common.runtime.device import select_device
from eval import annotate, compute_accuracies


def record_calls(monkeypatch, module, function):
    """Return a list that receives (arguments, result) for each call of the module's function."""
    calls = []

    def record_call(*arguments):
        result = function(*arguments)
        calls.append((arguments, result))
        return result

    monkeypatch.setattr(module, function.__name__, record_call)
    return calls


@pytest.fixture
def bert_directory(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokens = "[PAD] [UNK] [CLS] [SEP] [MASK] is the dog wet ?".split()
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=8,
        intermediate_size=16,
        num_attention_heads=2,
        num_hidden_layers=1,
    )
    directory = tmp_path / "bert"
    transformers.BertModel(config).save_pretrained(directory)
    (directory / "vocab.txt").write_text("\n".join(tokens))
    return directory


def test_genb_clips_the_target_and_bias_model_gradients_to_the_clip_flag(tiny_dataset):
    gradient_norms = {}

    def record_gradient_norm(optimizer, *_):
        parameters = optimizer.param_groups[0]["params"]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients).item()
        gradient_norms.setdefault(optimizer, []).append(norm)

    with register_optimizer_step_pre_hook(record_gradient_norm):
        run_command("genb", *TINY_FLAGS, "--clip", 0.01)
    bias_norms, target_norms, discriminator_norms = gradient_norms.values()
    assert max(bias_norms) == pytest.approx(0.01, rel=1e-3)
    assert max(target_norms) == pytest.approx(0.01, rel=1e-3)
    assert max(discriminator_norms) > 0.02


def test_transformer_learning_rate_schedule_spans_all_epochs(tiny_dataset, bert_directory):
    """With a zero gradient, a step multiplies a weight by 1 - weight_decay * learning_rate."""
    weight_decay = 0.01
    weight_norms = []

    def record_norm_and_zero_gradients(optimizer, *_):
        optimizer.zero_grad(set_to_none=False)
        weight = optimizer.param_groups[0]["params"][0]
        weight_norms.append(weight.detach().double().norm().item())

    backbone_flags = ["--backbone", "lxmert", "--pretrained", bert_directory]
    with register_optimizer_step_pre_hook(record_norm_and_zero_gradients):
        run_command("updn", *SHORT_RUN_FLAGS, *backbone_flags, "--epochs", 4, "--bs", 36, "--lr", 1)
    assert len(weight_norms) == 20  # 4 epochs of 180 questions in batches of 36
    decay_factors = np.divide(weight_norms[1:], weight_norms[:-1])
    learning_rates = (1 - decay_factors) / weight_decay
    expected = np.interp(range(19), [0, 2, 20], [0, 1, 0])  # 10% warmup, then linear decay
    assert learning_rates == pytest.approx(expected, abs=1e-3)


def test_scale_multiplies_features_but_not_box_coordinates(raw_directory, bert_directory):
    run_command("data", "tiny", "--from", raw_directory, "--scale", 4)
    backbone_flags = ["--backbone", "lxmert", "--pretrained", bert_directory]
    run_command(
        "updn", *SHORT_RUN_FLAGS, *backbone_flags, "--epochs", 1, "--bs", 256, "--out", "out"
    )
    evaluator = load_evaluator(Path("out"), None, select_device("cpu", None), Path("data"))
    split = evaluator.splits["test"]
    batch = next(load_batches(evaluator.make_examples(split), [np.arange(len(split))]))
    image_ids = split.image_ids.astype(int)
    expected_features = 4 * make_tiny_features()[image_ids]
    expected_boxes = make_tiny_boxes()[image_ids] / [640, 480, 640, 480]
    assert batch.v[..., :-4].numpy() == pytest.approx(expected_features, rel=1e-3, abs=1e-3)
    assert batch.v[..., -4:].numpy() == pytest.approx(expected_boxes, abs=1e-3)


def test_classifier_dropout_probability_is_one_half(ckpt):
    layers = checkpoint.load(ckpt).network.classifier.modules()
    assert [layer.p for layer in layers if isinstance(layer, nn.Dropout)] == [0.5]


def test_each_epoch_has_a_different_order(tiny_dataset, monkeypatch):
    calls = record_calls(monkeypatch, updn, updn.step)
    run_command("updn", *TINY_FLAGS, "--epochs", 3, "--bs", 256)  # one batch per epoch
    token_batches = [arguments[3].tolist() for arguments, _ in calls]
    first, second, third = token_batches
    assert sorted(first) == sorted(second) == sorted(third)
    assert first != second
    assert second != third
    assert first != third


@pytest.mark.parametrize(
    ("human_answers", "expected"),
    [(["red"], 1), (["red", "red"], 1), (["red", "blue"], 1 / 2), (["red", *["blue"] * 3], 1 / 3)],
)
def test_simple_rule_divides_by_the_answer_count_up_to_three(human_answers, expected):
    scores = compute_accuracies(["red"], annotate([human_answers]), "simple")
    assert scores.tolist() == pytest.approx([expected])


def test_ceiling_excludes_questions_that_were_trained_on(raw_directory):
    """Test questions 2000 to 2009 repeat training questions, with an answer that is no class."""
    questions = read_json(raw_directory / "test_questions.json")
    annotations = read_json(raw_directory / "test_annotations.json")
    train_questions = read_json(raw_directory / "train_questions.json")
    for index in range(10):
        questions[index] = train_questions[index] | {"question_id": 2000 + index}
        annotations[index]["image_id"] = questions[index]["image_id"]
        annotations[index]["multiple_choice_answer"] = "green"
        annotations[index]["answers"] = [{"answer": "green"}] * 10
    write_json(raw_directory / "test_questions.json", questions)
    write_json(raw_directory / "test_annotations.json", annotations)
    run_command("data", "tiny", "--from", raw_directory)
    run_command("updn", *TINY_FLAGS, "--holdout", 0, "--out", "out")
    score = read_json("out/metrics.json")["test"]
    assert score["trained_on"] == 10
    assert score["ceiling"] == pytest.approx(100)


def test_eta_moving_average_gives_the_latest_batch_a_weight_of_one_tenth(ckpt, monkeypatch):
    calls = record_calls(monkeypatch, eta, eta.select_questions)
    run_command("baselines.eta", "--ckpt", ckpt, "--bs", 4)
    expected = None
    update_count = 0
    for (logits, moving_average), selected in calls[:17]:  # the 65 test questions
        assert_close(moving_average, expected)
        if selected.any():
            batch_mean = logits.detach().softmax(1)[selected].mean(0)
            expected = batch_mean if expected is None else 0.9 * expected + 0.1 * batch_mean
            update_count += 1
    assert update_count >= 3


@pytest.mark.parametrize("command", ["baselines.lmh", "baselines.gge"])
def test_type_prior_is_the_mean_label_of_its_question_type(tiny_dataset, monkeypatch, command):
    calls = record_calls(monkeypatch, bias_models, bias_models.compute_type_priors)
    run_command(command, *TINY_FLAGS, "--epochs", 1, "--holdout", 0, "--out", "out")
    [(_, (priors, type_indices))] = calls
    answers = checkpoint.load(Path("out/model.pt")).answers
    _, annotations = make_tiny_split(range(1000, 1200))
    soft_label_by_count = {0: 0.0, 2: 0.6, 8: 1.0}
    labels = torch.zeros(len(annotations), len(answers))
    for row, annotation in enumerate(annotations):
        human_answers = [entry["answer"] for entry in annotation["answers"]]
        for column, answer in enumerate(answers):
            labels[row, column] = soft_label_by_count[human_answers.count(answer)]
    question_types = np.array([annotation["question_type"] for annotation in annotations])
    expected = torch.stack([labels[question_types == name].mean(0) for name in question_types])
    assert_close(priors[type_indices], expected)
