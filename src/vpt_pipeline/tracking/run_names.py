"""Names for MLflow runs and models. MLflow's lists truncate a name, so it starts with what differs between runs."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vpt_pipeline.config.resolution import flatten_config, load_default_config, resolve_settings
from vpt_pipeline.config.settings import MODEL_SETTING_SUFFIXES, Settings
from vpt_pipeline.methods import get_method
from vpt_pipeline.methods.vpt.backbones import list_backbone_settings
from vpt_pipeline.study.design import get_dataset_name

_MAX_VALUE_CHARACTERS = 24
_MAX_OVERRIDES = 3
_MAIN_SETTINGS = ("alpha", "prompt_length", "k")
_ABBREVIATIONS = {"alpha": "α", "prompt_length": "N"}  # the paper's symbols


@dataclass(frozen=True)
class RunName:
    """The parts of a run's name."""

    prefix: str = ""  # the kind of run, unless it trains a model
    parts: dict[str, str] = field(default_factory=dict)  # parameter key -> text, in order of importance
    optional_keys: Collection[str] = ()  # the parts that are omitted beyond the first `_MAX_OVERRIDES`
    grid_keys: Collection[str] = ()  # the parts that are known to differ between runs

    def format(self, varying_keys: Collection[str] = ()) -> str:
        """Return the name, starting with the parts for `varying_keys`. "+2" stands for two omitted parts."""
        keys = sorted(self.parts, key=lambda key: (key not in self.grid_keys, key not in varying_keys))
        omitted_keys = [key for key in keys if key in self.optional_keys][_MAX_OVERRIDES:]
        words = [self.prefix, *(self.parts[key] for key in keys if key not in omitted_keys)]
        if omitted_keys:
            words.append(f"+{len(omitted_keys)}")
        return " ".join(words).strip()


def format_run_name(settings: Settings, pipeline_names: list[str]) -> str:
    """Return the name for a run of `pipeline_names` without regard to other runs, such as "vpt toutiao N=5 seed=3"."""
    return create_run_name(settings, pipeline_names).format()


def create_run_name(settings: Settings, pipeline_names: list[str]) -> RunName:
    """Return the name parts for a Kedro run of `pipeline_names`."""
    dataset_part = {"dataset": _truncate_value(get_dataset_name(settings.dataset))}
    if pipeline_names == ["predict"]:
        return RunName("predict", {"table": _truncate_value(Path(settings.table or "").name)})
    if pipeline_names == ["study"]:
        is_comparison = settings.study.compare or settings.study.grid
        return RunName("compare", dataset_part) if is_comparison else RunName("study")
    if pipeline_names == ["visual_prompts"]:
        keys = {"inversion", *list_backbone_settings(settings)}
        overrides = _format_overrides(settings, dict(flatten_config(settings.model_dump(mode="json", include=keys))))
        return RunName("prompts", dataset_part | overrides, overrides.keys())

    values = get_method(settings.method).get_effective_settings(settings, "k", "split", "test_rows", "text")
    overrides = _format_overrides(settings, values)
    grid_keys = [axis.partition("=")[0].strip() for axis in settings.study.grid]
    grid_parts = {key: _format_setting(key, values[key]) for key in grid_keys if key in values}
    parts = grid_parts | {"method": settings.method} | dataset_part | overrides | {"seed": f"seed={settings.seed}"}
    return RunName("", parts, overrides.keys() - grid_parts.keys(), grid_keys)


def create_fit_name(settings: Settings, method: str, table_name: str, model_name: str) -> RunName:
    """Return the name parts for `vpt fit`. `settings` are the requested ones, and `method` is the fitted model's."""
    values = get_method(settings.method).get_effective_settings(settings, "seed", "text")
    overrides = _format_overrides(settings, values)
    parts = {"out": _truncate_value(model_name), "method": method, "dataset": _truncate_value(table_name)}
    return RunName("", parts | overrides, overrides.keys())


def format_model_name(run_name: str) -> str:
    """Return `run_name` with an underscore for each character that MLflow forbids in a model's name."""
    return re.sub(r"""[/:.%"']""", "_", run_name)


def _format_overrides(settings: Settings, values: dict[str, Any]) -> dict[str, str]:
    """Return "key=value" for each of `values` that differs from its default, with `test_rows` last.

    The defaults are those of the run's dataset, method and towers. A non-default tower is itself listed.
    """
    base_settings = {"dataset": settings.dataset, "method": settings.method}
    text_tower, image_tower = {"backbone": settings.backbone}, {"image_encoder": settings.image_encoder}
    defaults = dict(flatten_config(resolve_settings(base_settings, text_tower, image_tower).model_dump(mode="json")))
    defaults["image_encoder"] = resolve_settings(base_settings, text_tower).image_encoder
    defaults["backbone"] = resolve_settings(base_settings).backbone
    keys = [key for key in values if values[key] != defaults[key]]
    keys.sort(key=lambda key: (key not in _MAIN_SETTINGS, key == "test_rows"))
    return {key: _format_setting(key, values[key]) for key in keys}


def _format_setting(key: str, value: Any) -> str:
    if value is None:
        text = "null"
    elif key.endswith(MODEL_SETTING_SUFFIXES):
        short_names = (name for name, spec in load_default_config("backbones").items() if spec["checkpoint"] == value)
        text = next(short_names, Path(value).name)
    else:
        text = f"{value:g}" if isinstance(value, float) else str(value)
    return f"{_ABBREVIATIONS.get(key, key)}={_truncate_value(text)}"


def _truncate_value(text: str) -> str:
    """Omit the middle of a long `text`. File names and checkpoints often differ only at their end."""
    half_length = _MAX_VALUE_CHARACTERS // 2
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[: half_length - 1]}…{text[-half_length:]}"
