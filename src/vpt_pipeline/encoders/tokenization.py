"""Conversion of texts to model inputs: template tokens, windows for long texts, and padding."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from vpt_pipeline.storage.names import get_stored_key

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TokenIds = list[int]

# One text for each class of character that a tokenizer may merge with the adjacent characters.
BOUNDARY_PROBE_TEXTS = ("a", "0", ".", "(", "中")


@dataclass(frozen=True)
class AdjacentText:
    """The template strings on each side of a text.

    A text is tokenized between them, because byte-pair encoding merges characters across the boundaries.
    """

    left: str = ""
    right: str = ""
    # Their tokens that are the same for every text. The others, such as the space before a word, belong to the text.
    left_ids: TokenIds = field(default_factory=list)
    right_ids: TokenIds = field(default_factory=list)

    @classmethod
    def from_strings(cls, tokenizer: Tokenizer, left: str, right: str) -> AdjacentText:
        """Find `left_ids` and `right_ids` as the tokens that all the `BOUNDARY_PROBE_TEXTS` have in common."""
        sequences = tokenize_texts(tokenizer, [left + probe + right for probe in BOUNDARY_PROBE_TEXTS])
        first = sequences[0]
        left_length = min(count_common_prefix(first, sequence) for sequence in sequences)
        right_length = min(count_common_prefix(first[::-1], sequence[::-1]) for sequence in sequences)
        return cls(left, right, first[:left_length], first[len(first) - right_length :])

    def tokenize(self, tokenizer: Tokenizer, texts: Sequence[str]) -> list[TokenIds]:
        """Tokenize each text between `left` and `right`, and return its ids without `left_ids` and `right_ids`."""
        sequences = tokenize_texts(tokenizer, [self.left + text + self.right for text in texts])
        if not (self.left or self.right):
            return sequences
        return [self._strip_adjacent_ids(sequence) for sequence in sequences]

    def _strip_adjacent_ids(self, sequence: TokenIds) -> TokenIds:
        sequence = sequence[count_common_prefix(sequence, self.left_ids) :]
        return sequence[: len(sequence) - count_common_prefix(sequence[::-1], self.right_ids[::-1])]


@dataclass(frozen=True)
class TokenTemplate:
    """The layout of a model's input sequence: `prefix_ids`, a window of text, `suffix_ids`, and padding."""

    prefix_ids: TokenIds
    suffix_ids: TokenIds
    pad_id: int
    max_length: int  # in tokens, including the prefix and the suffix
    lowercase: bool  # whether texts are lowercased before tokenization
    pads_to_max_length: bool = False
    truncates: bool = False  # whether a long text is truncated to one window
    adjacent_text: AdjacentText = field(default_factory=AdjacentText)  # its ids end the prefix and start the suffix

    @property
    def max_text_tokens(self) -> int:
        """The maximum length of a window."""
        return self.max_length - len(self.prefix_ids) - len(self.suffix_ids)

    def split_windows(self, token_ids: TokenIds) -> list[TokenIds]:
        """Split a text into the minimum number of windows of near-equal length or, if `truncates`, truncate it."""
        if self.truncates:
            return [token_ids[: self.max_text_tokens]]
        length = len(token_ids)
        count = max(1, -(-length // self.max_text_tokens))
        return [token_ids[length * index // count : length * (index + 1) // count] for index in range(count)]

    def get_sequence_length(self, window: TokenIds) -> int:
        """Return the length of the model input for `window`, before it is padded to match its batch."""
        if self.pads_to_max_length:
            return self.max_length
        return max(1, len(self.prefix_ids) + len(window) + len(self.suffix_ids))

    def build_batch(self, windows: Sequence[TokenIds]) -> tuple[np.ndarray, np.ndarray]:
        """Return the padded token ids and their attention mask, both [windows, positions]."""
        sequences = [self.prefix_ids + window + self.suffix_ids for window in windows]
        padded_length = max(map(self.get_sequence_length, windows))
        padded = [sequence + [self.pad_id] * (padded_length - len(sequence)) for sequence in sequences]
        mask = np.arange(padded_length) < np.array([[len(sequence)] for sequence in sequences])
        return np.array(padded, dtype=np.int64), mask.astype(np.int64)


def serialize_token_template(template: TokenTemplate) -> dict[str, Any]:
    """Return `template` as the JSON object that an export stores."""

    def serialize_fields(record: TokenTemplate | AdjacentText) -> dict[str, Any]:
        return {get_stored_key(type(record), name): value for name, value in vars(record).items()}

    nested_key = get_stored_key(TokenTemplate, "adjacent_text")
    return serialize_fields(template) | {nested_key: serialize_fields(template.adjacent_text)}


def deserialize_token_template(stored: dict[str, Any]) -> TokenTemplate:
    """Invert `serialize_token_template`. An unknown key raises `KeyError`."""

    def get_arguments(record_class: type, values: dict[str, Any]) -> dict[str, Any]:
        names = {get_stored_key(record_class, attribute.name): attribute.name for attribute in fields(record_class)}
        return {names[key]: value for key, value in values.items()}

    arguments = get_arguments(TokenTemplate, stored)
    adjacent_text = AdjacentText(**get_arguments(AdjacentText, arguments.pop("adjacent_text", {})))
    return TokenTemplate(**arguments, adjacent_text=adjacent_text)


def configure_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """Disable padding and truncation in place, and return `tokenizer`. Threads share it, so never reconfigure it."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # [MASK] or <s> in a user's text is tokenized as plain text
    return tokenizer


def find_special_tokens(tokenizer: Tokenizer) -> tuple[TokenIds, TokenIds]:
    """Return the special tokens that `tokenizer` adds before a text, and those that it adds after it."""
    encoding = tokenizer.encode("0")
    text_indices = [index for index, is_special in enumerate(encoding.special_tokens_mask) if not is_special]
    return encoding.ids[: text_indices[0]], encoding.ids[text_indices[-1] + 1 :]


def tokenize_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[TokenIds]:
    """Return each text's token ids, without special tokens."""
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]


def count_common_prefix[Item](first: Sequence[Item], second: Sequence[Item]) -> int:
    """Return the length of the longest common prefix of two sequences."""
    if first[: len(second)] == second:
        return len(second)
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (first_id, second_id) in pairs if first_id != second_id), len(first))
