"""The base class of text encoders, which handles caching, windows for long texts, and batching.

This module does not import torch, so cached texts and exported models do not require it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np

from vpt_pipeline.config.settings import ComputeSettings
from vpt_pipeline.encoders.cache import get_or_compute_vectors
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.precision import resolve_precision
from vpt_pipeline.encoders.tokenization import TokenIds, TokenTemplate
from vpt_pipeline.progress import create_progress_bar
from vpt_pipeline.storage.hashing import hash_values
from vpt_pipeline.storage.names import get_encoder_name

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from vpt_pipeline.encoders.onnx_runtime import OnnxFiles
    from vpt_pipeline.encoders.pretrained import TokenizerInfo

CACHE_WRITE_BATCH_SIZE = 1024  # texts encoded between two writes to the cache


class EncoderNetwork(Protocol):
    """The interface that the torch and ONNX back ends share."""

    max_batch_tokens: int
    thread_count: int  # the number of batches that may run concurrently
    # If False, each batch has one sequence length, so a text's rounding error does not depend on the other texts.
    allows_padding: bool

    def run(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return embeddings [rows, dimension] for token ids and their attention mask, both [rows, positions]."""


class TextEncoder(ABC):
    """A frozen model that maps each text to one vector. The tokenizer and the weights load on first use."""

    lowercase: ClassVar[bool] = False  # whether the default token template lowercases texts

    def __init__(self, checkpoint: Checkpoint, compute: ComputeSettings, **identity_options: object) -> None:
        """`identity_options` must hold every other value that affects the vectors, since they key the cache."""
        self.checkpoint = checkpoint
        self.compute = compute
        # Exports name their files by this hash, so its inputs, including the options' keys, must never change.
        self.identity = hash_values(1, get_encoder_name(type(self)), checkpoint.revision, identity_options)[:16]
        self.cache_scope = self.identity
        # A featurizer replaces this callback to run the encoder on ONNX Runtime.
        self.find_onnx_files: Callable[[], OnnxFiles | None] = lambda: None

    @abstractmethod
    def load_network(self) -> EncoderNetwork:
        """Load the torch network that maps token ids to embeddings."""

    def load_token_template(self) -> TokenTemplate:
        """Return the tokens around a text: by default, only the tokenizer's special tokens."""
        from vpt_pipeline.encoders.pretrained import get_max_length

        info = self.tokenizer_info
        max_length = get_max_length(self.checkpoint)
        return TokenTemplate(info.prefix_ids, info.suffix_ids, info.pad_id, max_length, self.lowercase)

    def load_tokenizer(self) -> Tokenizer:
        return self.tokenizer_info.tokenizer

    @property
    def shared_graph_encoder(self) -> TextEncoder:
        """The encoder whose ONNX graph also computes this encoder's vectors, given `constant_inputs`."""
        return self

    @property
    def constant_inputs(self) -> dict[str, list[int]]:
        """The ONNX graph's inputs other than the token ids and the attention mask."""
        return {}

    @cached_property
    def onnx_files(self) -> OnnxFiles | None:
        """The files that the encoder runs from, or None if it runs on torch."""
        return self.find_onnx_files()

    @cached_property
    def token_template(self) -> TokenTemplate:
        return self.onnx_files.token_template if self.onnx_files else self.load_token_template()

    @cached_property
    def network(self) -> EncoderNetwork:
        return self.onnx_files.network if self.onnx_files else self.load_network()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.onnx_files.tokenizer if self.onnx_files else self.load_tokenizer()

    @property
    def tokenizer_info(self) -> TokenizerInfo:
        from vpt_pipeline.encoders.pretrained import load_tokenizer_info

        return load_tokenizer_info(self.checkpoint)

    @property
    def precision(self) -> str:
        """The resolved numeric precision, which is part of each cache key."""
        return self.onnx_files.precision if self.onnx_files else resolve_precision(self.compute)

    def apply_casing(self, texts: Sequence[str]) -> Sequence[str]:
        """Return `texts`, lowercased if the token template requires it."""
        return [text.lower() for text in texts] if self.token_template.lowercase else texts

    def tokenize(self, texts: Sequence[str]) -> list[TokenIds]:
        """Return the token ids that each text has inside the template, without the template's own tokens."""
        return self.token_template.adjacent_text.tokenize(self.tokenizer, self.apply_casing(texts))

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """Return embeddings [texts, dimension], from the cache where possible. A long text's windows are averaged."""
        scope = self.cache_scope + self.precision
        chunk_vectors = []
        with create_progress_bar(len(texts), f"Encoding with {Path(self.checkpoint.name).name}", "texts") as bar:
            compute_vectors = partial(self._compute_vectors, report_progress=bar.update)
            for start in range(0, len(texts), CACHE_WRITE_BATCH_SIZE):
                chunk = texts[start : start + CACHE_WRITE_BATCH_SIZE]
                chunk_vectors.append(get_or_compute_vectors(scope, chunk, compute_vectors))
                bar.update(start + len(chunk) - bar.n)  # cache hits and duplicates
        return np.concatenate(chunk_vectors)

    def _compute_vectors(self, texts: list[str], report_progress: Callable[[int], object]) -> np.ndarray:
        """Encode `texts` without the cache, and call `report_progress` with each batch's text count."""
        windows_by_text = [self.token_template.split_windows(token_ids) for token_ids in self.tokenize(texts)]
        windows = [window for text_windows in windows_by_text for window in text_windows]
        window_counts = np.array([len(text_windows) for text_windows in windows_by_text])
        offsets = np.cumsum(window_counts) - window_counts
        vectors_by_index: dict[int, np.ndarray] = {}
        for window_indices, vectors in self._run_batches(windows):
            vectors_by_index.update(zip(window_indices, vectors, strict=True))
            report_progress(int(np.isin(window_indices, offsets).sum()))
        window_vectors = np.stack([vectors_by_index[index] for index in range(len(windows))])
        return np.add.reduceat(window_vectors, offsets) / window_counts[:, None]

    def _run_batches(self, windows: list[TokenIds]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yield each batch's indices into `windows`, and its embeddings."""
        network, template = self.network, self.token_template
        lengths = [template.get_sequence_length(window) for window in windows]
        batches = batch_by_length(lengths, network.max_batch_tokens, network.allows_padding)

        def run_batch(indices: list[int]) -> tuple[list[int], np.ndarray]:
            return indices, network.run(*template.build_batch([windows[index] for index in indices]))

        if network.thread_count == 1:
            yield from map(run_batch, batches)
            return
        with ThreadPoolExecutor(network.thread_count) as pool:
            yield from pool.map(run_batch, batches, buffersize=2 * network.thread_count)


def batch_by_length(lengths: Sequence[int], max_tokens: int, allow_padding: bool = True) -> Iterator[list[int]]:
    """Yield batches of indices into `lengths`, longest sequences first, to minimize padding.

    A batch has one sequence, or at most `max_tokens` tokens with its padding. Without `allow_padding`, all its
    sequences have the same length.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        max_length = lengths[order[start]]
        batch_size = max(1, max_tokens // max(max_length, 1))
        batch = order[start : start + batch_size]
        if not allow_padding:
            batch = [index for index in batch if lengths[index] == max_length]
        start += len(batch)
        yield batch
