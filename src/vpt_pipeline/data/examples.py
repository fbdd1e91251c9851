"""The containers of labelled texts: `Examples`, and `Corpus` for the splits of a dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from vpt_pipeline.tables.provenance import LabelSource, select_sample_indices

Classes = dict[str, str]  # class name -> description, which may be empty; the order defines the class indices


@dataclass(frozen=True)
class Examples:
    """Labelled texts with their provenance. Equality compares only `texts` and `labels`."""

    texts: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    row_numbers: list[int] = field(default_factory=list, compare=False)  # shown in messages; by default 0, 1, ...
    label_sources: list[LabelSource] = field(default_factory=list, compare=False)  # empty means all TYPED
    text_column: str | None = field(default=None, compare=False)
    label_column: str | None = field(default=None, compare=False)
    notes: list[str] = field(default_factory=list, compare=False)  # messages about how the table was read

    def __post_init__(self) -> None:
        if not self.row_numbers:
            object.__setattr__(self, "row_numbers", list(range(len(self.texts))))

    def __len__(self) -> int:
        return len(self.texts)

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[str, str]]) -> Examples:
        """Build examples from (text, label) pairs."""
        pairs = list(pairs)
        return cls([text for text, _ in pairs], [label for _, label in pairs])

    def iterate_pairs(self) -> Iterable[tuple[str, str]]:
        """Return an iterator of (text, label) pairs."""
        return zip(self.texts, self.labels, strict=True)

    def take(self, indices: Iterable[int]) -> Examples:
        """Return the examples at `indices`, with their row numbers and label sources."""
        indices = list(indices)
        return replace(
            self,
            texts=[self.texts[index] for index in indices],
            labels=[self.labels[index] for index in indices],
            row_numbers=[self.row_numbers[index] for index in indices],
            label_sources=[self.label_sources[index] for index in indices] if self.label_sources else [],
        )

    def drop_provenance(self) -> Examples:
        """Return only the texts and labels, with row numbers from 0."""
        return Examples(self.texts, self.labels)

    def get_sample_indices(self) -> list[int]:
        """Return the indices of the examples that count as a random sample, as an accuracy interval requires."""
        return select_sample_indices(self.label_sources) if self.label_sources else list(range(len(self)))

    def encode_labels(self, class_names: Sequence[str] | Classes) -> np.ndarray:
        """Return each label's index in `class_names`, for a single-label task."""
        class_indices = {name: index for index, name in enumerate(class_names)}
        return np.array([class_indices[label] for label in self.labels], dtype=np.int64)


@dataclass(frozen=True)
class Corpus:
    """A dataset's classes and splits. `split_corpus` fills an empty `validation` or `test` split from `train`."""

    classes: Classes
    train: Examples
    validation: Examples = field(default_factory=Examples)
    test: Examples = field(default_factory=Examples)
    unlabelled: list[str] = field(default_factory=list)
    split_ratios: tuple[int, int, int] = (8, 1, 1)  # for dividing `train` into training, validation and test
    min_train_per_class: int = 0  # the validation split shrinks to leave this many training examples
