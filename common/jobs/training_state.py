"""resume.pt: the modules, optimizers and log of an unfinished training run."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from common.checkpoint import read_checkpoint_file, write_torch_file
from common.errors import InputError
from common.runtime.metric_logger import LogLine
from common.storage.format import FORMAT_VERSION
from common.storage.migration import migrate_training_state


@dataclass
class TrainingState:
    modules: list[nn.Module] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)  # one for each module
    log_lines: list[LogLine] = field(default_factory=list)  # one for each finished epoch

    def save(self, path: Path) -> None:
        state_dicts = []
        for module, optimizer in zip(self.modules, self.optimizers):
            state_dicts += [module.state_dict(), optimizer.state_dict()]
        content = {"format": FORMAT_VERSION, "log": self.log_lines, "parts": state_dicts}
        write_torch_file(path, content)

    def load(self, path: Path) -> None:
        hint = "delete it to train from the start"
        content = read_checkpoint_file(path, hint)
        try:
            content = migrate_training_state(content, self.modules, self.optimizers)
            module_states = content["parts"][::2]
            optimizer_states = content["parts"][1::2]
            parts = zip(self.modules, self.optimizers, module_states, optimizer_states, strict=True)
            for module, optimizer, module_state, optimizer_state in parts:
                module.load_state_dict(module_state)
                optimizer.load_state_dict(optimizer_state)
        except torch.OutOfMemoryError:
            raise
        except (KeyError, ValueError, RuntimeError) as error:
            cause = f"state_dict does not match the current model: {error!r:.200}"
            raise InputError(f"{path}: {cause}; {hint}") from None
        self.log_lines = content["log"]
