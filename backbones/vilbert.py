"""ViLBERT (Lu et al., NeurIPS 2019) with 6 layers and 6 connections, as in TDS's paper.

The text and the regions each pass through a stream of BERT layers. Before each of the last six text
layers, a co-attention connection lets each stream attend over the other. The text stream is
initialized from BERT and the rest randomly. There is no region for the whole image.

    python updn.py --data cpv2 --backbone vilbert
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import BertConfig
from transformers.models.bert.modeling_bert import BertIntermediate, BertLayer, BertOutput

from backbones.bert import ConfigDict, Transformer, initialize_linear, make_answer_head
from backbones.bert_adam import BertAdam
from common.storage.pretrained import remove_kernel_options

CLASSIFIER_LR_FACTOR = 2.5  # 1e-4 for the classifier, and 4e-5 for the other parameters


class Projections(NamedTuple):
    """Each tensor is (B, heads, positions, head_dim)."""

    queries: Tensor
    keys: Tensor
    values: Tensor


class CrossAttentionBlock(nn.Module):
    """One stream's half of a connection. Both halves attend with the vision stream's sizes."""

    def __init__(self, config: BertConfig, vision_config: BertConfig) -> None:
        super().__init__()
        self.num_heads = vision_config.num_attention_heads
        self.projections = nn.Linear(config.hidden_size, 3 * vision_config.hidden_size)
        self.attention_dropout = nn.Dropout(config.attention_probs_dropout_prob)
        self.out = nn.Linear(vision_config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.intermediate = BertIntermediate(config)
        self.output = BertOutput(config)

    def project_states(self, states: Tensor) -> Projections:
        projected = self.projections(states).unflatten(2, (3, self.num_heads, -1))
        return Projections(*projected.permute(2, 0, 3, 1, 4).unbind())

    def forward(
        self, states: Tensor, queries: Tensor, context: Projections, mask: Tensor | None = None
    ) -> Tensor:
        dropout_p = self.attention_dropout.p if self.training else 0.0
        attended = F.scaled_dot_product_attention(
            queries, context.keys, context.values, mask, dropout_p
        )
        attended = attended.transpose(1, 2).flatten(2)
        states = self.norm(states + self.dropout(self.out(attended)))
        return self.output(self.intermediate(states), states)


class Connection(nn.Module):
    """Co-attention: each stream's queries attend over the other stream's keys and values."""

    def __init__(self, text_config: BertConfig, vision_config: BertConfig) -> None:
        super().__init__()
        self.text = CrossAttentionBlock(text_config, vision_config)
        self.vision = CrossAttentionBlock(vision_config, vision_config)

    def forward(self, tokens: Tensor, regions: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        token_projections = self.text.project_states(tokens)
        region_projections = self.vision.project_states(regions)
        tokens = self.text(tokens, token_projections.queries, region_projections)
        regions = self.vision(regions, region_projections.queries, token_projections, mask)
        return tokens, regions


class ViLBERT(Transformer):
    MAX_TOKENS = 16

    def __init__(
        self,
        vocab_size: int,
        num_answers: int,
        feature_dim: int,
        config: ConfigDict,
        tokenizer_options: ConfigDict | None = None,
    ) -> None:
        super().__init__(tokenizer_options)
        config = remove_kernel_options(config)  # it may come from a checkpoint
        text_config = BertConfig(**config, attn_implementation="sdpa")
        # For BERT's 12 heads of size 64, the vision stream has 8 heads of size 128.
        num_heads = max(1, 2 * text_config.num_attention_heads // 3)
        hidden = num_heads * 2 * text_config.hidden_size // text_config.num_attention_heads
        vision_sizes = {
            "hidden_size": hidden,
            "intermediate_size": hidden,
            "num_attention_heads": num_heads,
        }
        vision_config = BertConfig(**(config | vision_sizes), attn_implementation="sdpa")
        depth = text_config.num_hidden_layers // 2
        dropout_p = text_config.hidden_dropout_prob

        self.features = nn.Linear(feature_dim, hidden)
        self.boxes = nn.Linear(5, hidden)  # two corners and the area
        self.norm = nn.Sequential(
            nn.LayerNorm(hidden, text_config.layer_norm_eps), nn.Dropout(dropout_p)
        )
        self.connections = nn.ModuleList(
            Connection(text_config, vision_config) for _ in range(depth)
        )
        self.vision = nn.ModuleList(BertLayer(vision_config) for _ in range(depth))
        self.pool_words = nn.Sequential(nn.Linear(text_config.hidden_size, hidden), nn.ReLU())
        self.pool_regions = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU())
        self.apply(initialize_linear)
        self.body = transformers.BertModel(text_config, add_pooling_layer=False)
        self.classifier = nn.Sequential(
            nn.Dropout(dropout_p), make_answer_head(hidden, num_answers)
        )

    @staticmethod
    def make_config(pretrained: transformers.PreTrainedConfig, feature_dim: int) -> ConfigDict:
        return pretrained.to_dict()

    @staticmethod
    def optimizer(module: nn.Module, learning_rate: float, total_steps: int) -> BertAdam:
        classifiers = nn.ModuleList(
            network.classifier for network in module.modules() if isinstance(network, ViLBERT)
        )
        classifier_parameters = list(classifiers.parameters())
        excluded = set(classifier_parameters)
        other_parameters = [weight for weight in module.parameters() if weight not in excluded]
        groups: list[dict[str, object]] = [
            {"params": other_parameters},
            {"params": classifier_parameters, "lr": CLASSIFIER_LR_FACTOR * learning_rate},
        ]
        return BertAdam(
            groups, learning_rate, total_steps, linear_decay=False, decay_all_parameters=False
        )

    def fuse(self, features: Tensor, boxes: Tensor, embeddings: Tensor, mask: Tensor) -> Tensor:
        areas = (boxes[..., 2:] - boxes[..., :2]).prod(2, keepdim=True)
        regions = self.norm(self.features(features) + self.boxes(torch.cat([boxes, areas], 2)))
        tokens = self.body.embeddings(inputs_embeds=embeddings)
        mask = mask[:, None, None]  # (B, 1, 1, T)
        text_layers = self.body.encoder.layer
        text_only_count = len(text_layers) - len(self.connections)
        for text_layer in text_layers[:text_only_count]:
            tokens = text_layer(tokens, mask)
        joint_layers = zip(self.connections, text_layers[text_only_count:], self.vision)
        for connection, text_layer, vision_layer in joint_layers:
            tokens, regions = connection(tokens, regions, mask)
            tokens = text_layer(tokens, mask)
            regions = vision_layer(regions)
        return self.pool_words(tokens[:, 0]) * self.pool_regions(regions[:, 0])  # (B, 1024)
