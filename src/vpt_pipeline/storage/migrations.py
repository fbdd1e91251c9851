"""Migration of model manifests from earlier format versions to the current one."""

import unicodedata
from typing import Any

# Format 2 stored these settings, but only fitting used them.
REMOVED_MULTIVIEW_SETTINGS = {"english", "english_second", "english_large", "choose_template", "balance", "search"}
# Settings that format 2 lacks, with the values under which its stored results still apply.
NEWER_SETTINGS = (
    ("text.strip_markup", True),
    ("tuning.optimizer", "adam"),
    ("instruction", None),
    ("tower.kind", None),
    ("tower.kind", "cloze"),
    ("tower.prompt", None),
    ("tower.cache_prompt", None),
)


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return `manifest` in the current format, such that the model's predictions do not change."""
    if manifest["format"] == 1:
        manifest = _migrate_format_1(manifest) | {"format": 2}
    if manifest["format"] == 2:
        manifest = _migrate_format_2(manifest) | {"format": 3}
    return manifest


def _migrate_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add the command that wrote the model, and disable text normalization, which format 1 was fitted without."""
    if manifest.get("exported"):
        command = "export"
    elif manifest["added"]:
        command = "add-class"
    else:
        command = "fit"
    return manifest | {"normalises": False, "written_by": command}


def _migrate_format_2(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a model's manifest, and its teacher's, with the settings under which format 2 encoded texts."""
    settings = dict(manifest["settings"])
    settings["text"] = settings["text"] | {"strip_markup": False}
    settings["task"] = settings.get("task", {}) | {"class_prior": "uniform"}
    if settings.get("image_encoder"):
        settings["tower"] = {"kind": "cloze"}
    if multiview := settings.get("multiview"):
        settings["multiview"] = _migrate_multiview(multiview)
    manifest = manifest | {"settings": settings}
    if escalation := manifest.get("escalation"):
        manifest["escalation"] = escalation | {"teacher": _migrate_format_2(escalation["teacher"])}
    return manifest


def _migrate_multiview(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the `multiview` settings that reproduce format 2.

    That format used only an encoder's default prompt, truncated long texts, and disabled a view with a null weight.
    """
    migrated = {name: value for name, value in stored.items() if name not in REMOVED_MULTIVIEW_SETTINGS}
    if "views" in stored:  # an extension may store only the sentence encoder's settings
        migrated["views"] = stored["views"] | {view: stored["views"].get(view) or 0 for view in ("second", "verdict")}
    return migrated | {"prompt": "", "second_prompt": "", "cache_prompt": False, "windows": False}


def omit_newer_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return dotted settings without `NEWER_SETTINGS`, so that their hash finds what formats 1 and 2 stored."""
    return {key: value for key, value in values.items() if (key, value) not in NEWER_SETTINGS}


def get_format_1_text_key(text: str) -> str:
    """Return the normalized form of `text` that format 1 hashed into its training text fingerprints."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip("。.!") or text
