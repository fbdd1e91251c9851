"""BriVL base, the publicly released variant of the paper's backbone. It has been tested only with random weights."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import BertWordPieceTokenizer, Tokenizer

from vpt_pipeline.encoders.checkpoint import fetch_hub_file
from vpt_pipeline.encoders.tokenization import TokenTemplate, configure_tokenizer
from vpt_pipeline.errors import VptError
from vpt_pipeline.methods.vpt.backbones.base import TwoTowerBackbone

if TYPE_CHECKING:
    from vpt_pipeline.methods.vpt.backbones.towers import TowerNetwork

VOCABULARY_MODEL = "hfl/chinese-roberta-wwm-ext"
SEQUENCE_LENGTH = 80  # BriVL's maximum; it is fixed, because an embedding depends on the padded length
MIN_IMAGE_SIZE = 64  # gives a 2 x 2 feature map


class BrivlBackbone(TwoTowerBackbone):
    """A BriVL checkpoint in a `.pth` file."""

    def load_tokenizer(self) -> Tokenizer:
        """Load the vocab.txt next to the checkpoint, which has no vocabulary, or else that of `VOCABULARY_MODEL`."""
        vocabulary_path = Path(self.checkpoint.name).with_name("vocab.txt")
        if not vocabulary_path.is_file():
            try:
                vocabulary_path = fetch_hub_file(VOCABULARY_MODEL, "vocab.txt", None)
            except VptError:
                raise VptError(
                    f"Cannot download vocab.txt of {VOCABULARY_MODEL}. Save a copy as {vocabulary_path}."
                ) from None
        word_piece_tokenizer = BertWordPieceTokenizer(str(vocabulary_path), lowercase=True)
        return configure_tokenizer(Tokenizer.from_str(word_piece_tokenizer.to_str()))

    def load_token_template(self) -> TokenTemplate:
        token_ids = self.tokenizer.get_vocab()
        return TokenTemplate(
            prefix_ids=[token_ids["[CLS]"]],
            suffix_ids=[token_ids["[SEP]"]],
            pad_id=token_ids["[PAD]"],
            max_length=SEQUENCE_LENGTH,
            lowercase=True,
            pads_to_max_length=True,
        )

    def load_towers(self) -> TowerNetwork:
        from vpt_pipeline.encoders.pretrained import load_shared_model
        from vpt_pipeline.methods.vpt.backbones.brivl_model import load_brivl
        from vpt_pipeline.methods.vpt.backbones.towers import TowerNetwork

        return TowerNetwork(load_shared_model(load_brivl, self.checkpoint, self.compute), prompt_start=1)

    @property
    def pixel_statistics(self) -> np.ndarray:
        return np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)  # ImageNet's

    def count_patches(self, image_size: int) -> int:
        """Return the token count with about the same activation memory, since a convolutional tower has no patches."""
        if image_size < MIN_IMAGE_SIZE:
            raise VptError(f"inversion.image_size must be at least {MIN_IMAGE_SIZE} for BriVL, got {image_size}.")
        return (image_size // 8) ** 2
