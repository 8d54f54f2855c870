"""Loading a transformers model from the hub or a directory, without running any of its code."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from transformers.utils import WEIGHTS_NAME, cached_file

from common.errors import InputError
from common.storage.safe_pickle import read_torch_file

KERNEL_OPTIONS = ("attn_implementation", "experts_implementation")


@contextmanager
def translate_load_errors(description: str, hint: str) -> Iterator[None]:
    """Silence the logging of transformers, and turn any exception into a one-line InputError."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the hub client, the parsers and the models have their own types
        cause = f"missing key {error}" if type(error) is KeyError else str(error)
        first_line = cause.strip().partition("\n")[0]
        raise InputError(f"cannot load {description} ({first_line}); {hint}") from None


def remove_kernel_options(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `config` without KERNEL_OPTIONS, also in nested configurations.

    Their value may name a repository of kernels, which transformers downloads and imports
    regardless of trust_remote_code.
    """
    return {
        key: remove_kernel_options(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in KERNEL_OPTIONS
    }


def load_config(name: str) -> transformers.PreTrainedConfig:
    values, _ = transformers.PreTrainedConfig.get_config_dict(name)
    model_type = values.get("model_type")
    if model_type is None:
        raise ValueError("it has no config.json with a model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"model_type {model_type} needs custom code, which is never run")
    if values.get("quantization_config"):  # quantizers also import kernels from the hub
        raise ValueError("its weights are quantized")
    return transformers.CONFIG_MAPPING[model_type].from_dict(remove_kernel_options(values))


def _read_state_dict(name: str) -> dict[str, torch.Tensor]:
    """Read a pytorch_model.bin that transformers rejects, such as one from before PyTorch 1.6."""
    with open(cached_file(name, WEIGHTS_NAME), "rb") as file:
        try:
            state_dict = read_torch_file(file)
            return {key: torch.tensor(np.asarray(value)) for key, value in state_dict.items()}
        except Exception:  # PyTorch's message would advise weights_only=False, which runs code
            raise ValueError(f"{WEIGHTS_NAME} is corrupt, or contains more than tensors") from None


def load_model(name: str) -> transformers.PreTrainedModel:
    """Load the model without its head, in float32. Only its pooler may lack weights."""
    # Otherwise transformers asks the hub to convert a pytorch_model.bin.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    config = load_config(name)
    options = {"config": config, "dtype": torch.float32, "output_loading_info": True}
    try:
        model, loading_info = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, **options
        )
    except pickle.UnpicklingError:
        model_class = transformers.MODEL_MAPPING[type(config)]
        state_dict = _read_state_dict(name)
        model, loading_info = model_class.from_pretrained(None, state_dict=state_dict, **options)
    missing_keys = sorted(key for key in loading_info["missing_keys"] if "pooler" not in key)
    if missing_keys:
        raise ValueError(f"{len(missing_keys):,} missing weights, such as {missing_keys[0]}")
    return model
