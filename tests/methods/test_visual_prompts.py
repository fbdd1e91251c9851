"""Algorithm 1, and the caching and storage of its results."""

from types import SimpleNamespace

import numpy as np
import pytest

from vpt_pipeline import VptError
from vpt_pipeline.data.class_names import get_class_prompts
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.methods.vpt import inversion
from vpt_pipeline.methods.vpt.backbones import create_backbone
from vpt_pipeline.methods.vpt.backbones.contrastive import ContrastiveBackbone
from vpt_pipeline.methods.vpt.visual_prompts import VisualPrompts, make_visual_prompts

CLASS_NAMES = ["体育", "财经", "美食"]


def generate_prompts(settings, names=CLASS_NAMES):
    backbone = ContrastiveBackbone(Checkpoint.find(settings.backbone), settings.compute)
    return make_visual_prompts(backbone, names, settings.inversion)


@pytest.fixture
def inverted_batches(empty_cache, monkeypatch):
    """Counts the calls of Algorithm 1 in `count`, and raises KeyboardInterrupt in call number `interrupt_at`."""
    batches = SimpleNamespace(count=0, interrupt_at=None)
    invert_class_names = inversion.invert_class_names

    def count_and_invert(*args):
        batches.count += 1
        if batches.count == batches.interrupt_at:
            raise KeyboardInterrupt
        return invert_class_names(*args)

    monkeypatch.setattr(inversion, "invert_class_names", count_and_invert)
    return batches


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [{}, {"objective": "contrastive"}, {"objective": "centred"}, {"augment": True, "smooth": True}, {"images": 2}],
    ids=str,
)
def test_inversion_is_independent_of_batch_size(make_settings, monkeypatch, tmp_path, overrides):
    def generate_embeddings(batch_size):
        monkeypatch.setenv("VPT_CACHE_DIR", str(tmp_path / str(batch_size)))
        return generate_prompts(make_settings(inversion=overrides | {"batch_size": batch_size})).embeddings

    unbatched = generate_embeddings(batch_size=1)
    np.testing.assert_allclose(unbatched, generate_embeddings(batch_size=8), atol=1e-3)
    assert not np.allclose(unbatched[0], unbatched[1], atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["siglip", "chinese_clip", "clip"])
def test_inversion_increases_every_cosine(make_settings, tiny_checkpoints, family):
    curves = generate_prompts(make_settings({"inversion.steps": 20}, backbone=tiny_checkpoints[family])).cosine_curves
    assert (curves[:, -1] > curves[:, 0] + 0.1).all()


def test_interrupted_inversion_resumes_from_cache(make_settings, inverted_batches):
    settings = make_settings({"inversion.batch_size": 1})
    inverted_batches.interrupt_at = 3
    with pytest.raises(KeyboardInterrupt):
        generate_prompts(settings)
    generate_prompts(settings)
    assert inverted_batches.count == 4


def test_added_class_requires_one_inversion(make_settings, inverted_batches):
    settings = make_settings({"inversion.batch_size": 1})
    original = generate_prompts(settings)
    extended = generate_prompts(settings, ["军事", *reversed(CLASS_NAMES)])
    assert inverted_batches.count == len(CLASS_NAMES) + 1
    np.testing.assert_array_equal(
        extended.select_embeddings(CLASS_NAMES, create_backbone(settings)), original.embeddings
    )


def test_selection_rejects_other_backbone_of_same_dimension(make_settings, tiny_checkpoints, tmp_path):
    generate_prompts(make_settings()).save(tmp_path)
    stored = VisualPrompts.load(tmp_path)
    other_backbone = create_backbone(make_settings(backbone=tiny_checkpoints["other_siglip"]))
    with pytest.raises(VptError, match=f"{stored.backbone.revision[:8]}.*{other_backbone.checkpoint.revision[:8]}"):
        stored.select_embeddings(CLASS_NAMES, other_backbone)


@pytest.mark.parametrize("names", [["PlayMusic", "book_flight", "Windows10"], ["CATS", "DOGS", "BOOK_FLIGHT"]])
def test_selection_matches_names_stored_as_identifiers(names):
    checkpoint = Checkpoint("backbone", "revision")
    embeddings = np.eye(3, dtype=np.float32)
    stored = VisualPrompts(names, checkpoint, {}, embeddings, np.zeros((3, 1)), np.zeros((3, 1, 1, 3)))
    backbone = SimpleNamespace(checkpoint=checkpoint, template=None, inversion_identity="")
    reversed_names = get_class_prompts(dict.fromkeys(names[::-1], ""))
    np.testing.assert_array_equal(stored.select_embeddings(reversed_names, backbone), embeddings[::-1])
