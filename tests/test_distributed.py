"""Training under torchrun, with gloo on the CPU."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from conftest import REPO, TINY_FLAGS, are_state_dicts_equal, load_weights, make_random_batch
from torch.testing import assert_close

import updn
from common.runtime.distributed import DistributedContext

WORKER = REPO / "tests" / "distributed_worker.py"


@pytest.fixture
def second_of_two_processes(monkeypatch):
    """The environment that torchrun gives to rank 1."""
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)


def test_backward_pass_makes_one_all_reduce(second_of_two_processes, monkeypatch):
    sent_tensors = []
    monkeypatch.setattr(dist, "all_reduce", sent_tensors.append)
    network = updn.UpDn(9, 7, 6, 8, 5).double()
    DistributedContext().average_gradients(network)
    updn.step(network, updn.adamax(network.parameters(), 0.1), *make_random_batch(4))
    parameter_count = sum(map(torch.numel, network.parameters()))
    assert [len(tensor) for tensor in sent_tensors] == [parameter_count]


@pytest.mark.parametrize(("device", "is_destroyed"), [("cuda", False), ("cpu", True)])
def test_error_destroys_process_group_only_with_gloo(
    second_of_two_processes, monkeypatch, device, is_destroyed
):
    monkeypatch.setattr(dist, "init_process_group", Mock())
    monkeypatch.setattr(dist, "destroy_process_group", Mock())
    process_group = DistributedContext().join_process_group(torch.device(device))
    with pytest.raises(ZeroDivisionError), process_group:
        raise ZeroDivisionError
    assert dist.init_process_group.call_count == 1
    assert dist.destroy_process_group.call_count == int(is_destroyed)


@pytest.mark.parametrize(
    ("device", "expected"), [(None, "cuda:1"), ("cuda", "cuda:1"), ("cpu", "cpu")]
)
def test_each_process_gets_its_own_gpu(second_of_two_processes, monkeypatch, device, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert DistributedContext().get_device_name(device) == expected


def test_gpu_index_is_rejected_under_torchrun(second_of_two_processes, get_command_error):
    assert "CUDA_VISIBLE_DEVICES" in get_command_error("updn", "--device", "cuda:1")


def run_torchrun(*arguments):
    """Run two processes that communicate over loopback, and return their stdout."""
    interfaces = {"lo", "lo0"}.intersection(name for _, name in socket.if_nameindex())
    if not interfaces:
        pytest.skip("needs a named loopback interface, which Windows lacks")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(REPO), str(REPO / "tests")]),
        "GLOO_SOCKET_IFNAME": interfaces.pop(),
    }
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += map(str, arguments)
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_gradients_are_averaged_by_shard_size():
    run_torchrun(WORKER, "gradients")
    for batch_size, first_fraction in [(8, 0.5), (5, 0.6), (1, 1.0)]:
        first, second = (torch.load(f"{batch_size}-{rank}.pt") for rank in (0, 1))
        for index, averaged in enumerate(first["averaged"]):
            assert averaged
            assert are_state_dicts_equal(averaged, second["averaged"][index])
            for name, gradient in averaged.items():
                expected = first_fraction * first["local"][index][name]
                expected += (1 - first_fraction) * second["local"][index][name]
                assert_close(gradient, expected)
        assert not torch.equal(first["running_mean"], second["running_mean"])


def test_torchrun_has_one_writer_and_resumes(tiny_dataset):
    arguments = [*TINY_FLAGS, "--epochs", 3, "--device", "cpu"]
    run_torchrun(WORKER, "interrupt", *arguments, "--out", "resumed", "--reuse")
    assert not Path("resumed/model.pt").exists()
    stdout = run_torchrun(REPO / "genb.py", *arguments, "--out", "resumed")
    assert stdout.count("resuming after epoch 1") == 1
    assert stdout.count("saved in") == 1
    run_torchrun(REPO / "genb.py", *arguments, "--out", "uninterrupted")
    assert are_state_dicts_equal(load_weights("resumed"), load_weights("uninterrupted"))
