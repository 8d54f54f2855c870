"""Each fast layer against the plain PyTorch layer, gradients included."""

import copy
import gc
import weakref

import pytest
import torch
from conftest import copy_accelerated, disable_dropout, make_random_batch
from torch import nn
from torch.testing import assert_close

import tds
import updn
from common.fast import (
    accelerate,
    activation_cache,
    clear_cache,
    linear,
    linear_functions,
    matmul,
    prefix_gru,
    share_passes,
)


def build_network():
    return updn.UpDn(9, 7, 6, 8, 5).double()


def assert_same_outputs_and_gradients(actual, expected, inputs, grad_output=None):
    if grad_output is None:
        grad_output = torch.randn_like(actual)
    assert_close(actual, expected)
    actual_gradients = torch.autograd.grad(actual, inputs, grad_output)
    expected_gradients = torch.autograd.grad(expected, inputs, grad_output)
    assert_close(actual_gradients, expected_gradients)


def use_gpu_code_path(monkeypatch):
    monkeypatch.setattr(linear, "is_cpu_without_autocast", lambda x: False)


def record_calls(layer, method_name):
    """Return a list that receives the arguments of each call to the method."""
    calls = []
    method = getattr(layer, method_name)

    def record_call(*args):
        calls.append(args)
        return method(*args)

    setattr(layer, method_name, record_call)
    return calls


@pytest.fixture
def cache_tiny_layers(monkeypatch):
    monkeypatch.setattr(linear, "IMAGE_MATCHING_MIN_DIM", 1)
    monkeypatch.setattr(linear, "CACHING_MIN_MACS", 0)


@pytest.mark.parametrize("batch_size", [1, 2, 50])
@pytest.mark.parametrize("padding_side", ["left", "right"])
@pytest.mark.parametrize("output_index", [0, 1], ids=["all states", "last state"])
@pytest.mark.parametrize("min_hidden_size", [1, 99])
def test_prefix_gru_matches_plain_gru(
    monkeypatch, batch_size, padding_side, output_index, min_hidden_size
):
    embedding = updn.make_embedding(9, 5).double()
    gru = nn.GRU(5, 4, batch_first=True).double()
    _, q, _ = make_random_batch(batch_size)
    if padding_side == "right":
        q = q.flip(1)
    expected = gru(embedding(q))[output_index]
    monkeypatch.setattr(prefix_gru, "ONEDNN_MIN_HIDDEN_SIZE", min_hidden_size)
    monkeypatch.setattr(nn.GRU, "forward", None)
    actual = accelerate(gru)(accelerate(embedding)(q))[output_index]
    assert_same_outputs_and_gradients(actual, expected, [embedding.weight, *gru.parameters()])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("num_layers", [1, 2])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_every_gru_configuration_matches_plain_gru(bias, num_layers, bidirectional, batch_first):
    gru = nn.GRU(5, 4, num_layers, bias, batch_first, bidirectional=bidirectional)
    plain = nn.Sequential(updn.make_embedding(9, 5), gru)
    _, q, _ = make_random_batch(3)
    assert_close(copy_accelerated(plain)(q), plain(q))


def scale_through_data(vectors):
    vectors.data.mul_(2)
    return vectors


def retain_gradient(vectors):
    vectors.retain_grad()
    return vectors


@pytest.mark.parametrize(
    "edit",
    [lambda x: x.mul_(2), lambda x: x + 1, scale_through_data, torch.detach, retain_gradient],
)
def test_gru_uses_modified_or_observed_word_vectors(edit):
    plain = build_network()
    _, q, _ = make_random_batch(9)
    results = []
    for network in (copy_accelerated(plain), plain):
        vectors = edit(network.embedding(q))
        _, last_state = network.gru(vectors)
        last_state.sum().backward()
        vectors_gradient = vectors.grad if vectors.retains_grad else None
        results.append([last_state, network.embedding.weight.grad, vectors_gradient])
    assert_close(*results)


def test_gru_accepts_bfloat16_input_under_autocast():
    gru = accelerate(nn.GRU(5, 4, batch_first=True))
    with torch.autocast("cpu", torch.bfloat16):
        _, last_state = gru(nn.Linear(5, 5)(torch.rand(2, 3, 5)))
    assert last_state.shape == (1, 2, 4)
    assert last_state.dtype == torch.float32


@pytest.mark.parametrize("shape", [(), (1,), (5,), (2, 3), (200,), (50, 4)])
@pytest.mark.parametrize(
    "make_layer",
    [updn.make_weight_norm_linear, nn.Linear, lambda *sizes: nn.Linear(*sizes, bias=False)],
)
@pytest.mark.parametrize("code_path", ["small", "large", "skipped rows", "gpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_linear_matches_plain_linear(monkeypatch, shape, make_layer, code_path, dtype):
    if code_path != "small":
        monkeypatch.setattr(matmul, "ONEDNN_MIN_MACS", 1)
        monkeypatch.setattr(matmul, "ONEDNN_MIN_DIM", 1)
        monkeypatch.setattr(linear_functions, "ROW_SKIPPING_MIN_MACS", 1)
    if code_path == "gpu":
        use_gpu_code_path(monkeypatch)
    layer = make_layer(3, 6).to(dtype)
    x = torch.randn(*shape, 3, dtype=dtype, requires_grad=True)
    if make_layer is updn.make_weight_norm_linear:
        layer.parametrizations.weight.original0.data *= -2
    expected = layer(x).relu()
    grad_output = torch.randn_like(expected)
    if code_path == "skipped rows":
        grad_output[1::2] = 0
    assert isinstance(accelerate(layer), linear.FastLinear)
    actual = layer(x).relu_()
    assert_same_outputs_and_gradients(actual, expected, [x, *layer.parameters()], grad_output)


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_linear_supports_noncontiguous_parameters(monkeypatch, name):
    monkeypatch.setattr(matmul, "ONEDNN_MIN_MACS", 1)
    layer = nn.Linear(16, 32)
    strided_values = torch.randn(*getattr(layer, name).shape, 2)[..., 0]
    setattr(layer, name, nn.Parameter(strided_values))
    x = torch.randn(20, 16, requires_grad=True)
    expected = layer(x)
    assert_same_outputs_and_gradients(accelerate(layer)(x), expected, [x, *layer.parameters()])


def test_dropout_matches_rate_and_follows_seed():
    layer = accelerate(nn.Dropout(0.2))
    ones = torch.ones(1001, 999)
    first = layer(ones)
    second = layer(ones)
    assert first.unique().tolist() == [0, 1.25]
    assert (first == 0).float().mean() == pytest.approx(0.2, abs=0.002)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.04, abs=0.002)
    x = (1 + torch.rand(1001, 999)).T.requires_grad_()
    dropped = layer(x)
    assert_same_outputs_and_gradients(dropped, x * 1.25 * (dropped != 0), [x])
    torch.manual_seed(0)
    assert torch.equal(layer(ones), first)
    assert torch.equal(layer.eval()(ones), ones)


def test_accelerate_preserves_state_dict_and_logits():
    plain = build_network().eval()
    accelerated = copy_accelerated(plain)
    v, q, _ = make_random_batch(9)
    assert type(accelerated.gru) is not type(plain.gru)
    assert accelerated.state_dict().keys() == plain.state_dict().keys()
    assert_close(accelerated(v, q), plain(v, q))


def test_vqa_plain_disables_swaps(monkeypatch):
    monkeypatch.setenv("VQA_PLAIN", "1")
    assert type(accelerate(build_network()).gru) is nn.GRU


@pytest.mark.parametrize("code_path", ["cpu", "gpu"])
def test_linear_supports_second_derivative(monkeypatch, code_path):
    if code_path == "gpu":
        use_gpu_code_path(monkeypatch)
    plain = build_network().eval()
    v, q, a = make_random_batch(9)
    gradients = []
    for network in (copy_accelerated(plain), plain):
        loss = updn.compute_bce_loss(network(v.requires_grad_(), q), a)
        (grad_v,) = torch.autograd.grad(loss, v, create_graph=True)
        penalty = 1e5 * grad_v.square().sum()
        gradients.append(torch.autograd.grad(penalty, list(network.parameters())))
    assert_close(*gradients)


def test_duplicate_images_are_transformed_once_in_eval_mode(cache_tiny_layers):
    plain = build_network().eval()
    network = copy_accelerated(plain)
    calls = record_calls(network.key[0], "transform")
    v, q, _ = make_random_batch(9)
    v = v[torch.arange(9) % 4]
    assert_close(network(v, q), plain(v, q))
    assert [len(images) for (images,) in calls] == [4]


def scale_weights_through_data(network, v, q):
    for weight in network.parameters():
        weight.data *= 1.1


def run_fused_step(network, v, q):
    updn.update_parameters(network(v, q).square().sum(), tds.sgd(network.parameters(), 0.1))


def zero_regions_through_data(network, v, q):
    v.data[:, :2] = 0


def reorder_and_change_one_value(network, v, q):
    v = v.flip(0)
    v[4, 3, 2] = 9
    return v, q


ACTIONS_BETWEEN_PASSES = [  # each returns the second pass's input, or None for the same input
    lambda network, v, q: None,
    lambda network, v, q: (v.roll(1, 0), q),
    lambda network, v, q: (v[torch.arange(9) // 2], q.flip(0)),
    lambda network, v, q: (v + 1, q),
    lambda network, v, q: (v[:, :2], q),
    lambda network, v, q: (v.mul_(2), q.clamp_(max=3)),
    lambda network, v, q: network(v, q).sum().backward(),
    zero_regions_through_data,
    scale_weights_through_data,
    run_fused_step,
    reorder_and_change_one_value,
]


@pytest.mark.parametrize("action", ACTIONS_BETWEEN_PASSES)
@pytest.mark.parametrize("code_path", ["cpu", "gpu"])
def test_cached_outputs_are_never_stale(monkeypatch, cache_tiny_layers, action, code_path):
    if code_path == "gpu":
        use_gpu_code_path(monkeypatch)
    plain = disable_dropout(build_network())
    batch = make_random_batch(9)
    results = []
    for network in (copy_accelerated(plain), plain):
        share_passes(network)
        v, q, _ = copy.deepcopy(batch)
        first_logits = tds.predict_logits(network, v, q)
        second_input = action(network, v, q) or (v, q)
        second_logits = network.train()(*second_input)
        gradients = torch.autograd.grad(second_logits.sum(), list(network.parameters()))
        results.append([first_logits, second_logits, gradients])
    assert_close(*results)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_copy", [False, True])
def test_fused_step_invalidates_cache(monkeypatch, cache_tiny_layers, device, is_copy):
    """As on a GPU, the cache reads no values, and no backward pass follows the cached one."""
    use_gpu_code_path(monkeypatch)
    monkeypatch.setattr(
        activation_cache, "get_tensor_state", lambda x: (x._version, x.requires_grad, None)
    )
    plain = build_network().to(device)
    v, q, _ = (x.to(device) for x in make_random_batch(9))
    logits = []
    for network in (copy_accelerated(plain), plain):
        share_passes(network)
        if is_copy:
            network = copy.deepcopy(network).to(device)
        optimizer = torch.optim.SGD(network.parameters(), 0.1, fused=True)
        for weight in network.parameters():
            weight.grad = torch.ones_like(weight)
        tds.predict_logits(network, v, q)
        optimizer.step()
        logits.append(tds.predict_logits(network, v, q))
    assert_close(*logits)


def test_tds_step_encodes_images_and_questions_once(cache_tiny_layers):
    network = accelerate(build_network())
    image_calls = record_calls(network.key[0], "transform")
    question_calls = record_calls(network.gru, "_encode_tokens")
    v, q, _ = make_random_batch(9)
    share_passes(network)
    tds.step(network, tds.sgd(network.parameters(), 0.1), v, q, alpha=1)
    assert len(image_calls) == 1
    assert len(question_calls) == 1


def test_each_network_has_its_own_cache(cache_tiny_layers):
    network = accelerate(build_network())
    v, q, _ = make_random_batch(9)
    share_passes(network)
    tds.predict_logits(network, v, q)
    network_copy = copy.deepcopy(network)
    calls = record_calls(network.key[0], "transform")
    network_copy(v, q).sum().backward()
    clear_cache(network_copy)
    tds.predict_logits(network, v, q)
    assert not calls
    clear_cache(network)
    tds.predict_logits(network, v, q)
    assert len(calls) == 1


def test_cached_batch_is_freed_with_its_network(cache_tiny_layers):
    network = accelerate(build_network())
    v, q, _ = make_random_batch(9)
    share_passes(network)
    tds.predict_logits(network, v, q)
    reference = weakref.ref(v)
    del network, v
    gc.collect()
    assert reference() is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_layer_with_pre_hook_is_not_cached(monkeypatch, cache_tiny_layers):
    monkeypatch.setattr(
        updn, "make_weight_norm_linear", lambda *sizes: nn.utils.weight_norm(nn.Linear(*sizes))
    )
    network = accelerate(build_network())
    v, q, _ = make_random_batch(9)
    share_passes(network)
    tds.predict_logits(network, v, q)
    network(v, q).sum().backward()
    assert network.key[0].weight_v.grad.any()


def test_cache_registers_no_hook_on_parameters(monkeypatch):
    use_gpu_code_path(monkeypatch)
    network = accelerate(build_network())
    v, q, _ = make_random_batch(9)
    share_passes(network)
    tds.step(network, tds.sgd(network.parameters(), 0.1), v, q, alpha=1)
    assert not any(weight._backward_hooks for weight in network.parameters())
