"""Algorithm 1: optimize a noise image until its embedding matches a class name's."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, cross_entropy, grid_sample, normalize

from vpt_pipeline.config.settings import InversionSettings
from vpt_pipeline.methods.training_loop import create_cosine_schedule
from vpt_pipeline.methods.vpt.backbones.towers import TowerNetwork
from vpt_pipeline.methods.vpt.equations import compute_inversion_loss

CONTRASTIVE_LOGIT_SCALE = 20.0
CHROMA_SCALE = 0.35  # shrinks the differences between channels, which are highly correlated in photographs
# The random crops of `inversion.augment`.
MIN_CROP_SCALE = 0.55  # as a fraction of the image's side
MAX_CROP_SCALE = 1.1
ROTATION_RANGE = 0.3  # radians, centered on zero
MIN_SHIFT_RANGE = 0.05  # in grid coordinates, where the image spans -1 to 1


def invert_class_names(
    towers: TowerNetwork,
    images: PseudoImages,
    name_embeddings: Tensor,
    targets: Tensor,
    settings: InversionSettings,
    on_step: Callable[[], object] = lambda: None,
) -> tuple[Tensor, Tensor]:
    """Run Algorithm 1 on a batch: optimize image i in place toward `name_embeddings[targets[i]]`.

    Return the final image embeddings [images, d], and their cosines with the names at each step [images, steps + 1].
    The loss is a sum over the images and Adam is elementwise, so the result does not depend on the batching.
    """
    optimizer = torch.optim.Adam([images.parameters], settings.learning_rate, settings.betas)
    scheduler = create_cosine_schedule(optimizer, settings.steps, settings.anneal)
    target_embeddings = name_embeddings[targets]
    cosines = []
    for _ in range(settings.steps):
        image_embeddings = towers.encode_images(images.render_augmented())
        optimizer.zero_grad()
        _compute_objective(image_embeddings, name_embeddings, targets, settings.objective).backward()
        optimizer.step()
        scheduler.step()
        cosines.append(-compute_inversion_loss(target_embeddings, image_embeddings.detach()))
        on_step()
    with torch.no_grad():
        image_embeddings = towers.encode_images(images.render())
    cosines.append(-compute_inversion_loss(target_embeddings, image_embeddings))
    return image_embeddings, torch.stack(cosines, dim=1)


def _compute_objective(image_embeddings: Tensor, name_embeddings: Tensor, targets: Tensor, objective: str) -> Tensor:
    """Return the loss named by `inversion.objective`, summed over the images. "cosine" is the paper's Equation 2."""
    if objective == "contrastive":
        logits = CONTRASTIVE_LOGIT_SCALE * image_embeddings @ name_embeddings.T
        return cross_entropy(logits, targets, reduction="sum")
    if objective == "centred":
        name_embeddings = normalize(name_embeddings - name_embeddings.mean(dim=0), dim=-1)
    return compute_inversion_loss(name_embeddings[targets], image_embeddings).sum()


class PseudoImages:
    """A batch of learnable images: raw pixels as in the paper or, with `inversion.smooth`, low-pass filtered ones.

    `mean` and `std` [3] are the image tower's channel statistics. Each image has its own random generator, so it does
    not depend on the others in the batch.
    """

    def __init__(self, seeds: list[int], settings: InversionSettings, mean: Tensor, std: Tensor) -> None:
        self.settings = settings
        self.mean = mean.view(3, 1, 1)
        self.std = std.view(3, 1, 1)
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        size = settings.image_size
        noise = torch.stack([torch.randn(3, size, size, generator=generator) for generator in self.generators])
        self.parameters = (settings.initial_deviation * noise).to(mean.device).requires_grad_()
        # The amplitude is proportional to 1 / frequency, as it is in photographs.
        frequencies = torch.hypot(torch.fft.fftfreq(size)[:, None], torch.fft.rfftfreq(size)).clamp(min=2 / size)
        amplitudes = 1 / frequencies
        self.low_pass_filter = (amplitudes / amplitudes.square().mean().sqrt()).to(mean.device)

    def render(self) -> Tensor:
        """Return pixels [images, 3, size, size], normalized as the image tower expects."""
        if not self.settings.smooth:
            return self.parameters
        spectrum = torch.fft.rfft2(self.parameters) * self.low_pass_filter
        filtered = torch.fft.irfft2(spectrum, s=self.parameters.shape[-2:])
        luminance = filtered.mean(dim=1, keepdim=True)
        pixels = torch.sigmoid(luminance + CHROMA_SCALE * (filtered - luminance))
        return (pixels - self.mean) / self.std

    def render_augmented(self) -> Tensor:
        """Return the pixels for one step: with `inversion.augment`, a random rotated crop of each image."""
        pixels = self.render()
        if not self.settings.augment:
            return pixels
        draws = torch.stack([torch.rand(4, generator=generator) for generator in self.generators])
        scale_draw, angle_draw, x_draw, y_draw = draws.T
        scale = MIN_CROP_SCALE + (MAX_CROP_SCALE - MIN_CROP_SCALE) * scale_draw
        angle = (angle_draw - 0.5) * ROTATION_RANGE
        max_shift = (1 - scale).abs() + MIN_SHIFT_RANGE
        x_shift = (2 * x_draw - 1) * max_shift
        y_shift = (2 * y_draw - 1) * max_shift
        cos, sin = scale * angle.cos(), scale * angle.sin()
        transforms = torch.stack([cos, -sin, x_shift, sin, cos, y_shift], dim=1).view(-1, 2, 3)
        grid = affine_grid(transforms.to(pixels.device), list(pixels.shape), align_corners=False)
        return grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)

    @torch.no_grad()
    def to_rgb(self) -> Tensor:
        """Return uint8 images [images, size, size, 3] for display. Unbounded raw pixels are standardized first."""
        pixels = self.render()
        if self.settings.smooth:
            pixels = pixels * self.std + self.mean
        else:
            std, mean = torch.std_mean(pixels, dim=(1, 2, 3), keepdim=True)
            pixels = 0.5 + (pixels - mean) / (5 * std)
        return (pixels.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1)
