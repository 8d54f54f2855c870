"""Pretrained models load with their own options and weights, and their code is never run."""

import os
from argparse import Namespace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import are_state_dicts_equal, read_json, write_json
from test_backbones import BERT_CONFIG, VOCABULARY, save_pretrained
from test_safe_pickle import DirectoryCreator

from common.errors import InputError

transformers = pytest.importorskip("transformers")

from backbones.lxmert import LXMERT  # noqa: E402
from backbones.vilbert import ViLBERT  # noqa: E402
from common.storage.pretrained import load_model, remove_kernel_options, translate_load_errors  # noqa: E402

KERNEL_REPOSITORY = "example/kernel"
KERNEL_CONFIG = {"attn_implementation": KERNEL_REPOSITORY}


@pytest.fixture
def bert():
    network = transformers.BertForPreTraining(transformers.BertConfig(**BERT_CONFIG))
    save_pretrained(network, Path("bert"))
    return network


@pytest.fixture
def select_attention(monkeypatch):
    """Replace the method in which transformers would download a kernel."""
    mock = Mock(return_value="eager")
    model_class = transformers.PreTrainedModel
    monkeypatch.setattr(model_class, "_check_and_adjust_attn_implementation", mock)
    return mock


def build_network():
    start = LXMERT.load_initialization(Namespace(pretrained="bert", backbone="lxmert"), 6)
    return LXMERT(len(start.vocabulary), 2, 6, **start.sizes), start


def tokenize_question(question):
    """Return the tokens of `question` for a new network that starts from the directory "bert"."""
    network, start = build_network()
    (token_ids,) = network.tokenise([question], start.vocabulary, start.tokenizer_rule, 14)
    return [start.vocabulary[token_id] for token_id in token_ids if token_id >= 0]


def test_config_file_cannot_select_a_hub_kernel(bert, select_attention):
    write_json("bert/config.json", read_json("bert/config.json") | KERNEL_CONFIG)
    load_model("bert")
    assert select_attention.called
    assert KERNEL_REPOSITORY not in str(select_attention.call_args_list)


def test_kernel_options_are_removed_from_nested_configs():
    config = {"vision_config": {"hidden_size": 8, "experts_implementation": KERNEL_REPOSITORY}}
    assert remove_kernel_options(config) == {"vision_config": {"hidden_size": 8}}


@pytest.mark.parametrize("network_class", [LXMERT, ViLBERT])
def test_checkpoint_config_cannot_select_a_hub_kernel(select_attention, network_class):
    config = network_class.make_config(transformers.BertConfig(**BERT_CONFIG), 6)
    network_class(0, 2, 6, config | KERNEL_CONFIG)
    assert select_attention.called
    assert KERNEL_REPOSITORY not in str(select_attention.call_args_list)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorch_model_bin_loads_without_hub_conversion(bert, monkeypatch, is_zip):
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "0")
    os.remove("bert/model.safetensors")
    state_dict = bert.state_dict()
    name = "bert.embeddings.LayerNorm"
    state_dict[f"{name}.gamma"] = state_dict.pop(f"{name}.weight").normal_()  # the original name
    torch.save(state_dict, "bert/pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert are_state_dicts_equal(load_model("bert").state_dict(), bert.bert.state_dict())
    assert os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "1"


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorch_model_bin_runs_no_code(bert, is_zip):
    os.remove("bert/model.safetensors")
    content = {"weight": DirectoryCreator()}
    torch.save(content, "bert/pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    with (
        pytest.raises(InputError, match="more than tensors") as error,
        translate_load_errors("bert", "hint"),
    ):
        load_model("bert")
    assert "weights_only" not in str(error.value)
    assert not Path("created").exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["cafe", "猫", "狗"]),
        ({"strip_accents": False}, ["café", "猫", "狗"]),
        ({"tokenize_chinese_chars": False}, ["cafe", "猫狗"]),
        ({"do_lower_case": False, "strip_accents": True}, ["Cafe", "猫", "狗"]),
    ],
)
def test_tokenizer_options_are_applied(bert, options, expected):
    vocabulary = [*VOCABULARY, "cafe", "café", "Cafe", "猫", "狗", "猫狗"]
    Path("bert/vocab.txt").write_text("\n".join(vocabulary), encoding="utf-8")
    write_json("bert/tokenizer_config.json", options)
    assert tokenize_question("Café 猫狗") == ["[CLS]", *expected, "[SEP]"]


def test_special_tokens_may_be_renamed(bert):
    names = {f"{kind}_token": f"<{kind}>" for kind in ("pad", "unk", "cls", "sep", "mask")}
    Path("bert/vocab.txt").write_text("\n".join([*names.values(), "dog"]))
    write_json("bert/tokenizer_config.json", names)
    assert tokenize_question("dog emu") == ["<cls>", "dog", "<unk>", "<sep>"]


def test_literal_special_token_in_question_is_plain_text(bert):
    Path("bert/vocab.txt").write_text("\n".join([*VOCABULARY, "[", "sep", "]"]))
    assert tokenize_question("dog [SEP]") == ["[CLS]", "dog", "[", "sep", "]", "[SEP]"]


def test_checkpoint_without_tokenizer_options_keeps_its_tokenization(bert):
    """The stored logits of such a checkpoint were computed from a question with "[PAD]"."""
    _, start = build_network()
    network = LXMERT(len(VOCABULARY), 2, 6, start.sizes["config"])
    tokens = network.tokenise(["[PAD] dog"], VOCABULARY, "wordpiece", 14)
    assert np.array_equal(tokens, [[2, 0, 7, 3] + [-1] * 16])
