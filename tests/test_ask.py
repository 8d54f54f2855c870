"""tools.ask: a question to a checkpoint, about a photo or an image of its data set."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import IMAGE_COUNT, TINY_FLAGS, read_json, run_command

from common.evaluation.evaluator import load_evaluator
from common.evaluation.inference import predict_batches
from common.evaluation.probabilities import compute_log_probabilities
from common.runtime.device import select_device
from tools.ask import ask


def assert_matches_evaluator(run_path, root, get_photo_argument):
    """`get_photo_argument` maps an image id to the `photo` argument of `ask`."""
    evaluator = load_evaluator(Path(run_path), None, select_device("cpu", None), root)
    model = evaluator.checkpoint
    split = evaluator.splits["test"].take(np.arange(6))
    indices, logits = next(predict_batches(model, evaluator.make_examples(split)))
    expected = compute_log_probabilities(logits[indices.argsort()]).exp()
    if model.encoder:
        shutil.rmtree(root)
    for image_id, question, probabilities in zip(split.image_ids, split.questions, expected):
        top = ask(run_path, get_photo_argument(image_id), question).top
        top_indices = torch.tensor([model.answers.index(answer) for answer in top])
        assert torch.equal(top_indices, probabilities.topk(5).indices)
        assert list(top.values()) == pytest.approx(probabilities[top_indices].tolist(), abs=1e-3)


def test_image_id_gives_the_probabilities_of_the_evaluator(ckpt, shared_directory):
    assert_matches_evaluator(ckpt, shared_directory / "data", str)


def test_integer_image_id_gives_the_answers_of_the_run(ckpt, shared_directory):
    questions = read_json(shared_directory / "raw/test_questions.json")[:5]
    for entry, result in zip(questions, read_json(ckpt.parent / "results.json")):
        prediction = ask(ckpt, entry["image_id"], entry["question"])
        assert next(iter(prediction.top)) == result["answer"]
        assert len(prediction.top) == 5
        assert not prediction.unread
        assert prediction.attention.sum() == pytest.approx(1)


@pytest.fixture
def photo_run(raw_directory):
    """Train on photos, which are raw/IMAGE_ID.png, and return the run's directory."""
    pytest.importorskip("transformers")
    from test_encoder import save_network
    from test_photos import RGB, save_photo

    (raw_directory / "features.h5").unlink()
    for index in range(IMAGE_COUNT):
        save_photo(np.roll(RGB, index, 1) // (1 + index % 4), raw_directory / f"{index}.png")
    encoder = save_network("resnet", "encoder")
    run_command("data", "tiny", "--from", raw_directory, "--encoder", encoder, "--scale", 7)
    run_command("updn", *TINY_FLAGS, "--out", "model")
    return "model"


def test_photo_needs_no_prepared_data(photo_run, raw_directory):
    assert_matches_evaluator(
        photo_run, Path("data"), lambda image_id: raw_directory / f"{image_id}.png"
    )
    prediction = ask(photo_run, raw_directory / "3.png", "Is the dog wet?")
    assert prediction.attention.sum() == pytest.approx(1)
    assert len(prediction.boxes) == len(prediction.attention)


def test_network_runs_in_float32_after_the_encoder_selects_its_precision(
    photo_run, raw_directory, monkeypatch
):
    tf32_settings = []
    monkeypatch.setattr(
        "tools.ask.predict_answers",
        lambda *_: tf32_settings.append(torch.backends.cudnn.allow_tf32),
    )
    ask(photo_run, raw_directory / "3.png", "Is the dog wet?", device="cpu")
    assert tf32_settings == [False]


def test_plot_is_saved_and_never_overwrites_the_photo(photo_run, raw_directory, get_command_error):
    pytest.importorskip("matplotlib")
    photo = raw_directory / "3.png"
    command = ["tools.ask", "--ckpt", photo_run]
    run_command(*command, photo, "Is it $5 or $\\oops?", "--plot", "attention.png")
    assert Path("attention.png").stat().st_size > 5000
    assert "overwrite the photo" in get_command_error(*command, photo, "Is it?", "--plot", photo)
    assert "is not a file" in get_command_error(*command, "Is it?", photo)


def test_models_are_printed_side_by_side_with_their_unknown_words(ckpt, capsys):
    run_command("baselines.adjust", "--ckpt", ckpt, "--tau", 0, "--out", "same")
    run_command("baselines.adjust", "--ckpt", ckpt, "--tau", 2, "--out", "other")
    question = "Is the quokka wet?"
    source, same, other = (ask(path, "3", question) for path in (ckpt, "same", "other"))
    assert same.top == pytest.approx(source.top)
    assert other.top != pytest.approx(source.top)
    assert source.unread == ["quokka"]
    assert read_json("other/metrics.json")["changed"]
    capsys.readouterr()
    run_command("tools.ask", "--ckpt", "same", "--ckpt", "other", 3, question)
    header, first_row, *_, last_line = capsys.readouterr().out.splitlines()
    assert header.split() == ["same", "other"]
    assert first_row.split()[1::2] == [next(iter(same.top)), next(iter(other.top))]
    assert last_line == "other cannot read: quokka"


def test_output_has_five_answers_and_no_control_characters(ckpt, capsys):
    capsys.readouterr()
    run_command("tools.ask", "--ckpt", ckpt, "--ckpt", ckpt.parent, 3, "Is the \x1bemu wet?")
    lines = capsys.readouterr().out.splitlines()
    assert [line.count("%") for line in lines[1:6]] == [2] * 5
    assert lines[6] == f"{ckpt} cannot read:  emu"


def test_unknown_image_and_empty_question_are_rejected(ckpt, get_command_error):
    command = ["tools.ask", "--ckpt", ckpt]
    assert "has no image photo.jpg" in get_command_error(*command, "photo.jpg", "Is it?")
    assert "the question is empty" in get_command_error(*command, 3, " ")
