"""The Markdown model card, with a checksum that reveals manual edits."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.predictions import CONFIDENCE_THRESHOLD
from vpt_pipeline.storage.hashing import hash_values

CARD_TITLE = "# A text classifier made by vpt-pipeline"  # it identifies a format 1 card, so it must not change


def render_model_card(model: Model, used_settings: dict[str, Any]) -> str:
    """Return the card of `model`: its usage, accuracy, classes, dependencies, settings and limitations."""
    pretrained_models = [
        f"{name} at {revision}" for featurizer in model.featurizers for name, revision in featurizer.revisions.items()
    ]
    sections = {
        "Evaluation": model.report.format_lines(),
        "Classes": _describe_classes(model),
        "Required pretrained models": pretrained_models or ["none"],
        "Settings": [f"{key}: {value}" for key, value in used_settings.items()],
    }
    task_type = "multi-label" if model.settings.task.multi_label else "single-label"
    lines = [
        CARD_TITLE,
        "",
        f"A {task_type} model of {len(model.class_names):,} classes, fitted by method `{model.settings.method}`.",
        "",
        "    vpt predict MODEL_DIRECTORY texts.csv --out predictions.csv",
    ]
    for title, section_lines in sections.items():
        # Markdown renders indented lines as code, so markup in a class name has no effect.
        lines += ["", f"## {title}", "", *(f"    {' '.join(line.split())}" for line in section_lines)]
    lines += ["", "## Limitations", "", *_describe_limitations(model)]
    card = "\n".join(lines)
    return f"{card}\n\n<!-- checksum {_compute_checksum(card)} -->\n"


def is_card_edited(path: Path, expects_checksum: bool) -> bool:
    """Return whether the card at `path` was edited. A format 1 card has no checksum, so only its title is checked."""
    if not path.is_file():
        return False
    text = path.read_text("utf-8", "replace")
    if match := re.search(r"<!-- checksum (\w+) -->", text):
        return match[1] != _compute_checksum(text.replace(match[0], ""))
    return expects_checksum or not text.startswith(CARD_TITLE)


def _describe_classes(model: Model) -> Iterator[str]:
    report = model.report
    for name in model.class_names:
        recall_clause = f", held-out recall {report.recall[name]:.0%}" if name in report.recall else ""
        yield f"{name}: {report.rows.get(name, 0)} rows{recall_clause}"


def _describe_limitations(model: Model) -> Iterator[str]:
    """Yield the limits of the accuracy estimate, and what the stored tensors reveal about the training texts."""
    yield (
        "The accuracy estimate assumes the training data's text distribution and class proportions. "
        "It excludes zero-shot classes."
    )
    yield (
        f"`unsure` flags blank texts, `out_of_scope` texts, and confidence below {CONFIDENCE_THRESHOLD}; "
        "it misses some errors."
    )
    tensor_keys = model.head.base_head.to_tensors().keys()
    detector = model.head.detector
    if "shots" in tensor_keys:
        yield "This directory contains the first tokens of each training text."
    if tensor_keys & {"terms", "term_weights"}:
        yield "This directory contains hashes of the training texts' words and word pairs, which can be brute-forced."
    if tensor_keys & {"rows", "anchors"} or (detector and len(detector.out_of_scope_embeddings)):
        yield "This directory contains embeddings of training texts, from which their meaning can be inferred."


def _compute_checksum(card: str) -> str:
    """Return a hash that ignores whitespace, so that converting line endings is not an edit."""
    return hash_values(card.split())[:16]
