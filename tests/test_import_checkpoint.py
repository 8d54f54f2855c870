"""tools.import_checkpoint converts the authors' released weights."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import Trace, assert_matches, read_json, run_command, write_features

from common import checkpoint

COMMAND = "tools.import_checkpoint"
WORDS = "is the dog cat man wet how many dogs cats mans are there what color 's hat a b c".split()
ANSWERS = ["yes", "no", "1", "2", "red", "blue", "a", "b", "c", "d", "e"]


def write_released_files(authors, words=WORDS):
    """Write a checkpoint and pickles in the authors' formats; return the command's arguments."""
    if authors == "genb":
        content = Trace("genb").get_original_state_dict("init/target/")
    else:
        state_dict = Trace("tds").get_original_state_dict("init/")
        content = {"model_state": {f"module.{name}": state_dict[name] for name in state_dict}}
    torch.save(content, "model.pth", _use_new_zipfile_serialization=False)
    word_indices = {word: index for index, word in enumerate(words)}
    answer_indices = {answer: ANSWERS.index(answer) for answer in sorted(ANSWERS)}
    Path("w.pkl").write_bytes(pickle.dumps([word_indices, words], protocol=2))
    Path("a.pkl").write_bytes(pickle.dumps(answer_indices, protocol=0))
    return [authors, "model.pth", "--words", "w.pkl", "--answers", "a.pkl", "--out", "out"]


@pytest.mark.parametrize(("authors", "logits_key"), [("genb", "eval_logits"), ("tds", "logits")])
def test_imported_checkpoint_reproduces_recorded_logits(authors, logits_key, capsys):
    run_command(COMMAND, *write_released_files(authors))
    assert "unscored since cpv2 is not prepared" in capsys.readouterr().out
    model = checkpoint.load(Path("out/model.pt"))
    assert model.tokenizer_rule == authors
    assert model.vocabulary == WORDS
    assert model.answers == ANSWERS
    trace = Trace(authors)
    logits = model.network.eval()(trace["step0/v"].float(), trace["step0/q"])
    assert_matches({"logits": logits}, {"logits": trace[f"step0/{logits_key}"]})


def test_imported_checkpoint_is_scored_and_adaptable(raw_directory, capsys):
    write_features(raw_directory / "features.h5", np.random.RandomState(0).rand(40, 3, 32))
    run_command("data", "tiny", "--from", raw_directory)
    run_command(COMMAND, *write_released_files("tds"), "--data", "tiny")
    output = capsys.readouterr().out
    run_command("baselines.prior", "--ckpt", "out", "--tds", "--out", "adapted")
    accuracy = read_json("adapted/metrics.json")["before"]["all"]
    assert f"{accuracy:.2f}" in output
    assert "Expect" in output


def test_vocabulary_size_mismatch_is_rejected(get_command_error):
    arguments = write_released_files("tds", WORDS[1:])
    assert "20 words, but --words lists 19" in get_command_error(COMMAND, *arguments)


def test_existing_checkpoint_is_not_overwritten(get_command_error):
    arguments = write_released_files("tds")
    run_command(COMMAND, *arguments)
    assert "already exists" in get_command_error(COMMAND, *arguments)
