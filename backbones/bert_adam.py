"""BertAdam, the optimizer of LXMERT and ViLBERT, with its learning rate schedule."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import Optimizer, ParamsT

WARMUP_FRACTION = 0.1
WEIGHT_DECAY = 0.01
EPSILON = 1e-6


class BertAdam(Optimizer):
    """Adam with decoupled weight decay and without bias correction. `step` advances the schedule.

    The learning rate warms up linearly. With `linear_decay` it then reaches zero at `total_steps`,
    and otherwise it stays constant. Biases and normalization parameters get weight decay only with
    `decay_all_parameters`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        total_steps: int,
        linear_decay: bool,
        decay_all_parameters: bool,
    ) -> None:
        super().__init__(params, {"lr": lr, "taken": 0})  # "taken" is the saved step count
        self.total_steps = total_steps
        self.linear_decay = linear_decay
        self.decay_all_parameters = decay_all_parameters
        self.scheduler = LambdaLR(self, self.compute_lr_factor)

    def compute_lr_factor(self, step_count: int) -> float:
        progress = step_count / self.total_steps
        warmup_factor = progress / WARMUP_FRACTION
        decay_factor = (1 - progress) / (1 - WARMUP_FRACTION) if self.linear_decay else 1.0
        return max(0.0, min(warmup_factor, decay_factor))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the moments, and continue the schedule at the saved step count."""
        super().load_state_dict(state_dict)
        for group, initial_lr in zip(self.param_groups, self.scheduler.base_lrs):
            group["initial_lr"] = initial_lr
        step_count = self.param_groups[0]["taken"]
        self.scheduler = LambdaLR(self, self.compute_lr_factor, last_epoch=step_count - 1)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update_parameter(parameter, parameter.grad, group["lr"])
            group["taken"] += 1
        self.scheduler.step()

    def _update_parameter(self, parameter: Tensor, gradient: Tensor, lr: float) -> None:
        state = self.state[parameter]
        if not state:
            state["mean"] = torch.zeros_like(parameter)
            state["square"] = torch.zeros_like(parameter)
        state["mean"].lerp_(gradient, 0.1)  # β1 = 0.9
        state["square"].mul_(0.999).addcmul_(gradient, gradient, value=0.001)  # β2 = 0.999
        if self.decay_all_parameters or parameter.ndim > 1:
            parameter.mul_(1 - WEIGHT_DECAY * lr)
        parameter.addcdiv_(state["mean"], state["square"].sqrt().add_(EPSILON), value=-lr)
