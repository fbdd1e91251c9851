"""The featurizer that produces views of a text, and the head that scores them.

A view is one encoder output, as a unit vector. The views are centered and concatenated, so an inner product between
two texts is a weighted mean of their per-view cosine similarities.
"""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from vpt_pipeline.config.settings import CLOZE_VIEWS, Settings, ViewWeights
from vpt_pipeline.encoders.base import TextEncoder
from vpt_pipeline.encoders.cloze import ClozeEncoder
from vpt_pipeline.encoders.features import Features, l2_normalize
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.encoders.sentence import (
    EntailmentEncoder,
    SentenceFeaturizer,
    SentenceTransformerEncoder,
    find_prompt_template,
    format_prompt,
)
from vpt_pipeline.methods.head import Head
from vpt_pipeline.methods.ridge import compute_rbf_kernel
from vpt_pipeline.methods.vpt.backbones import create_backbone
from vpt_pipeline.methods.vpt.backbones.base import TwoTowerBackbone
from vpt_pipeline.storage.artifact import InvalidArtifactError, Tensors, check_tensor_keys
from vpt_pipeline.storage.names import get_stored_key

CHUNK_CHARACTERS = 1500  # about 384 tokens of English
MAX_WORD_LENGTH = 40  # a chunk's allowance for ending at a space

Views = dict[str, np.ndarray]  # view name -> centered unit vectors [texts or classes, dimension]


class MultiviewFeaturizer(SentenceFeaturizer):
    """Produces one feature per enabled view and, in a multi-label task, `terms`: hashed unigrams and bigrams."""

    quantizable_encoders = ("cloze", "sentence", "second", "verdict")

    @cached_property
    def backbone(self) -> TwoTowerBackbone:
        return create_backbone(self.settings, self.resolve_checkpoint)

    def create_encoders(self) -> dict[str, TextEncoder]:
        multiview, compute = self.settings.multiview, self.settings.compute
        views = get_view_weights(self.settings).keys()
        encoders: dict[str, TextEncoder] = {}
        if multiview.cloze_encoder and views & CLOZE_VIEWS:
            checkpoint = self.resolve_checkpoint(multiview.cloze_encoder)
            encoders["cloze"] = ClozeEncoder(
                checkpoint,
                compute,
                self.settings.template,
                multiview.cloze_layers,
                tokenizes_separately=not self.normalizes_text,
            )
        if "sentence" in views:
            encoders |= super().create_encoders()
        if "tower" in views:
            encoders["tower"] = self.backbone
        if multiview.second_encoder and "second" in views:
            checkpoint = self.resolve_checkpoint(multiview.second_encoder)
            template = find_prompt_template(checkpoint) if multiview.second_prompt is None else multiview.second_prompt
            prompt = format_prompt(template, self.settings.instruction)
            encoders["second"] = SentenceTransformerEncoder(checkpoint, compute, prompt, multiview.windows)
        if multiview.verdict_encoder and "verdict" in views:
            encoders["verdict"] = EntailmentEncoder(self.resolve_checkpoint(multiview.verdict_encoder), compute)
        return encoders

    def extract_features(self, texts: list[str]) -> Features:
        vectors = {name: self._encode_texts(encoder, texts) for name, encoder in self.encoders.items()}
        if "cloze" in vectors:
            cloze_vectors = np.split(vectors["cloze"], len(CLOZE_VIEWS), axis=1)
            vectors.update(zip(CLOZE_VIEWS, cloze_vectors, strict=True))
        features = {view: l2_normalize(vectors[view]) for view in get_view_weights(self.settings)}
        if self.settings.task.multi_label and self.settings.multiview.terms:
            # These import SciPy, which is slow, and which single-label prediction does not need.
            from vpt_pipeline.encoders.ngrams import count_hashed_terms
            from vpt_pipeline.methods.terms import project_term_counts

            features["terms"] = project_term_counts(count_hashed_terms(texts))
        return features

    def _encode_texts(self, encoder: TextEncoder, texts: list[str]) -> np.ndarray:
        """Return one vector per text.

        A sentence encoder that truncates, as in formats 1 and 2, encodes a long text in chunks whose vectors are
        summed, unless a cloze encoder is enabled too.
        """
        truncates = isinstance(encoder, SentenceTransformerEncoder) and not encoder.uses_windows
        if not truncates or "cloze" in self.encoders:
            return encoder.encode(texts)
        chunks_by_text = [_split_text(text) for text in texts]
        chunk_vectors = encoder.encode([chunk for chunks in chunks_by_text for chunk in chunks])
        offsets = np.cumsum([0, *map(len, chunks_by_text[:-1])])
        return np.add.reduceat(chunk_vectors, offsets)


@dataclass(frozen=True, eq=False)
class MultiviewHead(Head):
    """A linear classifier on the concatenated views, with optional kernel and term components."""

    centers: Mapping[str, np.ndarray]  # view -> the vector that is subtracted before scoring
    background_centers: Mapping[str, np.ndarray]  # view -> the mean of the background sentences
    view_weights: np.ndarray  # [views], in the field order of `ViewWeights`
    weights: np.ndarray  # [dimension, classes]
    bias: np.ndarray  # [classes]
    support_vectors: np.ndarray | None = None  # [examples, dimension]: the kernel's training embeddings
    dual_coefficients: np.ndarray | None = None  # [examples, classes]
    term_weights: np.ndarray | None = None  # [hashed terms, classes], in a multi-label task

    min_similarity = 0.15

    @property
    def class_count(self) -> int:
        return len(self.bias)

    def score(self, features: Features) -> np.ndarray:
        embeddings = self.embed_for_scoring(features)
        scores = embeddings @ self.weights + self.bias
        if self.term_weights is not None:
            scores += features["terms"] @ self.term_weights
        if self.support_vectors is None or self.dual_coefficients is None:
            return scores
        return scores + compute_rbf_kernel(embeddings, self.support_vectors) @ self.dual_coefficients

    def embed_for_scoring(self, features: Features) -> np.ndarray:
        """Return the embeddings [texts, dimension] that `weights` and the kernel apply to."""
        return self._embed_with_centers(features, self.centers)

    def embed_features(self, features: Features) -> np.ndarray:
        return self._embed_with_centers(features, self.background_centers)

    @classmethod
    def restore(cls, tensors: Tensors, featurizer: Featurizer, settings: Settings) -> Self:
        """Return the stored head, after checking that every view and the kernel have all of their tensors."""
        head = cls.from_tensors(tensors)
        views = [view for view in ViewWeights.model_fields if view in head.centers or view in head.background_centers]
        center_keys = [get_stored_key(cls, field) for field in ("centers", "background_centers")]
        required_keys = [f"{key}.{view}" for key in center_keys for view in views]
        if head.support_vectors is not None or head.dual_coefficients is not None:
            required_keys += [get_stored_key(cls, field) for field in ("support_vectors", "dual_coefficients")]
        check_tensor_keys(tensors, required_keys, optional=[key for key in tensors if "." not in key])
        if len(views) != len(head.view_weights):
            raise InvalidArtifactError(
                f"it has weights for {len(head.view_weights)} views, but tensors for {len(views)}"
            )
        return head

    def _embed_with_centers(self, features: Features, centers: Mapping[str, np.ndarray]) -> np.ndarray:
        views = [view for view in ViewWeights.model_fields if view in centers]
        view_weights = dict(zip(views, self.view_weights, strict=True))
        return concatenate_views(center_views(features, centers), view_weights)


def get_view_weights(settings: Settings) -> dict[str, float]:
    """Return the weight of each enabled view. The `ending` view requires masks on both sides of the text."""
    weights = settings.multiview.view_weights
    has_masks_on_both_sides = all("[MASK]" in side for side in settings.template.split("{text}"))
    if len(weights) > 1 and not has_masks_on_both_sides:
        weights.pop("ending", None)
    return weights


def center_views(features: Features, centers: Mapping[str, np.ndarray]) -> Views:
    """Subtract each view's center and renormalize. Empty `features` give no views."""
    if not features:
        return {}
    return {view: l2_normalize(features[view] - center) for view, center in centers.items()}


def concatenate_views(views: Views, weights: dict[str, float]) -> np.ndarray:
    """Return the views in `weights` as one matrix, each scaled by the square root of its normalized weight."""
    embeddings = np.concatenate([views[view] for view in weights], axis=1, dtype=np.float32)
    scales = np.sqrt(np.array(list(weights.values())) / sum(weights.values()), dtype=np.float32)
    embeddings *= np.repeat(scales, [views[view].shape[1] for view in weights])
    return embeddings


def _split_text(text: str) -> list[str]:
    """Split `text` into chunks of about equal length, near `CHUNK_CHARACTERS` at most, at spaces if it has any."""
    chunk_count = math.ceil(len(text) / CHUNK_CHARACTERS)
    if chunk_count <= 1:
        return [text]
    return textwrap.wrap(text, len(text) // chunk_count + MAX_WORD_LENGTH)
