"""An instruction-tuned BERT-style encoder whose prompt is computed once instead of once per text.

A prompt has as many tokens as a short text, and in a bidirectional model its hidden states depend on the text. Here
each layer's keys and values for the prompt are fixed at their mean over `PROBE_TEXTS`. A text's tokens attend to
this prefix, and the embedding is the mean over the text's tokens alone.
"""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from vpt_pipeline.config.settings import ComputeSettings
from vpt_pipeline.data.language import CHINESE_BACKGROUND_SENTENCES, ENGLISH_BACKGROUND_SENTENCES
from vpt_pipeline.encoders.base import EncoderNetwork, TextEncoder
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.onnx_runtime import load_tokenizer
from vpt_pipeline.encoders.tokenization import TokenIds, TokenTemplate, find_special_tokens, tokenize_texts
from vpt_pipeline.errors import VptError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

WEIGHTS_FILE = "model.safetensors"
MIN_TEXT_TOKENS = 32  # positions that the prompt must leave for the text
# Stored models depend on these sentences, through the prompt's keys and values.
PROBE_TEXTS = [*CHINESE_BACKGROUND_SENTENCES[::4], *ENGLISH_BACKGROUND_SENTENCES[::3]]


class InstructedEncoder(TextEncoder):
    """Encodes each text after the cached `prompt`. The checkpoint must satisfy `is_prefix_cacheable`."""

    def __init__(self, checkpoint: Checkpoint, compute: ComputeSettings, prompt: str) -> None:
        super().__init__(checkpoint, compute, prompt=prompt)
        self.prompt = prompt

    @property
    def first_position(self) -> int:
        """The index of the first token in the position table, which for RoBERTa is the padding id plus one."""
        config = self.checkpoint.config
        return 0 if config["model_type"] == "bert" else config["pad_token_id"] + 1

    @cached_property
    def prompt_ids(self) -> TokenIds:
        """The leading special tokens, followed by the prompt's tokens."""
        leading_ids, _ = find_special_tokens(self.tokenizer)
        return leading_ids + tokenize_texts(self.tokenizer, [self.prompt.rstrip()])[0]

    def load_tokenizer(self) -> Tokenizer:
        if not is_prefix_cacheable(self.checkpoint):
            raise VptError(f"cache_prompt=true requires a mean-pooled BERT or XLM-RoBERTa, got {self.checkpoint.name}.")
        return load_tokenizer(self.checkpoint.directory / "tokenizer.json")

    def load_token_template(self) -> TokenTemplate:
        config = self.checkpoint.config
        position_count = config["max_position_embeddings"] - self.first_position
        max_length = position_count - len(self.prompt_ids)
        if max_length < MIN_TEXT_TOKENS:
            raise VptError(
                f"The instruction is too long: the prompt has {len(self.prompt_ids):,} tokens, "
                f"and {self.checkpoint.name} allows {position_count - MIN_TEXT_TOKENS}."
            )
        _, trailing_ids = find_special_tokens(self.tokenizer)
        return TokenTemplate([], trailing_ids, config["pad_token_id"], max_length, lowercase=False)

    def load_network(self) -> EncoderNetwork:
        from vpt_pipeline.encoders.pretrained import load_compact_language_model, load_shared_model
        from vpt_pipeline.encoders.torch_networks import PrefixNetwork

        model = load_shared_model(load_compact_language_model, self.checkpoint, self.compute)
        prefix = self.compute_prefix(PrefixNetwork(model, self.first_position).compute_keys_and_values)
        return PrefixNetwork(model, self.first_position, prefix)

    def tokenize_with_prompt(self, texts: list[str]) -> list[np.ndarray]:
        """Return each text's complete input sequence [1, positions], starting with the prompt."""
        template = self.token_template
        return [
            np.array([self.prompt_ids + token_ids[: template.max_text_tokens] + template.suffix_ids])
            for token_ids in self.tokenize(texts)
        ]

    def compute_prefix(self, compute_keys_and_values: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the prompt's mean keys and values over `PROBE_TEXTS`, [layers, 2, prompt tokens, dimension]."""
        sequences = self.tokenize_with_prompt(PROBE_TEXTS)
        prefixes = [compute_keys_and_values(ids)[:, :, : len(self.prompt_ids)] for ids in sequences]
        return np.mean(prefixes, axis=0, dtype=np.float32)


def is_prefix_cacheable(checkpoint: Checkpoint) -> bool:
    """Return whether the model is a BERT or an XLM-RoBERTa with mean pooling and no projection layer."""
    config = checkpoint.config
    if config.get("model_type") not in ("bert", "xlm-roberta") or config.get("hidden_act") != "gelu":
        return False
    directory = checkpoint.directory_with_modules
    if not all((directory / name).is_file() for name in (WEIGHTS_FILE, "tokenizer.json")):
        return False
    modules = checkpoint.read_json("modules.json") if (directory / "modules.json").is_file() else []
    for module in modules:
        class_name = module["type"].rpartition(".")[2]
        if class_name == "Pooling":
            pooling = checkpoint.read_json(f"{module['path']}/config.json")
            if not (pooling.get("pooling_mode_mean_tokens") or pooling.get("pooling_mode") == "mean"):
                return False
        elif class_name not in ("Transformer", "Normalize"):
            return False
    return True
