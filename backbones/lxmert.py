"""LXMERT (Tan and Bansal, EMNLP 2019): a text encoder, a region encoder, then cross-attention.

As in TDS's code, the text layers are initialized from BERT and the rest randomly. The published
weights, --pretrained unc-nlp/lxmert-base-uncased, were trained on nearly all of VQA v2 with the
answers, and thus on most of VQA-CP's test questions. Their scores on VQA-CP do not measure accuracy
on new questions.

    python genb.py --data cpv2 --backbone lxmert
"""

import math

import transformers
from torch import Tensor, nn

from backbones.bert import ConfigDict, Transformer, make_answer_head
from backbones.bert_adam import BertAdam
from common.errors import InputError
from common.storage.pretrained import remove_kernel_options

BERT_CONFIG_KEYS = (
    "vocab_size",
    "hidden_size",
    "num_attention_heads",
    "intermediate_size",
    "hidden_act",
    "max_position_embeddings",
    "type_vocab_size",
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
)
# The text, region and cross-modal layers for a BERT of 12 layers. They scale with its depth.
LAYER_COUNTS = {"l_layers": 9, "r_layers": 5, "x_layers": 5}


class LXMERT(Transformer):
    MAX_TOKENS = 20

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
        self.body = transformers.LxmertModel(transformers.LxmertConfig(**config))
        self.classifier = make_answer_head(self.body.config.hidden_size, num_answers)

    @staticmethod
    def make_config(pretrained: transformers.PreTrainedConfig, feature_dim: int) -> ConfigDict:
        if pretrained.model_type == "bert":
            config = {key: getattr(pretrained, key) for key in BERT_CONFIG_KEYS}
            for key, layer_count in LAYER_COUNTS.items():
                config[key] = math.ceil(layer_count * pretrained.num_hidden_layers / 12)
            return config | {"visual_feat_dim": feature_dim}
        if pretrained.visual_feat_dim != feature_dim:
            raise InputError(
                f"the weights expect feature dimension {pretrained.visual_feat_dim}, but the data "
                f"has {feature_dim}; choose other --data, or omit --pretrained"
            )
        return pretrained.to_dict() | {"num_hidden_layers": None}  # transformers derives it

    @staticmethod
    def optimizer(module: nn.Module, learning_rate: float, total_steps: int) -> BertAdam:
        parameters = module.parameters()
        return BertAdam(
            parameters, learning_rate, total_steps, linear_decay=True, decay_all_parameters=True
        )

    def fuse(self, features: Tensor, boxes: Tensor, embeddings: Tensor, mask: Tensor) -> Tensor:
        output = self.body(
            inputs_embeds=embeddings, attention_mask=mask, visual_feats=features, visual_pos=boxes
        )
        return output.pooled_output
