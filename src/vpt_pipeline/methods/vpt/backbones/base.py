"""The base classes of backbones, which are text encoders that accept soft prompts."""

from abc import abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from vpt_pipeline.encoders.base import EncoderNetwork, TextEncoder
from vpt_pipeline.encoders.tokenization import TokenIds
from vpt_pipeline.errors import VptError

if TYPE_CHECKING:
    from vpt_pipeline.methods.vpt.backbones.towers import TowerNetwork


class TextBackbone(TextEncoder):
    """An encoder that accepts soft prompts. `encode` returns unit vectors, and `towers` is its differentiable form."""

    template: str | None = None  # a stitched backbone's cloze template or prompt, with a `{text}` slot

    @abstractmethod
    def load_towers(self) -> TowerNetwork:
        """Load the torch network, which supports gradients with respect to its inputs."""

    @cached_property
    def towers(self) -> TowerNetwork:
        return self.load_towers()

    def load_network(self) -> EncoderNetwork:
        return self.towers

    def create_inference_encoder(self) -> TextEncoder:
        """Return the encoder for texts, which need no gradient. Its vectors have the directions of `encode`'s."""
        return self

    @property
    def max_length(self) -> int:
        """The maximum total length of a soft prompt, a class name and the template, in tokens."""
        return self.token_template.max_length

    @cached_property
    def regular_token_ids(self) -> np.ndarray:
        """The ids of all tokens except the special and added ones."""
        added_ids = list(self.tokenizer.get_added_tokens_decoder())
        return np.setdiff1d(np.arange(self.tokenizer.get_vocab_size()), added_ids)

    def tokenize_class_names(self, names: list[str], prompt_length: int) -> list[TokenIds]:
        """Return each name's token ids, without truncation and without loading the weights.

        Raises `VptError` if a name does not fit after a soft prompt of `prompt_length` tokens.
        """
        sequences = self.tokenize(names)
        template = self.token_template
        token_limit = self.max_length - len(template.prefix_ids) - len(template.suffix_ids)
        longest_name, name_length = max(zip(names, map(len, sequences), strict=True), key=lambda pair: pair[1])
        max_prompt_length = token_limit - name_length
        if prompt_length > max_prompt_length:
            remedy = "Shorten the name."
            if max_prompt_length >= 0:
                remedy = f"Set prompt_length to {max_prompt_length} or less."
            raise VptError(
                f"{prompt_length} prompt tokens and the {name_length} tokens of the class name {longest_name!r} "
                f"exceed the limit of {token_limit} tokens for {self.checkpoint.name}. {remedy}"
            )
        return sequences


class TwoTowerBackbone(TextBackbone):
    """A text tower and an image tower that share one embedding space."""

    @property
    def inversion_identity(self) -> str:
        """A hash of everything that determines the embeddings of both towers."""
        return self.identity

    @property
    @abstractmethod
    def pixel_statistics(self) -> np.ndarray:
        """The mean and the standard deviation of each RGB channel, [2, 3]."""

    @abstractmethod
    def count_patches(self, image_size: int) -> int:
        """Return the image tower's token count for a square image. Raise `VptError` if `image_size` is too small."""


class MeanPooledBackbone(TextBackbone):
    """A language model without an image tower, which lowercases a text and mean-pools its last hidden states."""

    lowercase = True

    def load_towers(self) -> TowerNetwork:
        from vpt_pipeline.encoders.pretrained import load_language_model, load_shared_model
        from vpt_pipeline.encoders.torch_networks import LastLayerPooler
        from vpt_pipeline.methods.vpt.backbones.towers import PooledTowerNetwork

        model = load_shared_model(load_language_model, self.checkpoint, self.compute, None)
        return PooledTowerNetwork(LastLayerPooler(model, "mean"), prompt_start=len(self.token_template.prefix_ids))
