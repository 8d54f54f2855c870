"""The backbones match their equations, and every command runs with each of them."""

import copy
import math
import shutil
from pathlib import Path

import h5py
import pytest
import torch
from conftest import (
    SHORT_RUN_FLAGS,
    are_state_dicts_equal,
    load_weights,
    make_random_batch,
    make_tiny_features,
    read_json,
    run_command,
    write_h5,
)
from torch.testing import assert_close

from backbones import BACKBONES
from backbones.ban import BAN
from backbones.bert_adam import BertAdam
from backbones.san import SAN
from common import checkpoint
from common.datasets import benchmarks
from tools.prediction import find_unread_words

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = SPECIAL_TOKENS + "is the dog cat man wet how many ##s what color ?".split()
LAYER_SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
}
BERT_CONFIG = {**LAYER_SIZES, "num_hidden_layers": 2}


def save_pretrained(network, directory):
    network.save_pretrained(directory)
    (directory / "vocab.txt").write_text("\n".join(VOCABULARY))
    return directory


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def lxmert_directory(transformers, tmp_path):
    """A tiny version of LXMERT's published weights."""
    layer_counts = {"l_layers": 1, "x_layers": 1, "r_layers": 1}
    config = transformers.LxmertConfig(**LAYER_SIZES, **layer_counts, visual_feat_dim=6)
    return save_pretrained(transformers.LxmertForPreTraining(config), tmp_path / "lxmert")


@pytest.fixture
def bert_directory(transformers, tmp_path):
    config = transformers.BertConfig(**BERT_CONFIG)
    return save_pretrained(transformers.BertForPreTraining(config), tmp_path / "bert")


def read_flags(run_directory, *names):
    flags = read_json(Path(run_directory, "metrics.json"))["flags"]
    return [flags[name] for name in names]


def test_san_matches_its_equations():
    network = SAN(9, 7, 6, 8, 5).double().eval()
    v, q, _ = make_random_batch(3)
    _, last_state = network.gru(network.embedding(q))
    u = network.question(last_state[0])
    for hop in network.hops:
        logits = [hop.score((hop.key(region) + hop.query(u)).tanh()) for region in v.unbind(1)]
        u = u + (torch.stack(logits, 1).softmax(1) * v).sum(1)
    assert_close(network(v, q), network.classifier(u))


def test_ban_matches_its_equations():
    network = BAN(9, 7, 6, 8, 5).double().eval()
    v, q, _ = make_random_batch(3)
    states, _ = network.gru(network.embedding(q))
    p = network.gain * network.direction[:, 0] / network.direction.norm()
    scores = torch.einsum("gk,bik,bjk->gbij", p, network.key(v), network.query(states)).exp()
    for glimpse, attention in zip(network.glimpses, scores / scores.sum((2, 3), keepdim=True)):
        f = torch.einsum("bij,bik,bjk->bk", attention, glimpse.image(v), glimpse.question(states))
        states = states + glimpse.out(f)[:, None]
    assert_close(network(v, q), network.classifier(states.sum(1)))


@pytest.mark.parametrize("backbone", ["blind", "san", "ban", "lxmert", "vilbert"])
def test_backbone_trains_adapts_and_evaluates(tiny_dataset, request, capsys, backbone):
    is_pretrained = BACKBONES[backbone].is_pretrained
    flags = [*SHORT_RUN_FLAGS, "--epochs", 1, "--backbone", backbone]
    if is_pretrained:
        flags += ["--pretrained", request.getfixturevalue("bert_directory")]
    else:
        flags += ["--hidden", 8, "--embed", 6]
    run_command("updn", *flags, "--out", "plain")
    flags += ["--hidden", 8]  # for the layers that the methods add
    run_command("genb", *flags, "--out", "genb")
    run_command("baselines.gge", *flags)
    variant_flags = ["--loss", "lmh", "--bias-model", "generated-question"]
    run_command("baselines.genb_variants", *flags, *variant_flags)
    if is_pretrained:
        shutil.rmtree("bert")  # a checkpoint must load without it
    assert torch.load("genb/model.pt", weights_only=True)["architecture"]["backbone"] == backbone
    run_command("tds", "--ckpt", "genb", "--alpha", 1, "--bs", 32, "--out", "out")
    run_command("baselines.tpt", "--ckpt", "plain", "--bs", 64)
    assert read_json("out/metrics.json")["before"] == read_json("genb/metrics.json")["test"]
    assert not are_state_dicts_equal(load_weights("out"), load_weights("genb"))
    run_command("eval", "--ckpt", "out")
    assert "image_gain" in capsys.readouterr().out


def test_published_lxmert_sets_defaults_and_initial_weights(
    tiny_dataset, transformers, lxmert_directory
):
    flags = ["--data", "tiny", "--backbone", "lxmert", "--pretrained", lxmert_directory]
    run_command("updn", *flags, "--out", "trained")
    run_command("tds", "--ckpt", "trained", "--out", "adapted")
    assert read_flags("trained", "lr", "bs", "epochs", "clip") == [5e-5, 32, 4, 5]
    assert read_flags("adapted", "lr", "bs") == [1e-4, 32]
    model = checkpoint.load(Path("trained/model.pt"))
    network = model.network.eval()
    assert model.saw_vqa
    assert find_unread_words(model, "Is the émû wet") == ["émû"]
    original = transformers.LxmertModel.from_pretrained(lxmert_directory)
    assert_close(network.body.state_dict(), original.state_dict(), atol=0.01, rtol=0)

    questions = ["How many DOGS?", "Is the émû wet, " * 9]
    tokenizer = transformers.BertTokenizer.from_pretrained(lxmert_directory)
    inputs = tokenizer(questions, max_length=20, truncation=True, padding=True, return_tensors="pt")
    q = torch.from_numpy(model.tokenize(questions))
    assert torch.equal(q.clamp(min=0), inputs["input_ids"])
    v = torch.rand(2, 3, 10)
    expected = network.body(**inputs, visual_feats=v[..., :6], visual_pos=v[..., 6:]).pooled_output
    assert_close(network(v, q), network.classifier(expected))


@pytest.mark.parametrize(
    ("feature_dim", "expected_message"),
    [(6, "needs boxes"), (5, "dimension 6, but the data has 5")],
)
def test_lxmert_rejects_incompatible_features(
    raw_directory, lxmert_directory, get_command_error, feature_dim, expected_message
):
    write_h5(
        raw_directory / "features.h5",
        ids=range(40),
        features=make_tiny_features()[..., :feature_dim],
    )
    run_command("data", "tiny", "--from", raw_directory)
    flags = [*SHORT_RUN_FLAGS, "--backbone", "lxmert", "--pretrained", lxmert_directory]
    assert expected_message in get_command_error("updn", *flags)


def test_lxmert_rejects_missing_weights(tiny_dataset, lxmert_directory, get_command_error):
    (lxmert_directory / "model.safetensors").unlink()
    torch.save({"module.bert.other": torch.zeros(1)}, lxmert_directory / "pytorch_model.bin")
    flags = [*SHORT_RUN_FLAGS, "--backbone", "lxmert", "--pretrained", lxmert_directory]
    assert "missing weights" in get_command_error("updn", *flags)


@pytest.mark.parametrize(
    ("backbone", "training_defaults", "adaptation_defaults"),
    [("lxmert", [1e-5, 32, 10, 5], [1e-4, 32]), ("vilbert", [4e-5, 128, 20, 0], [2e-4, 32])],
)
def test_transformer_has_defaults_of_tds_paper(
    tiny_dataset, bert_directory, backbone, training_defaults, adaptation_defaults
):
    flags = ["--data", "tiny", "--backbone", backbone, "--pretrained", bert_directory]
    run_command("updn", *flags, "--out", "trained")
    run_command("tds", "--ckpt", "trained", "--out", "adapted")
    assert read_flags("trained", "lr", "bs", "epochs", "clip") == training_defaults
    assert read_flags("adapted", "lr", "bs") == adaptation_defaults


@pytest.mark.parametrize("backbone", ["lxmert", "vilbert"])
def test_transformer_starts_from_bert_and_masks_padding(
    tiny_dataset, transformers, bert_directory, backbone
):
    flags = ["--data", "tiny", "--backbone", backbone, "--pretrained", bert_directory]
    run_command("updn", *flags, "--lr", 0, "--epochs", 1, "--out", "initial")
    model = checkpoint.load(Path("initial/model.pt"))
    assert not model.saw_vqa
    weights = model.network.body.state_dict()
    bert = transformers.BertModel.from_pretrained(bert_directory, add_pooling_layer=False)
    for key, expected in bert.state_dict().items():
        assert torch.equal(weights[key], expected), key

    network = model.network.double().eval()
    for parameter in network.parameters():
        parameter.data.normal_(0.3, 0.5)  # large enough for every attended token to matter
    v = torch.rand(1, 3, 10).double()
    q = torch.from_numpy(model.tokenize(["Is the dog wet?"]))  # seven tokens
    assert_close(network(v, q), network(v, q[:, :7]))
    assert not torch.allclose(network(v, q), network(v, q[:, :6]))
    batch = torch.from_numpy(model.tokenize(["Is the dog wet?", "Is the dog wet? " * 2]))
    assert_close(network(v.expand(2, -1, -1), batch)[:1], network(v, q))


@pytest.mark.parametrize("backbone", ["lxmert", "vilbert"])
def test_transformer_trains_and_adapts_in_bfloat16(tiny_dataset, bert_directory, backbone):
    precision = ["--precision", "bfloat16"]
    flags = [*SHORT_RUN_FLAGS, "--backbone", backbone, "--pretrained", bert_directory]
    run_command("genb", *flags, *precision, "--hidden", 8, "--out", "trained")
    run_command("tds", "--ckpt", "trained", *precision, "--alpha", 1, "--out", "adapted")
    assert read_json("adapted/metrics.json")["reliable"] == pytest.approx(100)


def test_published_lxmert_marks_scores_on_vqa(
    tiny_dataset, lxmert_directory, bert_directory, monkeypatch
):
    monkeypatch.setitem(benchmarks.BENCHMARKS, "tiny", benchmarks.Benchmark(is_vqa_or_gqa=True))
    for directory, expected_name in (
        (lxmert_directory, "tiny test (seen in pre-training)"),
        (bert_directory, "tiny test"),
    ):
        flags = [*SHORT_RUN_FLAGS, "--backbone", "lxmert", "--pretrained", directory]
        run_command("updn", *flags, "--out", directory / "run")
        assert read_json(directory / "run/metrics.json")["test"]["split"] == expected_name


def test_vilbert_connection_matches_manual_calculation(transformers):
    """There is one head of size 4, with identity projections and a zero feed-forward layer."""
    from backbones.vilbert import Connection

    config = transformers.BertConfig(hidden_size=4, intermediate_size=4, num_attention_heads=1)
    connection = Connection(config, config).eval().requires_grad_(False)
    for block in (connection.text, connection.vision):
        block.projections.weight.copy_(torch.eye(4).repeat(3, 1))
        block.out.weight.copy_(torch.eye(4))
        for parameter in (block.projections.bias, block.out.bias, *block.output.dense.parameters()):
            parameter.zero_()
    x = 2 * math.log(3)
    tokens = torch.tensor([[[1.0, 0, 0, 0], [9, 9, 0, 0]]])  # the second is padding
    regions = torch.tensor([[[x, 0, 0, 0], [0, 4, 0, 0]]])
    tokens, regions = connection(tokens, regions, torch.tensor([[[[True, False]]]]))
    # The token's logits are ln 3 and 0, so its weights are 3/4 and 1/4. A region sees one token.
    sums = torch.tensor([[1 + 0.75 * x, 1, 0, 0], [x + 1, 0, 0, 0], [1, 4, 0, 0]])
    expected = (sums - sums.mean(1, keepdim=True)) / sums.std(1, correction=0, keepdim=True)
    assert_close(torch.cat([tokens[0, :1], regions[0]]), expected)


def make_bert_adam(weight):
    weight.grad = torch.ones_like(weight)
    return BertAdam([weight], 0.2, total_steps=20, linear_decay=True, decay_all_parameters=True)


def test_bert_adam_matches_manual_calculation():
    weight = torch.ones(1, dtype=torch.float64)
    optimizer = make_bert_adam(weight)
    optimizer.step()  # at a learning rate of 0
    optimizer.step()  # at 0.1
    assert weight.item() == pytest.approx(1 - 0.1 * (0.19 / (0.001999**0.5 + 1e-6) + 0.01))


@pytest.mark.parametrize("step_count", [0, 1, 7])
@pytest.mark.parametrize("is_format_3", [False, True])
def test_bert_adam_resumes_its_schedule_exactly(step_count, is_format_3):
    weight = torch.ones(1, dtype=torch.float64)
    optimizer = make_bert_adam(weight)
    for _ in range(step_count):
        optimizer.step()
    state_dict = copy.deepcopy(optimizer.state_dict())
    if is_format_3:  # which stored the peak learning rate
        state_dict["param_groups"] = [{"lr": 0.2, "steps": 20, "taken": step_count, "params": [0]}]
    resumed_weight = weight.clone()
    resumed_optimizer = make_bert_adam(resumed_weight)
    resumed_optimizer.load_state_dict(state_dict)
    for _ in range(step_count, 20):
        optimizer.step()
        resumed_optimizer.step()
        assert torch.equal(resumed_weight, weight)
    assert resumed_optimizer.param_groups[0]["lr"] == 0


def test_vilbert_optimizer_decays_matrices_and_scales_classifier_rate(transformers):
    from backbones.vilbert import ViLBERT

    network = ViLBERT(0, 3, 6, BERT_CONFIG)
    optimizer = ViLBERT.optimizer(network, learning_rate=0.1, total_steps=10)
    parameters = [network.boxes.weight, network.boxes.bias, network.classifier[1][0].weight]
    for parameter in parameters:
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    for _ in range(10):  # one step at a learning rate of 0, and nine at the peak
        optimizer.step()
    values = [parameter.max().item() for parameter in parameters]
    assert values == pytest.approx([0.999**9, 1, 0.9975**9], rel=1e-5)


def test_changed_pretrained_weights_or_boxes_invalidate_run(
    raw_directory, transformers, bert_directory, capsys
):
    def list_changed_inputs():
        capsys.readouterr()
        run_command("data", "tiny", "--from", raw_directory)
        flags = [*SHORT_RUN_FLAGS, "--backbone", "lxmert", "--pretrained", bert_directory]
        run_command("updn", *flags, "--out", "out")
        return capsys.readouterr().err.split(" changed, so ")[:-1]

    assert list_changed_inputs() == []
    assert list_changed_inputs() == []
    save_pretrained(transformers.BertModel(transformers.BertConfig(**BERT_CONFIG)), bert_directory)
    assert list_changed_inputs() == ["the --pretrained weights"]
    with h5py.File(raw_directory / "features.h5", "r+") as file:
        file["boxes"][...] /= 2
    assert list_changed_inputs() == ["the boxes"]
