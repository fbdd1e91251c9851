"""Names that released artifacts contain. After a rename, update storage/names.py and never an expected value here."""

import inspect
import pkgutil
from dataclasses import dataclass, fields
from importlib import import_module

import numpy as np
import pytest

from vpt_pipeline.classifier.calibration import CalibratedHead
from vpt_pipeline.classifier.fit_report import FitReport
from vpt_pipeline.config.resolution import flatten_config, resolve_settings
from vpt_pipeline.config.settings import ViewWeights
from vpt_pipeline.encoders.base import TextEncoder
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.cloze import ClozeEncoder
from vpt_pipeline.encoders.sentence import EntailmentEncoder, SentenceEncoder, SentenceTransformerEncoder
from vpt_pipeline.encoders.tokenization import AdjacentText, TokenTemplate
from vpt_pipeline.methods.baselines.fine_tuning import FineTunedHead
from vpt_pipeline.methods.head import FrozenArrays
from vpt_pipeline.methods.vpt.backbones.base import MeanPooledBackbone
from vpt_pipeline.methods.vpt.backbones.brivl import BrivlBackbone
from vpt_pipeline.methods.vpt.backbones.contrastive import ContrastiveBackbone
from vpt_pipeline.methods.vpt.backbones.stitched import ClozeStitchedBackbone, StitchedBackbone
from vpt_pipeline.storage.names import ATTRIBUTE_KEYS, ENCODER_NAMES

CHECKPOINT = Checkpoint("model", "revision")
COMPUTE = resolve_settings().compute
RELEASED_ESTIMATE = {
    "method": "validation rows",
    "rows": 4,
    "accuracy": 0.75,
    "accuracy_interval": [0.3, 0.95],
    "micro_f1": 0.8,
    "parent_accuracy": 1.0,
}
RELEASED_REPORT = {
    "rows": {"a": 2, "b": 2},
    "distinct_rows": 4,
    "other_rows": 1,
    "other_rows_used": True,
    "choices": ["A choice."],
    "added": ["c"],
    "text_column": "text",
    "label_column": "label",
    "rows_cut": 1,
    "cut_at": "baselines.max_tokens",
    "wordless": True,
    "history": [{"step": 1, "train_loss": 0.5}],
    "estimate": RELEASED_ESTIMATE,
    "val_accuracy": 0.75,
    "recall": {"a": 1.0, "b": 0.5},
    "confused": [["b", "a", 1]],
    "suspects": [{"row": 3, "label": "b", "prediction": "a"}],
    "distillation": {
        "texts": 100,
        "held_out": 20,
        "agreement": 0.9,
        "teacher": RELEASED_ESTIMATE,
        "escalated": 0.1,
        "escalated_agreement": 0.95,
    },
}


@pytest.fixture(scope="module")
def defined_classes():
    """Return every class defined in the packages whose objects are stored."""
    module_names = []
    for package_name in ("encoders", "methods", "classifier"):
        package = import_module(f"vpt_pipeline.{package_name}")
        module_names += [module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    return {
        cls
        for module_name in module_names
        for _, cls in inspect.getmembers(import_module(module_name), inspect.isclass)
        if cls.__module__ == module_name
    }


@pytest.mark.parametrize(
    ("encoder_class", "arguments", "expected"),
    [
        (ContrastiveBackbone, (), "c71dda93f1862bc2"),
        (BrivlBackbone, (), "e34eb21170eb80a1"),
        (MeanPooledBackbone, (), "92b0b3c7f8658ce7"),
        (ClozeEncoder, ("[MASK]{text}",), "5add924041ff2fb5"),
        (ClozeEncoder, ("[MASK]{text}", 3), "ae5a8547ab29fbc0"),
        (SentenceEncoder, ("mean",), "cecf2d8de4e315d2"),
        (SentenceTransformerEncoder, (), "a96f3a50773b97b7"),
        (EntailmentEncoder, (), "b7adb15a3b1b1e37"),
    ],
)
def test_encoder_identity_matches_the_released_value(encoder_class, arguments, expected):
    assert encoder_class(CHECKPOINT, COMPUTE, *arguments).identity == expected


def test_stitched_backbone_identities_match_the_released_values():
    text_encoder = ClozeEncoder(CHECKPOINT, COMPUTE, "[MASK]{text}")
    stitched = ClozeStitchedBackbone(text_encoder, ContrastiveBackbone(CHECKPOINT, COMPUTE))
    assert (stitched.identity, stitched.inversion_identity) == (text_encoder.identity, "5db4b8f84e70095d")


@pytest.mark.slow
def test_every_encoder_has_a_stored_name(defined_classes):
    encoders = {cls for cls in defined_classes if issubclass(cls, TextEncoder) and not inspect.isabstract(cls)}
    assert {cls.__name__ for cls in encoders if not issubclass(cls, StitchedBackbone)} == ENCODER_NAMES.keys()


@pytest.mark.slow
def test_every_stored_field_has_a_stored_key(defined_classes):
    assert ATTRIBUTE_KEYS.keys() <= {cls.__name__ for cls in defined_classes}
    # These two are not stored field by field.
    stored_classes = {cls for cls in defined_classes if issubclass(cls, FrozenArrays)} - {CalibratedHead, FineTunedHead}
    for stored_class in stored_classes | {TokenTemplate, AdjacentText}:
        mapped_fields = {name for base in stored_class.__mro__ for name in ATTRIBUTE_KEYS.get(base.__name__, {})}
        assert {field.name for field in fields(stored_class)} - {"temperature"} == mapped_fields, stored_class


def test_encoder_subclass_has_a_new_identity_unless_its_stored_name_is_mapped(monkeypatch):
    class RenamedEncoder(SentenceEncoder):
        pass

    base_identity = SentenceEncoder(CHECKPOINT, COMPUTE, "mean").identity
    assert RenamedEncoder(CHECKPOINT, COMPUTE, "mean").identity != base_identity
    monkeypatch.setitem(ENCODER_NAMES, "RenamedEncoder", "SentenceEncoder")
    assert RenamedEncoder(CHECKPOINT, COMPUTE, "mean").identity == base_identity


def test_renamed_field_keeps_its_tensor_key(monkeypatch):
    @dataclass(frozen=True, eq=False)
    class Detector(FrozenArrays):
        thresholds: np.ndarray

    monkeypatch.setitem(ATTRIBUTE_KEYS, "Detector", {"thresholds": "least"})
    detector = Detector.from_tensors({"least": np.array([0.5])})
    assert (detector.thresholds.tolist(), list(detector.to_tensors())) == ([0.5], ["least"])


def test_view_order_matches_the_stored_weights():
    released_views = ["mask", "template", "tokens", "ending", "sentence", "tower", "second", "verdict"]
    assert [view for view in ViewWeights.model_fields if view in released_views] == released_views


def test_released_fit_report_round_trips_every_field():
    # pydantic ignores an unknown key, so a renamed field would silently take its default.
    serialized = dict(flatten_config(FitReport.model_validate(RELEASED_REPORT).model_dump(mode="json")))
    assert {key: serialized.get(key) for key, _ in flatten_config(RELEASED_REPORT)} == dict(
        flatten_config(RELEASED_REPORT)
    )
