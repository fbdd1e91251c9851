"""The base class of heads: immutable arrays, with the arithmetic that turns features into logits."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from vpt_pipeline.encoders.features import Features
from vpt_pipeline.storage.artifact import Tensors, add_key_prefix, check_tensor_keys, select_by_key_prefix
from vpt_pipeline.storage.names import get_stored_key

if TYPE_CHECKING:
    from vpt_pipeline.config.settings import Settings
    from vpt_pipeline.encoders.featurizer import Featurizer


@dataclass(frozen=True, eq=False)
class FrozenArrays:
    """A frozen dataclass whose arrays, and mappings of arrays, are read-only and can be stored as tensors."""

    def __post_init__(self) -> None:
        for name, value in self._get_field_values().items():
            object.__setattr__(self, name, _make_read_only(value))

    def to_tensors(self) -> Tensors:
        """Return the arrays by stored key. The entries of a mapping are stored as FIELD.KEY."""
        tensors: Tensors = {}
        for name, value in self._get_field_values().items():
            key = get_stored_key(type(self), name)
            if isinstance(value, np.ndarray):
                tensors[key] = value
            elif isinstance(value, Mapping):
                tensors |= add_key_prefix(key, dict(value))
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Tensors, **non_array_fields: Any) -> Self:
        """Invert `to_tensors`. Raise `InvalidArtifactError` if a field without a default has no tensor."""
        fields_by_key = {
            get_stored_key(cls, field.name): field for field in fields(cls) if field.name not in non_array_fields
        }
        values_by_key = {}
        for key in fields_by_key:
            value = select_by_key_prefix(key, tensors) or tensors.get(key)
            if value is not None:
                values_by_key[key] = value
        required_keys = [
            key for key, field in fields_by_key.items() if field.default is field.default_factory is MISSING
        ]
        check_tensor_keys(values_by_key, required_keys, optional=fields_by_key)
        array_fields = {fields_by_key[key].name: value for key, value in values_by_key.items()}
        return cls(**array_fields, **non_array_fields)

    def __reduce__(self) -> tuple[Any, ...]:
        # A mapping proxy cannot be pickled, and unpickled arrays must pass through `__post_init__` again.
        values = (dict(value) if isinstance(value, Mapping) else value for value in self._get_field_values().values())
        return type(self), tuple(values)

    def _get_field_values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False)
class Head(FrozenArrays, ABC):
    """The parameters that a method has learned. A subclass is a frozen dataclass of arrays."""

    # The out-of-scope threshold for a class with at most one example: the minimum cosine similarity between a text's
    # `embed_features` and the class's centroid. The default, -1, rejects nothing.
    min_similarity: ClassVar[float] = -1

    @property
    def class_count(self) -> int | None:
        """The number of columns that `score` returns, if the arrays determine it. Loading validates it."""
        return None

    @abstractmethod
    def score(self, features: Features) -> np.ndarray:
        """Return logits [texts, classes]."""

    @abstractmethod
    def embed_features(self, features: Features) -> np.ndarray:
        """Return unit vectors [texts, dimension] whose cosine measures topical similarity.

        The out-of-scope detector and `vpt suggest` use them.
        """

    def score_and_embed(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """Return `score` and `embed_features` together. Override it if the two share computation."""
        return self.score(features), self.embed_features(features)

    @classmethod
    def restore(cls, tensors: Tensors, featurizer: Featurizer, settings: Settings) -> Self:
        """Return the head that was saved as `tensors`. Override it if the head has fields that are not arrays."""
        return cls.from_tensors(tensors)


def _make_read_only(value: Any) -> Any:
    """Return a read-only view of an array or a mapping of arrays, and any other value unchanged."""
    if isinstance(value, Mapping):
        return MappingProxyType({key: _make_read_only(item) for key, item in value.items()})
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value
