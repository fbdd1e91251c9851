"""Saving, exporting and loading a model directory.

The directory has model.json, the tensors, a model card, the MLmodel file that lets MLflow serve it and, in an export,
the ONNX encoders. The manifest keys and tensor key prefixes in this module are stored, so they must not change.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml
from filelock import FileLock

from vpt_pipeline.classifier.calibration import CalibratedHead, MultilabelCalibrator
from vpt_pipeline.classifier.fit_report import FitReport
from vpt_pipeline.classifier.model import Escalation, KnownLabels, Model
from vpt_pipeline.classifier.model_card import is_card_edited, render_model_card
from vpt_pipeline.classifier.out_of_scope import ClassCentroids, OutOfScopeDetector
from vpt_pipeline.config.paths import RESOURCE_ROOT
from vpt_pipeline.config.resolution import (
    ConfigTree,
    flatten_config,
    merge_configs,
    override_settings,
    resolve_settings,
)
from vpt_pipeline.config.settings import INPUT_SETTINGS, PIPELINE_ONLY_SETTINGS
from vpt_pipeline.encoders.featurizer import EXPORT_OVERRIDES, FLOAT32_OVERRIDES, Featurizer
from vpt_pipeline.encoders.sentence import DEFAULT_INSTRUCTION, INSTRUCTION_FIELD
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.methods import STUDENT_METHOD, get_method
from vpt_pipeline.storage.artifact import (
    InvalidArtifactError,
    Tensors,
    add_key_prefix,
    check_tensor_keys,
    read_artifact,
    read_manifest,
    report_invalid_artifact,
    select_by_key_prefix,
    write_artifact,
)
from vpt_pipeline.storage.files import (
    create_scratch_directory,
    wrap_os_errors,
    write_atomically,
    write_bytes,
    write_text,
)
from vpt_pipeline.storage.hashing import hash_values
from vpt_pipeline.storage.migrations import migrate_manifest
from vpt_pipeline.storage.outputs import Output

ARTIFACT_KIND = "model"
ONNX_DIRECTORY = "onnx"
CARD_FILENAME = "MODEL_CARD.md"
LOCK_FILENAME = ".model.lock"
LIGHT_REQUIREMENTS = RESOURCE_ROOT / "requirements-light.txt"
MLMODEL = {"flavors": {"python_function": {"loader_module": "vpt_pipeline.tracking.model"}}}
OVERRIDABLE_SETTINGS = ("compute.", "text.", "task.lost_share", "task.other")  # key prefixes that loading may override
COMMON_SECTIONS = ("method", "seed", "k", "task", "text")  # the settings that every method's models store
CLASS_MISMATCH_REMEDY = "restore the original file, and use `vpt add-class` or `vpt fit` to change the classes"


class ModelOutput(Output):
    """A model directory to write. Its manifest records the command that wrote it, so the record moves with it."""

    @classmethod
    def for_modified_model(cls, source: Path | None, output: Output) -> Self:
        """Return `output` for a model loaded from `source`. Saving in place keeps the original writing command."""
        is_in_place = source and source.exists() and output.path.exists() and output.path.samefile(source)
        command = _read_writing_command(output.path) if is_in_place else None
        return cls(output.path, command or output.command, output.force, output.force_option)

    def _check_file_type(self) -> None:
        if not self.path.is_dir():
            raise VptError(f"{self.path} is a file, but a model is saved as a directory. Choose another path.")

    def _is_unmodified_output(self) -> bool:
        if _read_writing_command(self.path) != self.command:
            return False
        expects_checksum = read_manifest(self.path, ARTIFACT_KIND)["format"] > 1
        return not is_card_edited(self.path / CARD_FILENAME, expects_checksum)


def save_model(model: Model, output: ModelOutput) -> None:
    """Write `model` to `output`. Unrelated files in an existing directory are kept."""
    directory = output.path
    output.check_writable()
    if not directory.exists():
        try:
            with write_atomically(directory) as temporary_directory:
                _write_model(model, temporary_directory, output.command)
            return
        except VptError:
            if not directory.exists():
                raise
            output.check_writable()  # a concurrent save created the directory first
    with wrap_os_errors(directory), FileLock(directory / LOCK_FILENAME):
        _write_model(model, directory, output.command)


def export_model(model: Model, output: ModelOutput) -> None:
    """Write `model` to `output`, together with its encoders in ONNX format."""
    if not (model.featurizer.encoders or model.settings.method == STUDENT_METHOD):
        raise VptError(f"Cannot export a {model.settings.method} model, because it has no frozen encoder.")
    output.check_writable()
    if not output.path.exists():
        with write_atomically(output.path) as temporary_directory:
            for featurizer in model.featurizers:
                _export_encoders(featurizer, temporary_directory / ONNX_DIRECTORY)
            _write_model(model, temporary_directory, output.command, is_exported=True)
        return
    with create_scratch_directory(output.path) as scratch_directory:
        export_model(model, ModelOutput(scratch_directory / ARTIFACT_KIND, output.command))
        save_model(load_model(scratch_directory / ARTIFACT_KIND), output)


def load_model(directory: Path, overrides: ConfigTree | None = None) -> Model:
    """Load and validate a model. `overrides` may change only `OVERRIDABLE_SETTINGS`, which training does not fix."""
    overrides = overrides or {}
    _check_overrides(overrides)
    manifest, tensors = read_artifact(directory, ARTIFACT_KIND)
    with report_invalid_artifact(directory / f"{ARTIFACT_KIND}.json"):
        model = _restore_model(migrate_manifest(manifest), tensors, directory, overrides)
        # Saving the model again must give the same keys, except that format 1 has no offsets.
        expected_keys = _collect_tensors(model).keys()
        check_tensor_keys(tensors, expected_keys - {"offsets"} if manifest["format"] == 1 else expected_keys)
    return model


def compute_model_digest(directory: Path) -> str:
    """Return a hash of the saved model. It covers the tensors, because the manifest includes their hash."""
    return hash_values(read_manifest(directory, ARTIFACT_KIND))


def get_stored_settings(model: Model) -> dict[str, Any]:
    """Return the settings that determine the model's predictions, which exclude data paths and hardware.

    An explicit float32 precision is included, because every machine supports it. An export fixes its own precision.
    """
    settings = model.settings
    stored = get_method(settings.method).get_section_settings(settings, *COMMON_SECTIONS)
    if settings.compute.precision == "float32" and not model.featurizer.onnx_directory:
        stored["compute.precision"] = "float32"
    return merge_configs(stored)


def get_used_settings(model: Model) -> dict[str, Any]:
    """Return the settings that affect `model` by dotted key, with the values that were used in place of nulls.

    A setting that remains null is omitted. It disables an option, or the model predates `selected_settings`.
    """
    effective_keys = get_method(model.settings.method).get_effective_settings(
        model.settings, *COMMON_SECTIONS, "compute"
    )
    values = {key: value for key, value in flatten_config(get_stored_settings(model)) if key in effective_keys}
    values |= model.report.selected_settings
    values["task.lost_share"] = model.settings.task.false_rejection_rate
    prompts = (values.get(key) or "" for key in ("multiview.prompt", "multiview.second_prompt", "tower.prompt"))
    if any(INSTRUCTION_FIELD in prompt for prompt in prompts):
        values["instruction"] = model.settings.instruction or DEFAULT_INSTRUCTION
    return {key: value for key, value in values.items() if value is not None}


def _read_writing_command(directory: Path) -> str | None:
    """Return the command that wrote the model in `directory`, or None if there is no readable model."""
    try:
        return migrate_manifest(read_manifest(directory, ARTIFACT_KIND))["written_by"]
    except VptError, KeyError:
        return None


def _export_encoders(featurizer: Featurizer, directory: Path) -> None:
    """Write each encoder as ONNX, in the precision that it uses on a CPU: int8 or float32."""
    cpu_featurizer = featurizer if featurizer.onnx_directory else featurizer.with_settings({"compute.device": "cpu"})
    for name, encoder in cpu_featurizer.encoders.items():
        if encoder.onnx_files:
            encoder.onnx_files.copy_to(directory)
        else:
            from vpt_pipeline.encoders.onnx_export import export_encoder

            export_encoder(featurizer.with_settings(EXPORT_OVERRIDES).encoders[name], directory, int8=False)


def _write_model(model: Model, directory: Path, command: str, is_exported: bool = False) -> None:
    """Write the model's files, including the encoders of a model that was loaded from an export.

    `is_exported` means that `directory` already contains the encoders.
    """
    for featurizer in model.featurizers:
        if featurizer.onnx_directory:
            _export_encoders(featurizer, directory / ONNX_DIRECTORY)
            is_exported = True
    if is_exported or (model.settings.method == STUDENT_METHOD and not model.escalation):
        write_bytes(directory / "requirements-onnx.txt", LIGHT_REQUIREMENTS.read_bytes())
    manifest = _build_manifest(model, is_exported)
    manifest["written_by"] = command
    tensors = _collect_tensors(model)
    card_path = directory / CARD_FILENAME
    with write_atomically(card_path) as temporary_card_path:
        temporary_card_path.write_bytes(render_model_card(model, get_used_settings(model)).encode())
        write_artifact(directory, ARTIFACT_KIND, manifest, tensors, card_path)
    write_text(directory / "MLmodel", yaml.safe_dump(MLMODEL))


def _build_manifest(model: Model, is_exported: bool) -> dict[str, Any]:
    """Return the contents of model.json. A student's teacher is nested in it, so that one save replaces both."""
    manifest: dict[str, Any] = {
        # Lists of pairs, because the order defines the class indices, and JSON tools may sort an object's keys.
        "classes": list(model.fitted_classes.items()),
        "added": list(model.added_classes.items()),
        "settings": get_stored_settings(model),
        "revisions": model.featurizer.revisions,
        "scale": model.head.scale,
        "facts": model.report.model_dump(mode="json", exclude={"history"}) | {"labels": model.label_values},
        "history": model.report.history,
        "exported": is_exported,
        "normalises": model.featurizer.normalizes_text,
        "indicator": model.indicator_columns,
    }
    if model.escalation:
        teacher_manifest = _build_manifest(model.escalation.teacher, is_exported)
        manifest["escalation"] = {"doubt": model.escalation.uncertainty_threshold, "teacher": teacher_manifest}
    return manifest


def _collect_tensors(model: Model) -> Tensors:
    """Return all arrays of `model`, and of its teacher if it escalates, by stored key."""
    head = model.head
    tensors: Tensors = {"seen": model.training_fingerprints, "offsets": head.offsets}
    if model.report.class_prior:
        tensors["log_prior"] = head.log_prior
    components = {
        "known_labels": model.known_labels,
        "method": head.base_head,
        "novelty": head.centroids,
        "scope": head.detector,
        "label_sets": head.multilabel_calibrator,
        "by_name": head.zero_shot_head,
    }
    for prefix, component in components.items():
        if component is not None:
            tensors |= add_key_prefix(prefix, component.to_tensors())
    tensors |= add_key_prefix("typical", model.mean_features)
    if model.escalation:
        tensors |= add_key_prefix("teacher", _collect_tensors(model.escalation.teacher))
    return tensors


def _check_overrides(overrides: ConfigTree) -> None:
    invalid_keys = [key for key, _ in flatten_config(overrides) if not key.startswith(OVERRIDABLE_SETTINGS)]
    if not invalid_keys:
        return
    resolve_settings(overrides)  # an unknown setting raises a more specific error here
    unrelated_sections = (*PIPELINE_ONLY_SETTINGS, *INPUT_SETTINGS)
    if training_keys := [key for key in invalid_keys if key.partition(".")[0] not in unrelated_sections]:
        remedy = f"Fit again to change {format_list(training_keys)}."
    else:
        remedy = f"Omit {format_list(invalid_keys)}, and see --help."
    raise VptError(f"A fitted model accepts only compute.*, text.*, task.lost_share and task.other. {remedy}")


def _restore_model(manifest: dict[str, Any], tensors: Tensors, directory: Path, overrides: ConfigTree) -> Model:
    """Rebuild a model from a manifest in the current format, and its tensors."""
    escalation = None
    if stored_escalation := manifest.get("escalation"):
        teacher_tensors = select_by_key_prefix("teacher", tensors)
        teacher = _restore_model(stored_escalation["teacher"], teacher_tensors, directory, overrides)
        escalation = Escalation(teacher, stored_escalation["doubt"])

    onnx_directory = directory.resolve() / ONNX_DIRECTORY if manifest.get("exported") else None
    settings = resolve_settings(manifest["settings"], overrides, FLOAT32_OVERRIDES if onnx_directory else {})
    featurizer_class = get_method(settings.method).featurizer_class
    featurizer = featurizer_class(settings, manifest["revisions"], manifest["normalises"], onnx_directory)
    known_label_tensors = select_by_key_prefix("known_labels", tensors)
    model = Model(
        settings=settings,
        featurizer=featurizer,
        head=_restore_head(manifest, tensors, featurizer),
        report=FitReport.model_validate(manifest["facts"] | {"history": manifest["history"]}),
        fitted_classes=dict(manifest["classes"]),
        added_classes=dict(manifest["added"]),
        mean_features=select_by_key_prefix("typical", tensors),
        training_fingerprints=tensors["seen"],
        label_values=manifest["facts"].get("labels", {}),
        indicator_columns=manifest.get("indicator"),
        escalation=escalation,
        known_labels=KnownLabels.from_tensors(known_label_tensors) if known_label_tensors else None,
    )
    _check_classes(model, manifest["facts"])
    return model


def _restore_head(manifest: dict[str, Any], tensors: Tensors, featurizer: Featurizer) -> CalibratedHead:
    settings = featurizer.settings
    method = get_method(settings.method)
    base_head = method.restore_head(select_by_key_prefix("method", tensors), featurizer, settings)
    centroids = ClassCentroids.from_tensors(select_by_key_prefix("novelty", tensors))
    added_class_count = len(dict(manifest["added"]))
    zero_shot_head = detector = multilabel_calibrator = None
    if added_class_count:
        zero_shot_settings = override_settings(settings, {"k": 0})
        zero_shot_head = method.restore_head(select_by_key_prefix("by_name", tensors), featurizer, zero_shot_settings)
    if detector_tensors := select_by_key_prefix("scope", tensors):
        detector = OutOfScopeDetector.from_tensors(detector_tensors)
    if settings.task.multi_label:
        multilabel_calibrator = MultilabelCalibrator.from_tensors(select_by_key_prefix("label_sets", tensors))
    return CalibratedHead(
        base_head=base_head,
        centroids=centroids,
        scale=manifest["scale"],
        offsets=tensors.get("offsets", np.zeros(1)),
        zero_shot_head=zero_shot_head,
        added_class_count=added_class_count,
        detector=detector,
        multilabel_calibrator=multilabel_calibrator,
        log_prior=tensors["log_prior"] if manifest["facts"].get("class_prior") else np.zeros(1),
    )


def _check_classes(model: Model, stored_report: dict[str, Any]) -> None:
    """Raise if a class was inserted, removed or moved in model.json, because the tensors are indexed by class."""
    head = model.head
    class_counts = [
        (len(model.class_names), len(head.centroids.vectors)),
        (len(model.fitted_classes), head.base_head.class_count),
        (len(model.class_names), head.zero_shot_head.class_count if head.zero_shot_head else None),
    ]
    for manifest_count, tensor_count in class_counts:
        if tensor_count not in (None, manifest_count):
            raise InvalidArtifactError(
                f"it lists {manifest_count} classes, but its tensors have {tensor_count}; {CLASS_MISMATCH_REMEDY}"
            )

    _check_class_order(model.added_classes, stored_report.get("added", []))
    # facts.rows is a JSON object in class order. A JSON tool may sort all keys, and JavaScript sorts integer keys.
    has_original_key_order = next(iter(stored_report)) == "rows"
    if has_original_key_order and not _has_javascript_key_order(list(stored_report["rows"])):
        _check_class_order(model.fitted_classes, stored_report["rows"])


def _check_class_order(names: Iterable[str], fitted_names: Iterable[str]) -> None:
    """Raise if a name has a different index in `fitted_names`. A class that was renamed in place is accepted."""
    fitted_indices = {name: index for index, name in enumerate(fitted_names)}
    for index, name in enumerate(names):
        if (fitted_index := fitted_indices.get(name, index)) != index:
            raise InvalidArtifactError(
                f"class {name!r} has index {index}, but was fitted at {fitted_index}; {CLASS_MISMATCH_REMEDY}"
            )


def _has_javascript_key_order(keys: list[str]) -> bool:
    """Return whether there are integer keys, and they come first in ascending order."""
    integer_keys = sorted(filter(str.isdecimal, keys), key=int)
    return bool(integer_keys) and keys[: len(integer_keys)] == integer_keys
