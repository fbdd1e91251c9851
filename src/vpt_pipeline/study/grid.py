"""A grid of settings: parsing `study.grid`, enumerating its points, and finding the axes that a method ignores."""

import csv
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, Self

from vpt_pipeline.config.resolution import ConfigTree, flatten_config, load_default_config
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.errors import VptError, describe_unknown_name, format_list

MAX_GRID_POINTS = 200
# The settings that cannot be an axis, with the remedy.
_RESERVED_SETTINGS = {
    "dataset": "Run one comparison for each dataset",
    "method": "Repeat --method (in Kedro, set study.compare)",
    "seed": "Every point runs on several seeds; set their number with --seeds (in Kedro, study.seeds)",
}


@dataclass(frozen=True)
class GridPoint:
    """A method with one value of each axis."""

    method: str
    values: dict[str, str]  # by setting, as the user wrote them

    @property
    def name(self) -> str:
        """The name of the point's arm, such as "vpt alpha=0.5 prompt_length=1"."""
        return " ".join([self.method, *map("=".join, self.values.items())])

    @property
    def overrides(self) -> dict[str, Any]:
        return {"method": self.method} | {setting: _parse_value(setting, text) for setting, text in self.values.items()}


@dataclass(frozen=True)
class Grid:
    """The Cartesian product of `methods` and `axes`. Without axes, it has one point per method."""

    methods: list[str]
    axes: dict[str, list[str]]  # the values of each setting, as the user wrote them

    @classmethod
    def parse(cls, methods: Sequence[str], axis_texts: Sequence[str]) -> Self:
        """Return the grid for `axis_texts` such as "alpha=0,0.5,1". The values are not validated."""
        axes: dict[str, list[str]] = {}
        for setting, values in map(_parse_axis, axis_texts):
            if setting in axes:
                raise VptError(f"The grid lists {setting} twice. Put all its values in one SETTING=VALUE,VALUE.")
            axes[setting] = values
        grid = cls(list(dict.fromkeys(methods)), axes)
        if (point_count := len(grid.methods) * math.prod(map(len, axes.values()))) > MAX_GRID_POINTS:
            raise VptError(
                f"The grid has {point_count:,} combinations of methods and values, and the limit is {MAX_GRID_POINTS}. "
                "Start with a coarser grid; a later one in the same output directory reuses its runs."
            )
        return grid

    @property
    def points(self) -> list[GridPoint]:
        """All points. The last axis varies fastest, and the method slowest."""
        return [
            GridPoint(method, dict(zip(self.axes, values, strict=True)))
            for method, *values in product(self.methods, *self.axes.values())
        ]

    def validate_values(self, resolve_settings: Callable[[ConfigTree], Settings]) -> None:
        """Raise `VptError` for an invalid value, or two values that resolve to the same one."""
        first_point = self.points[0]
        for setting, texts in self.axes.items():
            texts_by_value: dict[str, str] = {}
            for text in texts:
                point = GridPoint(first_point.method, first_point.values | {setting: text})
                value = repr(dict(flatten_config(resolve_settings(point.overrides).model_dump()))[setting])
                if value in texts_by_value:
                    raise VptError(
                        f"The grid's values {texts_by_value[value]!r} and {text!r} of {setting} are equal. Remove one."
                    )
                texts_by_value[value] = text

    def find_ignored_axes(self, cell_keys: Mapping[str, tuple[str, ...]]) -> dict[str, set[str]]:
        """Return, by method, the axes whose value never changes its cells. `cell_keys` is keyed by `GridPoint.name`.

        Raise `VptError` if every method ignores an axis.
        """
        ignored_axes = {
            method: {name for name, texts in self.axes.items() if len(texts) > 1} for method in self.methods
        }
        for point in self.points:
            for setting, texts in self.axes.items():
                first_point = GridPoint(point.method, point.values | {setting: texts[0]})
                if cell_keys[point.name] != cell_keys[first_point.name]:
                    ignored_axes[point.method].discard(setting)
        if unread_settings := set.intersection(*ignored_axes.values()):
            raise VptError(
                f"{format_list(sorted(unread_settings))} cannot affect the scores of {format_list(self.methods)} with "
                "this dataset and these settings. Remove it from the grid, or add a method that reads it."
            )
        return ignored_axes


def _parse_axis(axis_text: str) -> tuple[str, list[str]]:
    """Return the setting and the values of "SETTING=VALUE,VALUE". The values are one CSV record."""
    setting, _, record = map(str.strip, axis_text.partition("="))
    try:
        texts = [text.strip() for text in next(csv.reader([record], skipinitialspace=True, strict=True))]
    except csv.Error:
        texts = []
    if not (setting and texts and all(texts)):
        raise VptError(
            f"A grid axis must have the form SETTING=VALUE,VALUE, as in alpha=0,0.5,1, got {axis_text!r}. "
            "A value cannot be empty, and one with a comma needs double quotes."
        )
    if remedy := _RESERVED_SETTINGS.get(setting):
        raise VptError(f"{setting} cannot be a grid axis. {remedy}.")
    if setting not in _get_default_values():
        raise VptError(describe_unknown_name("setting", setting, _get_default_values()))
    return setting, texts


def _parse_value(setting: str, text: str) -> Any:
    """Return None for "null", a list for a list-valued setting, and otherwise `text`, which `Settings` converts."""
    if isinstance(_get_default_values()[setting], list):
        with suppress(ValueError):
            return json.loads(text)
    return None if text == "null" else text


@cache
def _get_default_values() -> dict[str, Any]:
    """Return the default of every setting, by dotted name."""
    return dict(flatten_config(load_default_config("parameters")))
