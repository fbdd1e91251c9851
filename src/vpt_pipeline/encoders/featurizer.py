"""The base class of featurizers, which preprocess texts and run a method's encoders on them.

A featurizer is independent of classes and labels, so seeds, folds and refits all reuse its output.
"""

import unicodedata
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.normalization import normalize_text, strip_markup
from vpt_pipeline.encoders.base import TextEncoder
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.features import Features
from vpt_pipeline.encoders.onnx_runtime import OnnxFiles
from vpt_pipeline.encoders.quantized_cache import load_quantized_files, should_quantize
from vpt_pipeline.errors import wrap_import_errors

FLOAT32_OVERRIDES: dict[str, Any] = {"compute.precision": "float32", "compute.recheck": 0}
EXPORT_OVERRIDES = FLOAT32_OVERRIDES | {"compute.device": "cpu"}


class Featurizer:
    """A callable that maps texts to `Features`: by default, each encoder's embeddings under that encoder's name.

    A subclass overrides `create_encoders`, `extract_features`, or both. An instance is thread-safe, and is pickled
    as its constructor arguments.
    """

    length_setting: ClassVar[str] = "text.max_characters"  # the setting that limits the length of a text
    quantizable_encoders: ClassVar[tuple[str, ...]] = ()  # names of the encoders that may run in int8 on a CPU

    def __init__(
        self,
        settings: Settings,
        revisions: dict[str, str] | None = None,
        normalizes_text: bool = True,
        onnx_directory: Path | None = None,
    ) -> None:
        """Create the encoders. Their weights load on first use, or immediately if `onnx_directory` is given.

        revisions: pinned revisions by model name. Any other model is pinned to its current revision.
        normalizes_text: False for a model of format 1, which applies only NFC and tokenizes its template separately.
        onnx_directory: the directory of an export's ONNX encoders.
        """
        self.settings = settings
        self.revisions = dict(revisions or {})
        self.normalizes_text = normalizes_text
        self.onnx_directory = onnx_directory
        self.encoders = self.create_encoders()
        for name, encoder in self.encoders.items():
            encoder.find_onnx_files = partial(self._find_onnx_files, name)
        if onnx_directory:
            self.load_encoders()

    def create_encoders(self) -> dict[str, TextEncoder]:
        """Return the frozen encoders by name, without loading their weights."""
        return {}

    def extract_features(self, texts: list[str]) -> Features:
        """Return the features of a non-empty list of preprocessed texts."""
        return {name: encoder.encode(texts) for name, encoder in self.encoders.items()}

    def __call__(self, texts: Sequence[str]) -> Features:
        return self.encode_visible_texts([self.get_visible_text(text) for text in texts])

    @wrap_import_errors()
    def encode_visible_texts(self, texts: list[str]) -> Features:
        """Return the features of `texts` that `get_visible_text` has already stripped of markup."""
        max_characters = self.settings.text.max_characters
        return self.extract_features([self._normalize_text(text[:max_characters]) for text in texts]) if texts else {}

    def preprocess_text(self, text: str) -> str:
        """Return `text` as the encoders receive it: without markup, truncated and normalized."""
        return self._normalize_text(self.get_encoded_text(text))

    def _normalize_text(self, text: str) -> str:
        return normalize_text(text) if self.normalizes_text else unicodedata.normalize("NFC", text)

    def get_encoded_text(self, text: str) -> str:
        """Return the first `text.max_characters` visible characters of `text`, with their line breaks."""
        return self.get_visible_text(text)[: self.settings.text.max_characters]

    def get_visible_text(self, text: str) -> str:
        """Return `text` without its HTML markup, if `text.strip_markup` is set."""
        return strip_markup(text) if self.settings.text.strip_markup else text

    def count_truncated_texts(self, texts: Sequence[str]) -> int:
        """Return the number of texts that exceed the limit that `length_setting` names."""
        limit = self.settings.text.max_characters
        return sum(len(text) > limit and len(self.get_visible_text(text)) > limit for text in texts)

    def resolve_checkpoint(self, name: str) -> Checkpoint:
        """Return the pretrained model `name` at its pinned revision. The first call pins the current revision."""
        if name not in self.revisions:
            self.revisions[name] = Checkpoint.find(name).revision
        return Checkpoint(name, self.revisions[name])

    @wrap_import_errors()
    def load_encoders(self) -> None:
        """Load each encoder's tokenizer and weights eagerly."""
        for encoder in self.encoders.values():
            _ = encoder.token_template, encoder.tokenizer, encoder.network

    def uses_int8(self, name: str) -> bool:
        """Return whether the encoder `name` is quantized. Format 1 never is, so that its predictions do not change."""
        return name in self.quantizable_encoders and self.normalizes_text and should_quantize(self.encoders[name])

    @property
    def uses_bfloat16(self) -> bool:
        """Whether any encoder runs in bfloat16, so that low-margin predictions need `float32_featurizer`.

        int8 is excluded, because the recheck requires torch and int8 inference does not.
        """
        return any(encoder.precision == "bfloat16" for encoder in self.encoders.values())

    @cached_property
    def float32_featurizer(self) -> Self:
        return self.with_settings(FLOAT32_OVERRIDES)

    def with_settings(self, overrides: dict[str, Any]) -> Self:
        """Return a featurizer with `overrides` applied and the same revisions. It does not use `onnx_directory`."""
        return type(self)(override_settings(self.settings, overrides), self.revisions, self.normalizes_text)

    def _find_onnx_files(self, name: str) -> OnnxFiles | None:
        encoder = self.encoders[name]
        if self.onnx_directory:
            return OnnxFiles(self.onnx_directory, encoder.identity)
        if self.uses_int8(name):
            return load_quantized_files(encoder, lambda: self.with_settings(EXPORT_OVERRIDES).encoders[name])
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.settings, self.revisions, self.normalizes_text, self.onnx_directory)
