"""GraphedStep's decisions, with real steps. On a CPU, `EmulatedGraph` replaces the CUDA graph."""

import copy
import importlib
from functools import partial
from pathlib import Path

import pytest
import torch
from conftest import TINY_FLAGS, are_state_dicts_equal, load_weights, make_random_batch, run_command
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import genb
import updn
from common import flags, train
from common.fast import accelerate
from common.runtime import cuda_graph
from common.runtime.cuda_graph import WARMUP_STEPS, GraphedStep
from common.runtime.device import select_device

pytestmark = pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")

STEP_COUNT = WARMUP_STEPS + 5  # the warm-up, the capture and four replays


class EmulatedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the same tensors with the same scalars."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.original_storages = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, torch.Tensor):
                storage = leaf.untyped_storage()
                self.original_storages.setdefault(storage, storage.clone())
        result = operation(*args, **(kwargs or {}))
        changes_only_metadata = operation.is_view or torch.Tag.inplace_view in operation.tags
        if operation.namespace == "aten" and not changes_only_metadata:
            # Aliases keep their shapes if a later operation is, for example, transpose_.
            call = (args, kwargs or {}, tree_leaves(result))
            args, kwargs, outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, call)
            self.calls.append((partial(operation, *args, **kwargs), outputs))
        return result

    @torch.no_grad()
    def replay(self):
        for call, static_outputs in self.calls:
            for static, output in zip(static_outputs, tree_leaves(call())):
                if static is not None:
                    static.copy_(output)


def capture_emulated_graph(function):
    random_state = torch.get_rng_state()
    with EmulatedGraph() as graph:
        losses = function()
    for storage, original in graph.original_storages.items():  # a capture runs nothing
        storage.copy_(original)
    torch.set_rng_state(random_state)
    return graph.replay, losses


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(cuda_graph, "capture_graph", capture_emulated_graph)
        adamax = importlib.import_module("torch.optim.adamax")
        monkeypatch.setattr(adamax, "_get_capturable_supported_devices", lambda **_: ["cpu"])
    return select_device(request.param, "float32").device


class Trainer:
    """UpDn with Adamax. `transform_loss` lets a test edit the step."""

    def __init__(self, device, use_graph, transform_loss=lambda trainer, loss: loss):
        torch.manual_seed(0)
        self.device = device
        self.network = updn.UpDn(9, 7, 6, 8, 5).to(device)
        # Both sides are capturable, since that changes Adamax's rounding.
        self.optimizer = torch.optim.Adamax(self.network.parameters(), capturable=not use_graph)
        self.transform_loss = transform_loss
        self.loss_weight = 1.0
        self.step_index = 0
        self.losses = []
        self.step = self.run_step
        if use_graph:
            self.step = GraphedStep(self.run_step, [self.network], [self.optimizer])

    def run_step(self, v, q, a, clip=0.25, weight=None):
        weight = self.loss_weight if weight is None else weight
        loss = weight * updn.compute_bce_loss(self.network.train()(v, q), a)
        loss = self.transform_loss(self, loss)
        updn.update_parameters(loss, self.optimizer, clip)
        return {"bce": loss}

    def train(self, step_count, batch_size=4, **step_options):
        torch.manual_seed(self.step_index)  # as at the start of an epoch
        for _ in range(step_count):
            batch = make_random_batch(batch_size, dtype=torch.float32)
            losses = self.step(*(tensor.to(self.device) for tensor in batch), **step_options)
            self.losses.append(losses["bce"].detach())
            self.step_index += 1


def train_with_and_without_graph(device, schedule, **options):
    """Assert that the graph changes neither losses nor weights, and return the GraphedStep."""
    trainers = []
    for use_graph in (True, False):
        trainers.append(Trainer(device, use_graph, **options))
        schedule(trainers[-1])
    graphed, eager = trainers
    assert_close(graphed.losses, eager.losses)
    assert_close(graphed.network.state_dict(), eager.network.state_dict())
    return graphed.step


def train_past_capture(trainer):
    trainer.train(STEP_COUNT)


def start_epoch(trainer):
    if isinstance(trainer.step, GraphedStep):
        trainer.step.request_trace()


def test_replays_match_eager_steps_across_epochs_and_batch_shapes(device, capsys):
    def schedule(trainer):
        trainer.train(STEP_COUNT)
        trainer.train(1, batch_size=3)
        start_epoch(trainer)
        trainer.train(3)

    step = train_with_and_without_graph(device, schedule)
    assert step.fallback_reason is None
    assert step.replay_count == 4 + 2
    assert not capsys.readouterr().err


def test_loss_weight_scheduled_by_step_prevents_capture(device, capsys):
    def scale_loss(trainer, loss):
        return loss * 0.5**trainer.step_index

    step = train_with_and_without_graph(device, train_past_capture, transform_loss=scale_loss)
    assert step.replay_count == 0
    assert capsys.readouterr().err == (
        "--cuda-graph: an argument of aten.mul.Tensor changed from 0.5 to 0.25; "
        "continuing without a graph\n"
    )


def test_loss_weight_scheduled_by_epoch_discards_graph(device):
    def schedule(trainer):
        trainer.train(STEP_COUNT)
        trainer.loss_weight = 3.0
        start_epoch(trainer)
        trainer.train(3)

    step = train_with_and_without_graph(device, schedule)
    assert step.replay_count == 4
    assert "from 1.0 to 3.0" in step.fallback_reason


def test_loss_weight_passed_as_tensor_is_replayed(device):
    def schedule(trainer):
        for index in range(STEP_COUNT):
            trainer.train(1, weight=torch.tensor(0.5**index, device=device))

    assert train_with_and_without_graph(device, schedule).replay_count == 4


def test_change_within_epoch_is_found_by_periodic_trace(device, monkeypatch):
    monkeypatch.setattr(cuda_graph, "RETRACE_INTERVAL", 6)
    trainer = Trainer(device, use_graph=True)
    trainer.train(STEP_COUNT)
    trainer.loss_weight = 3.0
    trainer.train(5)
    assert trainer.step.replay_count == 6
    assert "from 1.0 to 3.0" in trainer.step.fallback_reason


@pytest.mark.parametrize("setting", ["lr", "requires_grad", "argument"])
def test_changed_setting_is_never_replayed(device, setting):
    def schedule(trainer):
        trainer.train(STEP_COUNT, clip=0.25)
        if setting == "lr":
            trainer.optimizer.param_groups[0]["lr"] = 0.1
        if setting == "requires_grad":
            trainer.network.classifier.requires_grad_(False)
        trainer.train(2, clip=0 if setting == "argument" else 0.25)

    step = train_with_and_without_graph(device, schedule)
    assert step.replay_count == 4
    assert setting in step.fallback_reason


def rebind_moving_average(trainer, loss):
    trainer.average = 0.9 * getattr(trainer, "average", 1.0) + 0.1 * loss.detach()
    return loss / trainer.average


@pytest.mark.parametrize(
    ("transform_loss", "expected_reason"),
    [
        (lambda _, loss: loss if loss > 0 else -loss, "host in aten._local_scalar_dense"),
        (lambda _, loss: loss[None][loss[None] > 0].sum(), "host in aten.index"),
        (lambda _, loss: loss * torch.tensor(2.0, device=loss.device), "host in aten.lift_fresh"),
        (lambda trainer, loss: loss if trainer.step_index % 5 else loss.sqrt(), "ran aten.sqrt"),
        (rebind_moving_average, "changed from torch.float32[] at 0x"),
    ],
    ids=["branch", "mask", "host_data", "every_fifth_step", "rebound_tensor"],
)
def test_dynamic_step_is_not_captured(device, transform_loss, expected_reason):
    step = train_with_and_without_graph(device, train_past_capture, transform_loss=transform_loss)
    assert step.replay_count == 0
    assert expected_reason in step.fallback_reason


def test_verification_updates_state_outside_modules_once(device):
    def divide_by_total(trainer, loss):
        if trainer.step_index == 0:
            trainer.total = torch.zeros_like(loss)
        return loss / trainer.total.add_(loss.detach()).clone()

    step = train_with_and_without_graph(device, train_past_capture, transform_loss=divide_by_total)
    assert step.replay_count == 4


@pytest.mark.parametrize("failure", ["OutOfMemoryError", "different weights", "different losses"])
def test_failed_capture_or_verification_preserves_state(device, monkeypatch, failure):
    capture_graph = cuda_graph.capture_graph

    def capture_faulty_graph(function):
        if failure == "OutOfMemoryError":
            function()
            raise torch.OutOfMemoryError("CUDA out of memory\nsecond line")
        replay, losses = capture_graph(function)
        if failure == "different losses":
            return replay, {"bce": torch.zeros_like(losses["bce"])}
        return lambda: (replay(), replay()), losses

    monkeypatch.setattr(cuda_graph, "capture_graph", capture_faulty_graph)
    step = train_with_and_without_graph(device, train_past_capture)
    assert step.replay_count == 0
    assert failure in step.fallback_reason
    assert "\n" not in step.fallback_reason


@pytest.mark.gpu
def test_call_that_cuda_forbids_during_capture_preserves_state():
    def synchronize(trainer, loss):
        torch.cuda.current_stream().synchronize()  # not an operation, so no trace sees it
        return loss

    step = train_with_and_without_graph("cuda", train_past_capture, transform_loss=synchronize)
    assert "the capture failed" in step.fallback_reason


def test_saved_optimizer_state_loads_with_and_without_graph(device):
    first = Trainer(device, use_graph=True)
    first.train(STEP_COUNT)
    state = copy.deepcopy(first.optimizer.state_dict())
    assert first.optimizer.param_groups[0]["capturable"]
    for use_graph in (False, True):
        resumed = Trainer(device, use_graph)
        resumed.optimizer.load_state_dict(copy.deepcopy(state))
        resumed.train(STEP_COUNT)
        assert resumed.optimizer.param_groups[0]["capturable"] == use_graph
        assert resumed.optimizer.state_dict()["state"][0]["step"] == 2 * STEP_COUNT
    assert resumed.step.replay_count == 4


def test_genb_replays_match_eager_steps(device):
    device_config = select_device(device.type, None)
    weights = []
    for use_graph in (False, True):
        torch.manual_seed(0)
        networks = [
            updn.UpDn(9, 7, 6, 16, 5),
            genb.BiasModel(updn.UpDn(9, 7, 6, 16, 5), 16, 6),
            genb.discriminator(7, 16),
        ]
        if device.type == "cuda":  # on a CPU, the fast layers read values
            networks = [accelerate(network).to(device) for network in networks]
        optimizers = [torch.optim.Adamax(n.parameters(), capturable=True) for n in networks]
        step = GraphedStep(genb.step, networks, optimizers) if use_graph else genb.step
        with device_config.autocast():
            for _ in range(STEP_COUNT):
                v, q, a = (x.to(device) for x in make_random_batch(8, dtype=torch.float32))
                step(networks, optimizers, v.to(device_config.dtype), q, a)
        weights.append(nn.ModuleList(networks).state_dict())
    assert step.fallback_reason is None
    assert step.replay_count == 4
    assert are_state_dicts_equal(*weights)


@pytest.fixture
def graphed_steps(tiny_dataset, device, monkeypatch):
    """The GraphedSteps that commands create. On a CPU, this lets them accept --cuda-graph."""
    if device.type == "cpu":
        monkeypatch.setattr(cuda_graph, "check_support", lambda device, world_size: None)
        monkeypatch.setenv("VQA_PLAIN", "1")  # on a CPU, the fast layers read values
    instances = []

    def create_graphed_step(*args):
        instances.append(GraphedStep(*args))
        return instances[-1]

    monkeypatch.setattr(cuda_graph, "GraphedStep", create_graphed_step)
    return instances


# Each epoch has five full batches and a smaller one.
RUN_FLAGS = [*TINY_FLAGS, "--epochs", 3, "--lr", 0.001]


@pytest.mark.parametrize(
    "command",
    [
        "updn",
        "updn --backbone ban",
        "genb",
        "baselines.lmh",
        "baselines.rubi",
        "baselines.gge --variant dq-iter",
        "baselines.genb_variants --loss lmh --bias-model generated-question",
    ],
)
def test_training_command_is_captured(graphed_steps, command):
    run_command(*command.split(), *RUN_FLAGS, "--cuda-graph")
    (step,) = graphed_steps
    assert step.fallback_reason is None
    assert step.replay_count == 2 + 4  # after the capture, and after the third epoch's trace


@pytest.mark.parametrize("starts_with_graph", [False, True])
def test_run_resumes_with_the_flag_changed(graphed_steps, monkeypatch, capsys, starts_with_graph):
    arguments = [*RUN_FLAGS, "--epochs", 4, "--precision", "float32"]
    load_epoch = train.TrainingJob.batches

    def interrupt_third_epoch(job, epoch):
        if epoch == 3:
            raise ZeroDivisionError
        return load_epoch(job, epoch)

    with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):
        patches.setattr(train.TrainingJob, "batches", interrupt_third_epoch)
        run_command("updn", *arguments, *(["--cuda-graph"] if starts_with_graph else []))
    run_command("updn", *arguments, *([] if starts_with_graph else ["--cuda-graph"]))
    assert "resuming after epoch 2" in capsys.readouterr().out
    assert graphed_steps[0].replay_count == 2

    (directory,) = Path("runs").iterdir()
    run_command("updn", *arguments, "--out", "uninterrupted")
    resumed = load_weights(directory)
    expected = load_weights("uninterrupted")
    del resumed["score.bias"], expected["score.bias"]  # its gradient is only rounding error
    assert_close(resumed, expected, rtol=0, atol=1e-4)


def test_job_traces_the_first_step_of_each_epoch(graphed_steps):
    def train_with_scheduled_weight(job):
        optimizer = job.optimizer(job.target)

        def run_step(v, q, a):
            weight = 1.0 if len(job.log_lines) < 2 else 3.0
            loss = weight * updn.compute_bce_loss(job.target.train()(v, q), a)
            updn.update_parameters(loss, optimizer)
            return {"bce": loss}

        step = job.wrap_step(run_step)
        for batches in job.epochs():
            for v, q, a, _ in batches:
                job.log(step(v, q, a))

    argv = [*map(str, RUN_FLAGS), "--cuda-graph"]
    train.train("scheduled.py", flags.training(None), train_with_scheduled_weight, argv)
    assert graphed_steps[0].replay_count == 2  # all in the second epoch
    assert "from 1.0 to 3.0" in graphed_steps[0].fallback_reason


def test_method_without_wrap_step_is_reported(graphed_steps, capsys):
    def train_unwrapped(job):
        updn.train(job.target, job.optimizer(job.target), job.epochs(), log=job.log)

    argv = [*map(str, RUN_FLAGS), "--cuda-graph"]
    train.train("unwrapped.py", flags.training(None), train_unwrapped, argv)
    assert capsys.readouterr().err.count("does not call job.wrap_step") == 1


def test_flag_is_rejected_without_cuda_and_under_torchrun(
    tiny_dataset, monkeypatch, get_command_error
):
    assert "needs a CUDA device" in get_command_error("updn", *TINY_FLAGS, "--cuda-graph")
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "torchrun's 2" in get_command_error("updn", *TINY_FLAGS, "--cuda-graph")
