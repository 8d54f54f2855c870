"""Running means of the terms that a step logs, with the throughput and a progress bar."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from common.errors import InputError

FORECAST_AFTER_SECONDS = 10
MAX_PENDING_STEPS = 50  # reading a GPU's values synchronizes with it, so it is done rarely
Terms = Mapping[str, Tensor | float]
LogLine = dict[str, float]


class PendingStep(NamedTuple):
    names: list[str]
    values: Tensor
    question_count: int


class MetricLogger:
    """Averages each term over the questions of the steps that logged it."""

    def __init__(
        self,
        step_count: int,
        device: torch.device,
        verbose: bool = True,
        reduce: Callable[[Tensor], Tensor] = lambda values: values,  # over processes
    ) -> None:
        self.step_count = step_count
        self.device = device
        self.verbose = verbose
        self.reduce = reduce
        self.needs_forecast = verbose and device.type == "cpu"
        self.start_time = time.perf_counter()
        self.finished_step_count = 0
        self.pending_steps: list[PendingStep] = []
        self._reset()

    def _reset(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.counts: dict[str, int] = defaultdict(int)
        self.question_count = 0
        self.interval_start_time = time.perf_counter()

    def track_progress[Item](self, items: Iterable[Item], title: str, total: int) -> Iterator[Item]:
        """Yield `items` under a progress bar."""
        self.interval_start_time = time.perf_counter()
        for item in tqdm(items, title, total, leave=False, disable=None if self.verbose else True):
            yield item
            if self.needs_forecast:
                self._print_forecast()

    def _print_forecast(self) -> None:
        """Warn once if the run will take more than an hour."""
        elapsed_seconds = time.perf_counter() - self.start_time
        if elapsed_seconds > FORECAST_AFTER_SECONDS:
            self.needs_forecast = False
            hours = elapsed_seconds * self.step_count / max(self.finished_step_count, 1) / 3600
            if hours > 1:
                tqdm.write(f"on this CPU, the run will take {hours:,.1f} hours", sys.stderr)

    def _to_scalar(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(self.device).squeeze()
        return torch.full((), float(value), device=self.device)

    @torch.no_grad()
    def add(self, terms: Terms, question_count: int) -> None:
        """Record one step's terms, which are numbers or one-element tensors."""
        scalars = [self._to_scalar(value) for value in terms.values()]
        values = (
            self.reduce(torch.stack(scalars)) if scalars else torch.empty(0, device=self.device)
        )
        self.pending_steps.append(PendingStep(list(terms), values, question_count))
        if self.device.type == "cpu" or len(self.pending_steps) == MAX_PENDING_STEPS:
            self._read_pending_steps()

    def _read_pending_steps(self) -> None:
        if not self.pending_steps:
            return
        values = iter(torch.cat([step.values for step in self.pending_steps]).tolist())
        for step in self.pending_steps:
            self.finished_step_count += 1
            self.question_count += step.question_count
            for name in step.names:
                value = next(values)
                if not math.isfinite(value):
                    raise InputError(
                        f"the term {name} is {value} at step {self.finished_step_count}; "
                        "lower --lr, or check the scale of the features"
                    )
                self.sums[name] += value * step.question_count
                self.counts[name] += step.question_count
        self.pending_steps = []

    def flush(self) -> LogLine:
        """Return the means and the throughput since the last call."""
        self._read_pending_steps()
        line = {name: total / self.counts[name] for name, total in self.sums.items()}
        line["seconds"] = time.perf_counter() - self.interval_start_time
        line["questions_per_second"] = self.question_count / line["seconds"]
        self._reset()
        return line
