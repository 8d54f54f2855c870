"""The code paths of a GPU. Most tests run on any machine; `pytest -m gpu` runs the others."""

import itertools
import json
import math
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import (
    TINY_FLAGS,
    are_state_dicts_equal,
    compute_accuracy,
    load_weights,
    make_random_batch,
    make_tiny_features,
    read_json,
    run_command,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import data
import genb
import tds
import updn
from common import checkpoint
from common.datasets import data_loader
from common.datasets.data_loader import FeatureLoader, load_batches
from common.datasets.dataset import load_dataset
from common.fast import accelerate, share_passes
from common.runtime import metric_logger
from common.runtime.device import select_device
from common.runtime.metric_logger import MetricLogger

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class HostSyncCounter(TorchDispatchMode):
    """Counts the host's reads of a value on the device, and returns 1 for each."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.bmm.default:
            assert args[0].shape[2] > 1, "on CUDA, a batched outer product needs a C compiler"
        if operation is torch.ops.aten._local_scalar_dense.default:
            if args[0].is_cpu:  # Adamax counts its steps on the host
                return 1.0
            self.count += 1
            return True
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("backbone", ["updn", "san", "ban"])
@pytest.mark.parametrize(
    ("method", "batch_size", "expected_sync_count"),
    [("updn", 3, 0), ("genb", 3, 0), ("tds", 3, 1), ("tds", 1, 1)],
)
def test_step_stays_on_its_device(backbone, method, batch_size, expected_sync_count):
    """Fake tensors raise on mixed devices, and on shapes that depend on their values."""
    architecture = {"backbone": backbone, "width": 6, "hidden": 8, "embed": 5}
    with FakeTensorMode(allow_non_fake_inputs=True):
        with torch.device("meta"):
            target = accelerate(checkpoint.build_network(architecture, 9, 7))
            bias_network = accelerate(checkpoint.build_network(architecture, 9, 7))
            networks = [target, genb.BiasModel(bias_network, 8, 6, True), genb.discriminator(7, 8)]
            v = torch.rand(batch_size, 4, 6)
            q = torch.zeros(batch_size, 2, dtype=torch.long)
            a = torch.rand(batch_size, 7)
        optimizers = [torch.optim.SGD(network.parameters(), 0.1, 0.9) for network in networks]
        with HostSyncCounter() as counter:
            if method == "tds":
                share_passes(target)
                _, losses = tds.step(target, optimizers[0], v, q)
            elif method == "genb":
                losses = genb.step(networks, optimizers, v, q, a)
            else:
                losses = updn.step(target, optimizers[0], v, q, a)
    assert counter.count == expected_sync_count
    assert {loss.device.type for loss in losses.values()} == {"meta"}


def test_cpu_and_gpu_pooling_agree():
    class NonCpuTensor(torch.Tensor):
        is_cpu = False

    attention = torch.rand(3, 4)
    v = torch.rand(3, 4, 5)
    gpu_result = updn.pool_regions(attention, v.as_subclass(NonCpuTensor))
    assert_close(torch.Tensor(gpu_result), updn.pool_regions(attention, v))


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_losses_are_float32_and_close_to_full_precision(device):
    genb_losses = {}
    for precision in ("float32", "bfloat16"):
        torch.manual_seed(0)
        target = updn.UpDn(9, 7, 6, 16, 5)
        bias_model = genb.BiasModel(updn.UpDn(9, 7, 6, 16, 5), 16, 6)
        networks = [target, bias_model, genb.discriminator(7, 16)]
        optimizers = [torch.optim.Adamax(accelerate(n).to(device).parameters()) for n in networks]
        v, q, a = (tensor.to(device) for tensor in make_random_batch(512, dtype=torch.float32))
        device_config = select_device(device, precision)
        with device_config.autocast():
            assert target.key(v).dtype == device_config.dtype
            v = v.to(device_config.dtype)
            genb_losses[precision] = genb.step(networks, optimizers, v, q, a)
            logits, tds_losses = tds.step(target, tds.sgd(target.parameters(), 0.01), v, q, 1)
        outputs = [logits, *tds_losses.values(), *genb_losses[precision].values()]
        assert {output.dtype for output in outputs} == {torch.float32}
    assert_close(genb_losses["float32"], genb_losses["bfloat16"], rtol=0.05, atol=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["preloaded", "threaded", "direct"])
def test_loading_modes_give_equal_batches(shared_directory, monkeypatch, device, mode):
    monkeypatch.setattr(data_loader, "MIN_THREADED_BATCH_BYTES", 10**9 if mode == "direct" else 0)
    store = load_dataset("tiny", shared_directory / "data").features
    loader = FeatureLoader(store, select_device(device, "float32"), scale=2)
    image_indices = np.arange(1, 40, 2)
    if mode == "preloaded":
        loader.preload(image_indices)
    examples = data.Examples(loader, image_indices, image_indices[:, None])
    batch_indices = data.make_batch_indices(20, 3, 0)
    expected_features = 2 * torch.from_numpy(make_tiny_features()).half().float()
    for batch, indices in zip(load_batches(examples, batch_indices), batch_indices, strict=True):
        assert_close(batch.v.cpu(), expected_features[image_indices[indices]], rtol=0, atol=0)
        assert batch.q[:, 0].tolist() == image_indices[indices].tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backbone", ["updn", "san", "ban"])
def test_commands_run_in_bfloat16(tiny_dataset, device, backbone):
    device_flags = ["--device", device, "--precision", "bfloat16"]
    run_command("genb", *TINY_FLAGS, *device_flags, "--backbone", backbone, "--out", "source")
    run_command("tds", "--ckpt", "source", *device_flags, "--bs", 8, "--alpha", 1, "--out", "out")
    assert {weight.dtype for weight in load_weights("out").values()} == {torch.float32}
    assert read_json("out/metrics.json")["device"].startswith(device)
    assert not are_state_dicts_equal(load_weights("source"), load_weights("out"))


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["rubi", "lmh", "gge", "genb_variants"])
def test_training_baseline_has_similar_loss_on_cuda_and_cpu(tiny_dataset, method):
    first_losses = []
    for device in ("cuda", "cpu"):
        arguments = [*TINY_FLAGS, "--hidden", 32, "--device", device, "--out", device]
        run_command(f"baselines.{method}", *arguments)
        first_line = json.loads(Path(device, "log.jsonl").read_text().splitlines()[0])
        _epoch, first_loss, *_ = first_line.values()
        first_losses.append(first_loss)
    assert_close(*first_losses, rtol=0.2, atol=0)  # dropout and rounding differ


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["tent", "eta", "tpt", "cotta", "lame", "prior"])
def test_adaptation_baseline_runs_on_cuda(ckpt, method):
    arguments = ["--ckpt", ckpt, "--bs", 16, "--device", "cuda", "--out", "out"]
    run_command(f"baselines.{method}", *arguments)
    assert compute_accuracy("out") > 0.85


def test_deterministic_flag_applies_only_during_the_run(ckpt):
    modes = set()

    def record_mode(*_):
        modes.add(torch.are_deterministic_algorithms_enabled())

    with register_module_forward_hook(record_mode):
        run_command("updn", *TINY_FLAGS, "--deterministic")
    assert modes == {True}
    modes.clear()
    with register_optimizer_step_post_hook(record_mode):
        run_command("tds", "--ckpt", ckpt, "--bs", 64, "--alpha", 1, "--deterministic")
    assert modes == {True}
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.gpu
@pytest.mark.parametrize("graph_flags", [[], ["--cuda-graph"]])
def test_deterministic_runs_are_bit_identical(tiny_dataset, graph_flags):
    for name in ("first", "second"):
        run_command("genb", *TINY_FLAGS, "--deterministic", *graph_flags, "--out", name)
        tds_flags = ["--bs", 8, "--alpha", 1, "--deterministic"]
        run_command("tds", "--ckpt", name, *tds_flags, "--out", f"{name}_tds")
    assert are_state_dicts_equal(load_weights("first_tds"), load_weights("second_tds"))


def test_out_of_memory_error_resumes_without_preloading(tiny_dataset, monkeypatch, capsys):
    run_command("updn", *TINY_FLAGS, "--out", "uninterrupted")
    step_numbers = itertools.count(1)
    run_step = updn.step
    reserved_sizes = []

    def fail_ninth_step(*args):
        if next(step_numbers) == 9:
            raise torch.OutOfMemoryError
        return run_step(*args)

    def record_reserved_size(loader, image_ids):
        reserved_sizes.append(loader.device_config.reserved_bytes)

    monkeypatch.setattr(updn, "step", fail_ninth_step)
    monkeypatch.setattr(FeatureLoader, "preload_if_memory_allows", record_reserved_size)
    run_command("updn", *TINY_FLAGS, "--out", "out")
    assert reserved_sizes == [6 * 2**30, math.inf]
    assert "resuming after epoch 1" in capsys.readouterr().out
    assert are_state_dicts_equal(load_weights("out"), load_weights("uninterrupted"))


def test_only_required_images_are_preloaded(ckpt, monkeypatch):
    preload = Mock()
    monkeypatch.setattr(FeatureLoader, "preload_if_memory_allows", preload)
    for _ in range(2):  # the second command reuses the first one's run
        run_command("tds", "--ckpt", ckpt, "--bs", 64)
    assert [len(call.args[0]) for call in preload.call_args_list] == [65 + 20]  # test and held-out


def test_gpu_without_kernels_is_reported(tiny_dataset, monkeypatch, get_command_error):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    error = RuntimeError("CUDA error: no kernel image is available\nsecond line")
    monkeypatch.setattr(torch, "ones", Mock(side_effect=error))
    message = get_command_error("updn", *TINY_FLAGS, "--device", "cuda")
    assert "kernels for sm_75, sm_80" in message
    assert message.endswith("or use --device cpu")
    device_config = select_device(None, None)
    assert device_config.device.type == "cpu"
    assert "no kernel image" in device_config.cpu_fallback_reason


def test_long_cpu_run_prints_one_forecast(monkeypatch, capsys):
    clock = SimpleNamespace(perf_counter=Mock(return_value=0))
    monkeypatch.setattr(metric_logger, "time", clock)
    logger = MetricLogger(6000, torch.device("cpu"))
    for _ in logger.track_progress(range(5), "", 5):
        logger.add({"loss": torch.zeros(())}, 1)
        clock.perf_counter.return_value += 6
    assert capsys.readouterr().err.count("will take 10.0 hours") == 1


@pytest.fixture
def mock_gpu(monkeypatch):
    """Lets `select_device` choose a GPU of compute capability 9.0."""
    monkeypatch.setattr(torch.backends.python_native.triton, "enabled", True)
    monkeypatch.setattr("common.runtime.device._get_cuda_error", lambda index: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))


@pytest.mark.parametrize(("capability", "dtype"), [(7, torch.float32), (9, torch.bfloat16)])
def test_cuda_setup_chooses_precision_and_disables_triton(mock_gpu, monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (capability, 0))
    assert select_device(None, None).dtype == dtype
    assert not torch.backends.python_native.triton.enabled


@pytest.mark.filterwarnings("ignore:.*Disabling autocast")
def test_tf32_follows_the_active_config_and_not_the_latest_selection(mock_gpu):
    float32_config = select_device("cuda", "float32")
    bfloat16_config = select_device("cuda", None)
    with float32_config.autocast():
        assert not torch.backends.cudnn.allow_tf32
        with bfloat16_config.autocast():
            assert torch.backends.cudnn.allow_tf32
        assert not torch.backends.cudnn.allow_tf32
