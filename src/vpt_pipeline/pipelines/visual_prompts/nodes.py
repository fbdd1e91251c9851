"""Nodes that invert class names into pseudo images, and plot the resulting visual prompts."""

import logging

from PIL.Image import Image

from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.class_names import get_class_prompts
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.datasets.base import UNUSED, Unused
from vpt_pipeline.datasets.conversion import decode_png
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.evaluation.figures import plot_inversion_curves, plot_pseudo_images
from vpt_pipeline.methods.vpt.backbones import create_backbone
from vpt_pipeline.methods.vpt.visual_prompts import VisualPrompts, make_visual_prompts
from vpt_pipeline.pipelines.shared_nodes import uses_visual_prompts

logger = logging.getLogger(__name__)


def invert_class_names(classes: Classes, settings: Settings) -> tuple[VisualPrompts, Image, Image]:
    """Return the visual prompts, their contact sheet and their convergence plot."""
    prompts = make_visual_prompts(create_backbone(settings), get_class_prompts(classes), settings.inversion)
    cosines = prompts.cosine_curves[:, -1]
    logger.info(
        "Created %d visual prompts, with final cosine similarities from %.2f to %.2f.",
        len(cosines),
        cosines.min(),
        cosines.max(),
    )
    contact_sheet = plot_pseudo_images(prompts.final_cosines, prompts.images)
    return prompts, decode_png(contact_sheet), decode_png(plot_inversion_curves(prompts.names, prompts.cosine_curves))


def invert_class_names_if_used(classes: Classes, featurizer: Featurizer) -> tuple[VisualPrompts | Image | Unused, ...]:
    """Return the outputs of `invert_class_names` if the method uses visual prompts, and otherwise `UNUSED` for each.

    The node depends on `featurizer` so that the method validates the corpus before the slow inversion starts.
    """
    if not uses_visual_prompts(featurizer.settings):
        return UNUSED, UNUSED, UNUSED
    return invert_class_names(classes, featurizer.settings)
