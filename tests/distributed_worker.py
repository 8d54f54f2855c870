"""The programs that test_distributed.py starts under torchrun."""

import sys
from pathlib import Path

import numpy as np
import torch
from conftest import make_random_batch, record_gradients
from test_genb import build_genb_networks

import genb
from common.fast import matmul
from common.runtime.distributed import DistributedContext
from common.train import TrainingJob


def compute_gradients(distributed, batch_size, all_reduce):
    """Run a GenB step on this process's shard, with no clipping and no update."""
    torch.manual_seed(batch_size)
    networks = build_genb_networks()
    batch = make_random_batch(batch_size)
    indices, distributed.batch_fraction = distributed.shard_batch(np.arange(batch_size))
    optimizers = [torch.optim.SGD(network.parameters(), 0) for network in networks]
    gradients = list(map(record_gradients, networks, optimizers))
    if all_reduce:
        for network in networks:
            distributed.average_gradients(network)
    torch.manual_seed(distributed.rank)
    genb.step(networks, optimizers, *(tensor[indices] for tensor in batch), genb.Recipe(clip=1e9))
    return gradients, networks[1].generator[1].running_mean


def save_gradients():
    distributed = DistributedContext()
    matmul.ONEDNN_MIN_MACS = 1
    matmul.ONEDNN_MIN_DIM = 3  # so that shards of 3 and 2 take different code paths
    with distributed.join_process_group(torch.device("cpu")):
        for batch_size in (8, 5, 1):
            local, _ = compute_gradients(distributed, batch_size, all_reduce=False)
            averaged, running_mean = compute_gradients(distributed, batch_size, all_reduce=True)
            results = {"local": local, "averaged": averaged, "running_mean": running_mean}
            torch.save(results, f"{batch_size}-{distributed.rank}.pt")
    thread_names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not any("gloo" in name for name in thread_names)  # they can abort the process at exit


def train_until_second_epoch():
    load_epoch = TrainingJob.batches
    TrainingJob.batches = lambda job, epoch: load_epoch(job, epoch) if epoch == 1 else sys.exit()
    genb.run(sys.argv[1:])


if __name__ == "__main__":
    {"gradients": save_gradients, "interrupt": train_until_second_epoch}[sys.argv.pop(1)]()
