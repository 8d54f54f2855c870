"""The registry of the networks that --backbone selects.

A class is imported only when it is used, because some need an optional dependency.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple

BERT = "google-bert/bert-base-uncased"  # the default of --pretrained


class Backbone(NamedTuple):
    network: str  # the path of a class that takes (vocab_size, num_answers, feature_dim, **sizes)
    training_defaults: dict[str, float] | None = None  # overrides the defaults of these flags
    adaptation_defaults: dict[str, float] | None = None
    needs_boxes: bool = False  # whether each region's box is appended to its features
    is_pretrained: bool = False  # whether the class is a backbones.bert.Transformer

    @property
    def network_class(self) -> Any:
        module_name, _, class_name = self.network.rpartition(".")
        return resolve_name(f"{module_name}:{class_name}")


class Initialization(NamedTuple):
    """The vocabulary, the sizes and the initial weights of new networks."""

    vocabulary: list[str]
    tokenizer_rule: str
    sizes: dict[str, Any]  # keyword arguments of the network's class
    origin: str  # a description of the weights' source
    initialize: Callable[[Any], None]  # loads the weights into a network
    saw_vqa: bool = False  # whether the weights were trained on VQA's and GQA's answers


BACKBONES = {
    "updn": Backbone("updn.UpDn"),
    "blind": Backbone("backbones.blind.Blind"),
    "san": Backbone("backbones.san.SAN"),
    "ban": Backbone("backbones.ban.BAN"),
    "lxmert": Backbone(
        "backbones.lxmert.LXMERT",
        training_defaults={"epochs": 10, "bs": 32, "lr": 1e-5, "clip": 5.0},
        adaptation_defaults={"bs": 32, "lr": 1e-4},
        needs_boxes=True,
        is_pretrained=True,
    ),
    "vilbert": Backbone(
        "backbones.vilbert.ViLBERT",
        training_defaults={"epochs": 20, "bs": 128, "lr": 4e-5, "clip": 0.0},
        adaptation_defaults={"bs": 32, "lr": 2e-4},
        needs_boxes=True,
        is_pretrained=True,
    ),
}
