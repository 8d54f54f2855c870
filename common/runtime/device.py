"""The device and the precision of a run."""

import ctypes
import math
import os
import platform
import re
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from common.errors import InputError

M_TRIM_THRESHOLD = -1  # glibc's parameters of mallopt
M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    dtype: torch.dtype  # of the matrix products; weights and losses stay float32
    reserved_bytes: float = 6 * 2**30  # GPU memory that preloaded features must leave free
    cpu_fallback_reason: str = ""  # why an installed GPU is not used

    def describe(self) -> dict[str, str]:
        return {"device": str(self.device), "precision": str(self.dtype).removeprefix("torch.")}

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Compute in `dtype`. With bfloat16, cuDNN's GRU uses TF32; with float32 it does not."""
        enabled = self.dtype == torch.bfloat16
        previous_allow_tf32 = torch.backends.cudnn.allow_tf32
        torch.backends.cudnn.allow_tf32 = enabled
        try:
            # Cached casts would be stale: GenB runs its bias model again after updating it.
            with torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False):
                yield
        finally:
            torch.backends.cudnn.allow_tf32 = previous_allow_tf32

    def retry_on_out_of_memory[T](self, function: Callable[[DeviceConfig], T]) -> T:
        """Call `function`; on `OutOfMemoryError`, retry once without preloading features."""
        try:
            return function(self)
        except torch.OutOfMemoryError:
            print("the GPU is out of memory; retrying with the features on disk", file=sys.stderr)
        # Outside the handler, whose traceback holds the first attempt's tensors.
        return function(replace(self, reserved_bytes=math.inf))


@contextmanager
def use_deterministic_algorithms() -> Iterator[None]:
    """Apply --deterministic. PyTorch's setting is global, so a Python caller gets its own back."""
    previous_mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")  # as torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)


def select_device(device: str | None, precision: str | None) -> DeviceConfig:
    """Validate --device and --precision, and initialize the device. The default is CUDA if it
    works, and otherwise the CPU."""
    if device == "cpu":
        return _initialize_cpu(precision)
    index = _parse_cuda_index(device or "cuda")
    error_message = _get_cuda_error(index)
    if not error_message:
        return _initialize_cuda(index, precision)
    if device:
        raise InputError(f"--device {device}: {error_message}, or use --device cpu")
    has_gpu = torch.cuda.is_available() or shutil.which("nvidia-smi")
    return replace(_initialize_cpu(precision), cpu_fallback_reason=error_message if has_gpu else "")


def _parse_cuda_index(device: str) -> int:
    if device.startswith("mps"):
        raise InputError(f"--device {device}: Apple's GPUs are not supported; use --device cpu")
    match = re.fullmatch(r"cuda(?::(0|[1-9]\d*))?", device)
    if not match:
        raise InputError(f"--device {device} is not a device; use cpu, cuda or cuda:N")
    return int(match[1] or 0)


def _get_cuda_error(index: int) -> str | None:
    """Return why GPU `index` is unusable. PyTorch also lists GPUs that it has no kernels for."""
    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= device_count:
        hint = "choose one of them" if device_count else "install a build for the GPU's driver"
        return f"PyTorch {torch.__version__} finds {device_count} CUDA devices; {hint}"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=f"cuda:{index}").add_(1).item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        if "out of memory" in cause:
            return f"GPU {index} is out of memory; free it or choose another"
        architectures = ", ".join(torch.cuda.get_arch_list())
        hint = f"it has kernels for {architectures}, so use such a GPU with a current driver"
        return f"PyTorch {torch.__version__} cannot run on GPU {index} ({cause}); {hint}"
    return None


def _initialize_cuda(index: int, precision: str | None) -> DeviceConfig:
    torch.cuda.set_device(index)
    # Triton's kernels are compiled on first use, which needs a C compiler.
    torch.backends.python_native.triton.enabled = False  # type: ignore[attr-defined]
    has_bfloat16 = torch.cuda.get_device_capability()[0] >= 8
    dtype = getattr(torch, precision or ("bfloat16" if has_bfloat16 else "float32"))
    return DeviceConfig(torch.device("cuda", index), dtype)


def _initialize_cpu(precision: str | None) -> DeviceConfig:
    if platform.libc_ver()[0] == "glibc":
        _tune_glibc_allocator()
    return DeviceConfig(torch.device("cpu"), getattr(torch, precision or "float32"))


def _tune_glibc_allocator() -> None:
    """Avoid a page fault for every page of every temporary tensor: make glibc reuse freed blocks
    of up to 64 MB, and make PyTorch request huge pages."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # read when the first tensor is allocated
    libc = ctypes.CDLL(None)
    for threshold in (2**25, 2**26):  # an older glibc rejects the second
        libc.mallopt(M_MMAP_THRESHOLD, threshold)
    libc.mallopt(M_TRIM_THRESHOLD, 2**30)
