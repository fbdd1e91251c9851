"""Static word vectors for a student model, derived from a sentence encoder's input embedding table."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from safetensors import safe_open

from vpt_pipeline.config.settings import ComputeSettings
from vpt_pipeline.data.normalization import is_wordless, normalize_text
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.instructed import WEIGHTS_FILE
from vpt_pipeline.encoders.ngrams import STEM_LENGTH, hash_terms
from vpt_pipeline.encoders.onnx_runtime import load_tokenizer
from vpt_pipeline.encoders.sentence import SentenceTransformerEncoder
from vpt_pipeline.encoders.tokenization import TokenIds, tokenize_texts

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_UNSEEN_WORDS = 25_000  # taken from the encoder's vocabulary, in addition to the words of the texts
TABLE_KEY_SUFFIXES = ("word_embeddings.weight", "embed_tokens.weight")
NUMPY_DTYPES = ("F16", "F32")  # NumPy has no bfloat16
CHUNK_ROWS = 8192  # rows of the embedding table that are memory-mapped at a time


class WordVectors(NamedTuple):
    """One vector per word, keyed by the word's hash from `hash_terms`."""

    hashes: np.ndarray  # sorted
    vectors: np.ndarray  # [hashes, dimension]
    lexical_terms: np.ndarray  # sorted hashes of the words that contain a letter, and of the stems in the texts


class TokenTable(NamedTuple):
    """An encoder's input embedding table, whose rows are read on demand."""

    tokenizer: Tokenizer
    token_count: int
    read_rows: Callable[[np.ndarray], np.ndarray]  # maps ascending token ids to float32 [ids, dimension]


def build_word_vectors(checkpoint: Checkpoint, compute: ComputeSettings, texts: Sequence[str]) -> WordVectors:
    """Return vectors for the words of normalized `texts`, and for vocabulary words that use the same characters.

    A word's vector is the sum of its tokens' input embeddings.
    """
    table = open_token_table(checkpoint, compute)
    tokenizer = table.tokenizer
    token_count = min(table.token_count, tokenizer.get_vocab_size())
    decoded_tokens = tokenizer.decode_batch([[token_id] for token_id in range(token_count)])
    vocabulary = [normalize_text(token) for token in decoded_tokens]

    joined_texts = " ".join(texts).lower()
    character_counts = Counter(joined_texts)
    alphanumeric_text = "".join(character if character.isalnum() else " " for character in joined_texts)
    text_words = {*character_counts, *alphanumeric_text.split()} - {" "}
    words_by_hash = _index_words_by_hash(_rank_vocabulary_words(vocabulary, character_counts), MAX_UNSEEN_WORDS)
    words_by_hash |= _index_words_by_hash(sorted(text_words), len(text_words))

    hashes = sorted(words_by_hash)
    sequences = tokenize_texts(tokenizer, [words_by_hash[word_hash] for word_hash in hashes])
    # Drop the tokens that decode to nothing, such as a word-start marker on its own.
    sequences = [[token_id for token_id in sequence if vocabulary[token_id]] for sequence in sequences]
    vectors = _sum_token_embeddings(table, sequences)

    _, _, stems = hash_terms([word for word in text_words if word[:STEM_LENGTH].isalpha()])
    lexical_hashes = [word_hash for word_hash, word in words_by_hash.items() if not is_wordless(word)]
    lexical_terms = np.union1d(np.array(lexical_hashes, np.int64), stems.hashes)
    return WordVectors(np.array(hashes, np.int64), vectors, lexical_terms)


def open_token_table(checkpoint: Checkpoint, compute: ComputeSettings) -> TokenTable:
    """Return the table from the safetensors file or, for any other layout or dtype, from the loaded model."""
    directory = checkpoint.directory_with_modules
    weights_path, tokenizer_path = directory / WEIGHTS_FILE, directory / "tokenizer.json"
    if weights_path.is_file() and tokenizer_path.is_file():
        with safe_open(weights_path, "numpy") as file:
            keys = [key for key in file.keys() if key.endswith(TABLE_KEY_SUFFIXES)]  # noqa: SIM118
            if len(keys) == 1 and (tensor := file.get_slice(keys[0])).get_dtype() in NUMPY_DTYPES:
                token_count, dimension = tensor.get_shape()
                read_rows = partial(_read_rows, weights_path, keys[0], dimension)
                return TokenTable(load_tokenizer(tokenizer_path), token_count, read_rows)
    network = SentenceTransformerEncoder(checkpoint, compute).load_network()
    embeddings = network.get_input_embeddings()
    return TokenTable(network.tokenizer, len(embeddings), embeddings.__getitem__)


def _read_rows(path: Path, key: str, dimension: int, token_ids: np.ndarray) -> np.ndarray:
    """Read rows of the tensor `key` one chunk at a time, to limit resident memory."""
    rows = np.empty((len(token_ids), dimension), np.float32)
    chunk_indices = token_ids // CHUNK_ROWS
    for chunk_index in np.unique(chunk_indices):
        is_in_chunk = chunk_indices == chunk_index
        ids = token_ids[is_in_chunk]
        with safe_open(path, "numpy") as file:  # closing the file unmaps the chunk's pages
            rows[is_in_chunk] = file.get_slice(key)[int(ids[0]) : int(ids[-1]) + 1][ids - ids[0]]
    return rows


def _rank_vocabulary_words(vocabulary: list[str], character_counts: Counter[str]) -> list[str]:
    """Return the alphanumeric words whose characters all occur, by descending count of their rarest character."""
    words = [word for word in dict.fromkeys(token.lower() for token in vocabulary) if word.isalnum()]
    min_counts = {word: min(map(character_counts.__getitem__, word)) for word in words}
    return sorted((word for word in words if min_counts[word]), key=lambda word: -min_counts[word])


def _index_words_by_hash(words: list[str], max_count: int) -> dict[int, str]:
    """Return the first `max_count` of the `words` that are exactly one unigram or one bigram, keyed by its hash."""
    unigrams, bigrams, _ = hash_terms(words)
    unigram_counts = np.bincount(unigrams.text_indices, minlength=len(words))
    hashes = np.zeros(len(words), np.int64)
    for terms in (unigrams, bigrams):
        hashes[terms.text_indices] = terms.hashes
    indices = np.flatnonzero((unigram_counts == 1) | (unigram_counts == 2))[:max_count]
    return {int(hashes[index]): words[index] for index in indices}


def _sum_token_embeddings(table: TokenTable, sequences: list[TokenIds]) -> np.ndarray:
    """Return the sum of each sequence's input embeddings, [sequences, dimension]."""
    token_ids = np.unique(np.fromiter(chain.from_iterable(sequences), np.int64))
    embeddings = table.read_rows(token_ids)
    vectors = np.zeros((len(sequences), embeddings.shape[1]), np.float32)
    for vector, sequence in zip(vectors, sequences, strict=True):
        vector[:] = embeddings[np.searchsorted(token_ids, sequence)].sum(axis=0)
    return vectors
