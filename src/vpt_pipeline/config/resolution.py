"""Resolution of layered configuration into validated `Settings`.

The caller's layers override conf/base/parameters.yml. A value that is still null then takes the default of the
dataset or of the backbone.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from pydantic import ValidationError

from vpt_pipeline.config.paths import RESOURCE_ROOT
from vpt_pipeline.config.settings import MODEL_SETTING_SUFFIXES, Settings
from vpt_pipeline.errors import VptError, describe_undecodable_path, describe_unknown_name

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

ConfigTree = Mapping[str, Any]  # keys may be nested or dotted, as in {"inversion.steps": 300}

GENERIC_TEMPLATE = "这是关于[MASK][MASK]的内容：{text}。很[MASK]。"
DATASET_DEFAULTS = {"k": 16, "prompt_length": 10, "template": "generic"}  # where datasets.yml gives no value
STUDENT_PRESET = "fast"


@cache
def load_default_config(name: str) -> ConfigTree:
    """Return the contents of the bundled conf/base/`name`.yml. The result is cached, so do not modify it."""
    return yaml.load((RESOURCE_ROOT / "conf" / "base" / f"{name}.yml").read_bytes(), yaml.SafeLoader)


def resolve_settings(
    *layers: ConfigTree, datasets: ConfigTree | None = None, backbones: ConfigTree | None = None
) -> Settings:
    """Merge `layers` over the defaults, with later layers taking precedence, and validate the result.

    `datasets` and `backbones` replace the contents of the bundled datasets.yml and backbones.yml.
    """
    datasets = datasets or load_default_config("datasets")
    backbones = backbones or load_default_config("backbones")
    values = merge_configs(load_default_config("parameters"), *layers)

    default_backbone = "stitched" if values["method"] == "vpt" else "siglip2"
    backbone = _find_backbone(values["backbone"] or default_backbone, backbones)
    if values["image_encoder"]:
        values["image_encoder"] = _find_backbone(values["image_encoder"], backbones)["checkpoint"]

    backbone_defaults = backbone.get("defaults", {})
    is_stitched = values["image_encoder"] or backbone_defaults.get("image_encoder")
    family = load_default_config("backbones")["stitched_bert" if is_stitched else "siglip2"]
    family_defaults = {name: value for name, value in family["defaults"].items() if name != "tower"}
    dataset = datasets.get(str(values["dataset"]), {})
    for defaults in (
        dataset.get("defaults", {}),
        backbone_defaults,
        family_defaults,
        {"prompt_length": dataset.get("prompt_length")},
        DATASET_DEFAULTS,
    ):
        values = _fill_nulls(values, defaults)

    values["backbone"] = backbone["checkpoint"]
    if values["template"] == "generic":
        values["template"] = GENERIC_TEMPLATE
    return _validate_settings(merge_configs(values, dict(_resolve_model_paths(values))))


def resolve_preset(base: ConfigTree, preset: str | None, overrides: ConfigTree) -> tuple[Settings, Settings | None]:
    """Resolve the layers `base`, `preset` and `overrides`, and return the settings and the teacher's settings.

    Only `STUDENT_PRESET` has a teacher, whose settings omit the preset layer.
    """
    presets = load_default_config("presets")
    if preset is not None and preset not in presets:
        raise VptError(describe_unknown_name("preset", preset, presets))
    settings = resolve_settings(base, presets[preset] if preset else {}, overrides)
    is_stitched_vpt = settings.method == "vpt" and settings.image_encoder
    if settings.instruction and settings.method != "multiview" and not is_stitched_vpt:
        raise VptError(
            "An instruction requires method=multiview, or method=vpt on a stitched backbone. "
            f"Omit it for method={settings.method}."
        )
    if preset:
        require_multiview(f"The preset {preset}", settings.method)
    teacher_settings = resolve_settings(base, overrides) if preset == STUDENT_PRESET else None
    return settings, teacher_settings


def require_multiview(option: str, method: str) -> None:
    """Raise unless `method` is multiview, the only one that supports the `option` that the error message names."""
    if method != "multiview":
        raise VptError(f"{option} requires method=multiview, got method={method}.")


def add_encoder_overrides(overrides: ConfigTree, encoder: str | Path | None, instruction: str | None) -> dict[str, Any]:
    """Return `overrides` with dotted keys, plus the settings for the `encoder` and `instruction` options."""
    options = {"multiview.sentence_encoder": encoder, "instruction": instruction}
    given_options = {key: value for key, value in options.items() if value is not None}
    return dict(flatten_config(overrides)) | dict(flatten_config(given_options))


def override_settings(settings: Settings, overrides: ConfigTree) -> Settings:
    """Return a validated copy of `settings` with `overrides` applied. No default is resolved again."""
    return _validate_settings(merge_configs(settings.model_dump(), overrides))


def merge_configs(*layers: ConfigTree) -> dict[str, Any]:
    """Deep-merge `layers` into one nested dictionary. Later layers take precedence."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in flatten_config(layer):
            *sections, leaf = key.split(".")
            node = merged
            for section in sections:
                if not isinstance(node.get(section), dict):
                    node[section] = {}
                node = node[section]
            node[leaf] = value
    return merged


def flatten_config(tree: ConfigTree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf. A `Path` value becomes a string."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", str(value) if isinstance(value, Path) else value


def _find_backbone(name: Any, backbones: ConfigTree) -> ConfigTree:
    """Return the entry of `backbones` with this short name or checkpoint, or else an entry with no defaults."""
    matches = (entry for short_name, entry in backbones.items() if name in (short_name, entry["checkpoint"]))
    return next(matches, {"checkpoint": name})


def _fill_nulls(values: ConfigTree, defaults: ConfigTree) -> dict[str, Any]:
    """Return `values` with each null or missing leaf taken from `defaults`."""
    leaves = dict(flatten_config(values))
    missing_values = {
        key: value
        for key, value in flatten_config(defaults)
        if leaves.get(key) is None and key.rpartition(".")[0] not in leaves  # validation reports a value for a group
    }
    return merge_configs(values, missing_values)


def _resolve_model_paths(values: ConfigTree) -> Iterator[tuple[str, str]]:
    """Yield the key and absolute path of each local checkpoint, so that a saved model loads from any directory."""
    for key, value in flatten_config(values):
        is_checkpoint = key.endswith(MODEL_SETTING_SUFFIXES) and isinstance(value, str) and value
        if is_checkpoint and (path := Path(value).expanduser()).exists():
            yield key, str(path.resolve())


def _validate_settings(values: ConfigTree) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        messages = dict.fromkeys(map(_describe_invalid_setting, error.errors()))
        raise VptError("\n".join(messages)) from None


def _describe_invalid_setting(details: ErrorDetails) -> str:
    """Return a one-line message for one of pydantic's validation errors."""
    key = ".".join(map(str, details["loc"]))
    value = details["input"]
    reason = details["msg"].removeprefix("Value error, ")
    if details["type"] == "extra_forbidden":
        section = key.rpartition(".")[0]
        valid_keys = [name for name, _ in flatten_config(load_default_config("parameters")) if name.startswith(section)]
        return describe_unknown_name("parameter", key, valid_keys)
    if details["type"] == "string_unicode":
        return f"Parameter {key}: {describe_undecodable_path(value)}"
    if details["type"] == "model_type":
        return f"{key} is a group of parameters; set one of them, as in {key}.NAME=VALUE."
    if isinstance(value, dict) and key in ("task", "multiview"):  # these validate combinations of their fields
        return f"Invalid {key} parameters: {reason}."
    reason = reason.replace("Input should", "it should")
    return f"Parameter {key} cannot be {value!r}: {reason[0].lower()}{reason[1:]}."
