"""Two-tower backbones that are stitched from a text encoder and another model's image tower.

A linear map projects the image tower's embeddings into the text encoder's space. The map is fitted on both models'
embeddings of common nouns, so it uses no task data.
"""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from vpt_pipeline.config.settings import CLOZE_VIEWS
from vpt_pipeline.data.language import get_common_nouns
from vpt_pipeline.encoders.base import EncoderNetwork, TextEncoder
from vpt_pipeline.encoders.cloze import ClozeEncoder
from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.encoders.instructed import InstructedEncoder
from vpt_pipeline.encoders.sentence import SentenceTransformerEncoder
from vpt_pipeline.encoders.tokenization import TokenTemplate
from vpt_pipeline.methods.vpt.backbones.base import TwoTowerBackbone
from vpt_pipeline.storage.hashing import hash_values

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from vpt_pipeline.methods.vpt.backbones.towers import TowerNetwork

MAP_VERSION = 1  # increment it with any change to the map, to invalidate cached visual prompts
NOUN_COUNT = 512  # a class name has cosine similarity 0.95 with their span; twice as many add no accuracy
RIDGE_PENALTY = 0.5


class StitchingMap(NamedTuple):
    """Maps an image embedding `e` to `target_mean + radius * l2_normalize((e - source_mean) @ weights)`."""

    source_mean: np.ndarray
    weights: np.ndarray
    target_mean: np.ndarray
    radius: np.ndarray  # the nouns' mean distance from `target_mean`, which undoes the shrinkage of ridge regression


def fit_stitching_map(source: np.ndarray, target: np.ndarray) -> StitchingMap:
    """Fit a ridge regression from `source` to `target`: unit vectors of the same words, each [words, dimension]."""
    source_mean, target_mean = source.mean(axis=0), target.mean(axis=0)
    design = l2_normalize(source - source_mean)
    centered_target = target - target_mean
    regularized_gram = design @ design.T + RIDGE_PENALTY * np.eye(len(design), dtype=np.float32)
    weights = design.T @ np.linalg.solve(regularized_gram, centered_target)
    return StitchingMap(source_mean, weights, target_mean, np.linalg.norm(centered_target, axis=1).mean())


class StitchedBackbone(TwoTowerBackbone):
    """Combines `text_encoder` with the image tower of `image_backbone`."""

    # The indices of the `CLOZE_VIEWS` whose unit vectors are concatenated, or none for a sentence embedding.
    view_indices: ClassVar[list[int]] = []

    def __init__(self, text_encoder: TextEncoder, image_backbone: TwoTowerBackbone, template: str) -> None:
        super().__init__(text_encoder.checkpoint, text_encoder.compute)
        self.text_encoder = text_encoder
        self.image_backbone = image_backbone
        self.template = template
        # The forward pass is the text encoder's, so at equal precision it shares multiview's cached vectors.
        self.identity = text_encoder.identity
        self.cache_scope = text_encoder.cache_scope

    @property
    def inversion_identity(self) -> str:
        return hash_values(MAP_VERSION, self.identity, self.image_backbone.identity)[:16]

    @cached_property
    def stitching_map(self) -> StitchingMap:
        nouns = get_common_nouns(NOUN_COUNT)
        return fit_stitching_map(l2_normalize(self.image_backbone.encode(nouns)), self.encode(nouns))

    @property
    def pixel_statistics(self) -> np.ndarray:
        return self.image_backbone.pixel_statistics

    def count_patches(self, image_size: int) -> int:
        return self.image_backbone.count_patches(image_size)

    def load_towers(self) -> TowerNetwork:
        from vpt_pipeline.methods.vpt.backbones.towers import StitchedTowerNetwork

        return StitchedTowerNetwork(
            self.text_encoder.network,
            len(self.token_template.prefix_ids),
            self.view_indices,
            lambda: (self.image_backbone.towers, self.stitching_map),
        )

    def load_tokenizer(self) -> Tokenizer:
        return self.text_encoder.tokenizer

    def load_token_template(self) -> TokenTemplate:
        return self.text_encoder.token_template

    def load_network(self) -> EncoderNetwork:
        return self.text_encoder.network


class SentenceStitchedBackbone(StitchedBackbone):
    """Has a sentence encoder as its text tower, like the paper's contrastively trained one."""

    def __init__(
        self, text_encoder: InstructedEncoder | SentenceTransformerEncoder, image_backbone: TwoTowerBackbone
    ) -> None:
        super().__init__(text_encoder, image_backbone, text_encoder.prompt + "{text}")
        self._inference_encoder = copy(text_encoder)  # before it loads a network

    def create_inference_encoder(self) -> TextEncoder:
        """Return a copy of the text encoder, which a featurizer may run in int8 while the towers stay on torch."""
        return copy(self._inference_encoder)

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        return l2_normalize(super().encode(texts))


class ClozeStitchedBackbone(StitchedBackbone):
    """Has a masked language model with a cloze template as its text tower."""

    # The other views add no validation accuracy.
    view_indices: ClassVar = [CLOZE_VIEWS.index("mask"), CLOZE_VIEWS.index("tokens")]

    def __init__(self, text_encoder: ClozeEncoder, image_backbone: TwoTowerBackbone) -> None:
        super().__init__(text_encoder, image_backbone, text_encoder.template)

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        views = super().encode(texts).reshape(len(texts), len(CLOZE_VIEWS), -1)
        return l2_normalize(l2_normalize(views[:, self.view_indices]).reshape(len(texts), -1))
