"""Two-tower (text and image) backbones, with one module per model family."""

from collections.abc import Callable

from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.config.settings import ComputeSettings, Settings
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.cloze import ClozeEncoder
from vpt_pipeline.encoders.sentence import create_prompted_encoder, format_prompt, resolve_prompt
from vpt_pipeline.errors import VptError
from vpt_pipeline.methods.vpt.backbones.base import TwoTowerBackbone
from vpt_pipeline.methods.vpt.backbones.brivl import BrivlBackbone
from vpt_pipeline.methods.vpt.backbones.contrastive import ContrastiveBackbone
from vpt_pipeline.methods.vpt.backbones.stitched import ClozeStitchedBackbone, SentenceStitchedBackbone

BACKBONE_SETTINGS = ("backbone", "image_encoder", "tower")  # a backbone may also read `template` or `instruction`


def create_backbone(
    settings: Settings, resolve_checkpoint: Callable[[str], Checkpoint] = Checkpoint.find
) -> TwoTowerBackbone:
    """Return the model that `backbone` names, stitched to `image_encoder` if that is set. No weights are loaded."""
    checkpoint, compute = resolve_checkpoint(settings.backbone), settings.compute
    if not settings.image_encoder:
        return _create_pretrained_backbone(checkpoint, compute)
    image_backbone = _create_pretrained_backbone(resolve_checkpoint(settings.image_encoder), compute)
    tower = resolve_tower(settings, lambda _: checkpoint).tower
    if tower.kind == "cloze":
        return ClozeStitchedBackbone(ClozeEncoder(checkpoint, compute, settings.template), image_backbone)
    prompt = format_prompt(tower.prompt or "", settings.instruction)
    text_encoder = create_prompted_encoder(checkpoint, compute, prompt, bool(tower.cache_prompt))
    return SentenceStitchedBackbone(text_encoder, image_backbone)


def resolve_tower(settings: Settings, resolve_checkpoint: Callable[[str], Checkpoint] = Checkpoint.find) -> Settings:
    """Return `settings` with the nulls in `tower` that a stitched backbone reads resolved from its files."""
    if not settings.image_encoder:
        return settings
    tower, checkpoint = settings.tower, resolve_checkpoint(settings.backbone)
    kind = tower.kind or ("sentence" if (checkpoint.directory_with_modules / "modules.json").is_file() else "cloze")
    if kind == "cloze":
        if settings.instruction and settings.method == "vpt":
            raise VptError(f"An instruction requires a sentence encoder, but {checkpoint.name} is a cloze tower.")
        return override_settings(settings, {"tower.kind": kind})
    prompt, is_cached = resolve_prompt(checkpoint, tower.prompt, tower.cache_prompt, settings.instruction, "tower")
    return override_settings(settings, {"tower": {"kind": kind, "prompt": prompt, "cache_prompt": is_cached}})


def list_backbone_settings(settings: Settings) -> set[str]:
    """Return the names of the settings that may affect the backbone's embeddings."""
    if not settings.image_encoder:
        return {"backbone"}
    names_by_kind = {"cloze": {"template"}, "sentence": {"instruction"}, None: {"template", "instruction"}}
    return {*BACKBONE_SETTINGS, *names_by_kind[settings.tower.kind]}


def _create_pretrained_backbone(checkpoint: Checkpoint, compute: ComputeSettings) -> TwoTowerBackbone:
    """Return the backbone for a checkpoint whose two towers were pretrained jointly."""
    return BrivlBackbone(checkpoint, compute) if checkpoint.is_file else ContrastiveBackbone(checkpoint, compute)
