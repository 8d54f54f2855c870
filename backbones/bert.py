"""The base class of LXMERT and ViLBERT: BERT's weights and tokenizer, and the answer classifier.

Both need transformers: pip install ".[lxmert]". A region's box is the last four channels of its
features, so GenB also generates boxes, and TDS swaps them together with the image.
"""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor, nn
from transformers.utils import cached_file

from backbones import Initialization
from backbones.bert_adam import BertAdam
from common.errors import InputError
from common.storage.digests import compute_file_digests, compute_short_hash
from common.storage.pretrained import load_config, load_model, translate_load_errors
from data import QUESTION_LENGTH

PADDING_ID = -1
SPECIAL_TOKEN_OPTIONS = ("unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TOKENIZER_OPTIONS = ("strip_accents", "tokenize_chinese_chars", *SPECIAL_TOKEN_OPTIONS)
TOKENIZER_BATCH_SIZE = 4096
LXMERT_FINE_TUNING_DEFAULTS = {"epochs": 4, "lr": 5e-5}  # with LXMERT's published weights
ConfigDict = dict[str, Any]  # keyword arguments of a transformers configuration or tokenizer


def _translate_bert_errors(name: str) -> AbstractContextManager[None]:
    hint = "pass the hub name of a BERT, or a directory that transformers saved"
    return translate_load_errors(f"--pretrained {name}", hint)


class Transformer(nn.Module, ABC):
    MAX_TOKENS: int  # including [CLS] and [SEP], for questions of QUESTION_LENGTH words
    body: transformers.PreTrainedModel
    classifier: nn.Sequential

    def __init__(self, tokenizer_options: ConfigDict | None) -> None:
        """Without `tokenizer_options`, the tokenizer has the defaults of BertTokenizer."""
        super().__init__()
        self.tokenizer_options = {
            key: value
            for key, value in (tokenizer_options or {}).items()
            if key in (*TOKENIZER_OPTIONS, "split_special_tokens")  # other keys can name files
        }

    @staticmethod
    @abstractmethod
    def make_config(pretrained: transformers.PreTrainedConfig, feature_dim: int) -> ConfigDict:
        """Return the constructor's `config` for the configuration of --pretrained."""

    @staticmethod
    @abstractmethod
    def optimizer(module: nn.Module, learning_rate: float, total_steps: int) -> BertAdam:
        """Return the optimizer that `job.optimizer` uses for this backbone."""

    @abstractmethod
    def fuse(self, features: Tensor, boxes: Tensor, embeddings: Tensor, mask: Tensor) -> Tensor:
        """Return the classifier's input. `mask` is false at the padding of `embeddings`."""

    def encode_question(self, q: Tensor) -> Tensor:
        """Return (B, T, H) word embeddings, which are zero at the padding."""
        embeddings = self.body.embeddings.word_embeddings(q.clamp(min=0))
        return embeddings * (q != PADDING_ID)[..., None]

    def forward(self, v: Tensor, q: Tensor) -> Tensor:
        features = v[..., :-4]
        boxes = v[..., -4:].clamp(0, 1)
        embeddings = self.encode_question(q)
        mask = embeddings.ne(0).any(2)  # (B, T)
        # Drop the columns that are all padding. On a GPU, that would need a synchronization.
        length = int(mask.sum(1).max()) if mask.is_cpu else None
        return self.classifier(self.fuse(features, boxes, embeddings[:, :length], mask[:, :length]))

    def tokenise(
        self, questions: Iterable[str], vocabulary: list[str], rule: str, length: int
    ) -> np.ndarray:
        """Replace data.tokenise with WordPiece. The token limit is proportional to `length`."""
        max_tokens = round((self.MAX_TOKENS - 2) * length / QUESTION_LENGTH) + 2
        tokenizer = transformers.BertTokenizer(
            vocab={token: index for index, token in enumerate(vocabulary)},
            do_lower_case=rule == "wordpiece",
            **self.tokenizer_options,
        )
        texts = list(questions)
        tokens = np.full((len(texts), max_tokens), PADDING_ID, dtype=np.int64)
        for start in range(0, len(texts), TOKENIZER_BATCH_SIZE):
            batch = texts[start : start + TOKENIZER_BATCH_SIZE]
            token_ids = tokenizer(batch, truncation=True, max_length=max_tokens)["input_ids"]
            for row, question_ids in enumerate(token_ids, start):
                tokens[row, : len(question_ids)] = question_ids
        return tokens

    @staticmethod
    def inspect_pretrained(args: Namespace) -> tuple[dict[str, float], str]:
        """Return the flag defaults for --pretrained, and its files' digest or its hub commit."""
        with _translate_bert_errors(args.pretrained):
            is_lxmert = load_config(args.pretrained).model_type == "lxmert"
        directory = Path(args.pretrained)
        if directory.is_dir():
            files = sorted(filter(Path.is_file, directory.glob("[!.]*")))
            version = compute_short_hash(list(compute_file_digests(files, args.root).values()))
        else:
            version = Path(cached_file(args.pretrained, "config.json")).parent.name
        defaults = LXMERT_FINE_TUNING_DEFAULTS if is_lxmert else {}
        return defaults, version

    @classmethod
    def load_initialization(cls, args: Namespace, feature_dim: int) -> Initialization:
        """A checkpoint stores the vocabulary and the sizes, so that it loads without the hub."""
        name = args.pretrained
        with _translate_bert_errors(name):
            pretrained_config = load_config(name)
        model_type = pretrained_config.model_type
        if model_type not in ("bert", args.backbone):
            raise InputError(f"--pretrained {name} has model_type {model_type}; pass a BERT")
        config = cls.make_config(pretrained_config, feature_dim)
        config = {key: value for key, value in config.items() if value is not None}
        config.pop("_name_or_path", None)

        with _translate_bert_errors(name):
            tokenizer = transformers.BertTokenizer.from_pretrained(name, trust_remote_code=False)
        id_by_token = tokenizer.get_vocab()
        if len(id_by_token) <= len(SPECIAL_TOKEN_OPTIONS):  # the default without a vocab.txt
            raise InputError(f"{name} has no vocabulary; add its vocab.txt")
        tokenizer_options = {key: getattr(tokenizer, key) for key in TOKENIZER_OPTIONS}
        tokenizer_options["split_special_tokens"] = True  # a "[SEP]" in a question is plain text

        def load_weights(network: Transformer) -> None:
            with _translate_bert_errors(name):
                state_dict = load_model(name).state_dict()
            network.body.load_state_dict(state_dict, strict=False)  # the layers that both have

        return Initialization(
            vocabulary=sorted(id_by_token, key=id_by_token.get),
            tokenizer_rule="wordpiece" if tokenizer.do_lower_case else "cased wordpiece",
            sizes={"config": config, "tokenizer_options": tokenizer_options},
            origin=name,
            initialize=load_weights,
            saw_vqa=model_type == "lxmert",
        )


def initialize_linear(module: nn.Module) -> None:
    """Apply BERT's initialization if `module` is a linear layer."""
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.02)
        nn.init.zeros_(module.bias)


def make_answer_head(hidden: int, num_answers: int) -> nn.Sequential:
    head = nn.Sequential(
        nn.Linear(hidden, 2 * hidden),
        nn.GELU(),
        nn.LayerNorm(2 * hidden, eps=1e-12),
        nn.Linear(2 * hidden, num_answers),
    )
    return head.apply(initialize_linear)
