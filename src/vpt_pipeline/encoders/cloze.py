"""An encoder that runs a masked language model on a text inside a cloze template."""

from typing import TYPE_CHECKING

from vpt_pipeline.config.resolution import GENERIC_TEMPLATE
from vpt_pipeline.config.settings import ComputeSettings
from vpt_pipeline.encoders.base import EncoderNetwork, TextEncoder
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.tokenization import AdjacentText, TokenIds, TokenTemplate, tokenize_texts
from vpt_pipeline.errors import VptError

if TYPE_CHECKING:
    from vpt_pipeline.encoders.pretrained import TokenizerInfo

MIN_CLOZE_TEXT_TOKENS = 16  # positions that a template must leave for the text


class ClozeEncoder(TextEncoder):
    """Computes all the `CLOZE_VIEWS` in one forward pass, and concatenates them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        compute: ComputeSettings,
        template: str,
        layer_count: int | None = None,
        tokenizes_separately: bool = False,
    ) -> None:
        """Create an encoder for `template`, which contains `{text}` and `[MASK]`.

        layer_count: run only this many of the model's first layers.
        tokenizes_separately: tokenize the template and the text separately, as models of format 1 require.
        """
        identity_options: dict[str, object] = {"template": template}
        if layer_count:
            identity_options["layers"] = layer_count
        super().__init__(checkpoint, compute, **identity_options)
        self.template = template
        self.layer_count = layer_count
        self.tokenizes_separately = tokenizes_separately
        if tokenizes_separately:
            self.cache_scope += "in pieces"  # existing cache keys contain this string

    def load_token_template(self) -> TokenTemplate:
        from vpt_pipeline.encoders.pretrained import get_max_length

        info = self.tokenizer_info
        if info.mask_id is None:
            raise VptError(f"{self.checkpoint.name} has no mask token, which a cloze template requires.")

        left_segments, right_segments = (self._split_at_masks(side) for side in self.template.split("{text}"))
        left_ids = tokenize_texts(self.tokenizer, left_segments)
        right_ids = tokenize_texts(self.tokenizer, right_segments)
        adjacent_text = AdjacentText()
        if not self.tokenizes_separately:
            adjacent_text = AdjacentText.from_strings(self.tokenizer, left_segments[-1], right_segments[0])
            left_ids[-1], right_ids[0] = adjacent_text.left_ids, adjacent_text.right_ids

        token_template = TokenTemplate(
            prefix_ids=info.prefix_ids + _join_segments(left_ids, info.mask_id),
            suffix_ids=_join_segments(right_ids, info.mask_id) + info.suffix_ids,
            pad_id=info.pad_id,
            max_length=get_max_length(self.checkpoint),
            lowercase=_is_vocabulary_uncased(info),
            adjacent_text=adjacent_text,
        )
        if token_template.max_text_tokens < MIN_CLOZE_TEXT_TOKENS:
            raise VptError(
                f"The template is too long: it must leave {MIN_CLOZE_TEXT_TOKENS} tokens for the text, and "
                f"{self.checkpoint.name} accepts {token_template.max_length} in total. Shorten the template."
            )
        return token_template

    def load_network(self) -> EncoderNetwork:
        from vpt_pipeline.encoders.pretrained import load_language_model, load_shared_model
        from vpt_pipeline.encoders.torch_networks import ClozePooler

        model = load_shared_model(load_language_model, self.checkpoint, self.compute, self.layer_count)
        return ClozePooler(model, self.constant_inputs["sides"], self.tokenizer_info.mask_id or 0)

    @property
    def shared_graph_encoder(self) -> TextEncoder:
        if self.tokenizes_separately:
            return self
        return ClozeEncoder(self.checkpoint, self.compute, GENERIC_TEMPLATE, self.layer_count)

    @property
    def constant_inputs(self) -> dict[str, list[int]]:
        prefix_ids, suffix_ids = self.token_template.prefix_ids, self.token_template.suffix_ids
        return {"sides": [len(prefix_ids), len(suffix_ids), int(self.tokenizer_info.mask_id in prefix_ids)]}

    def _split_at_masks(self, template_side: str) -> list[str]:
        """Return the segments between the masks, without whitespace that the mask token strips, as RoBERTa's does."""
        segments = template_side.split("[MASK]")
        if self.tokenizes_separately:
            return segments
        mask_token = self.tokenizer_info.mask_token
        if mask_token.lstrip:
            segments[:-1] = [segment.rstrip() for segment in segments[:-1]]
        if mask_token.rstrip:
            segments[1:] = [segment.lstrip() for segment in segments[1:]]
        return segments


def _join_segments(segments: list[TokenIds], separator_id: int) -> TokenIds:
    return [token_id for segment in segments for token_id in (separator_id, *segment)][1:]


def _is_vocabulary_uncased(info: TokenizerInfo) -> bool:
    # bert-base-chinese has no uppercase letters in its vocabulary, yet its tokenizer keeps them: NBA would be [UNK].
    return info.unknown_id in tokenize_texts(info.tokenizer, ["A"])[0]
