"""The `p_tuning` baseline: PET with prompt vectors from an LSTM encoder between the template and the text."""

from dataclasses import replace

from vpt_pipeline.encoders.cloze import MIN_CLOZE_TEXT_TOKENS
from vpt_pipeline.encoders.pretrained import load_config
from vpt_pipeline.encoders.tokenization import TokenTemplate
from vpt_pipeline.errors import VptError
from vpt_pipeline.methods.base import TrainingData
from vpt_pipeline.methods.baselines.fine_tuning import FineTuningMethod
from vpt_pipeline.methods.baselines.networks import PromptEncoderNetwork, TrainableNetwork
from vpt_pipeline.methods.baselines.pet import PetTuner


class PTuningTuner(PetTuner):
    @property
    def token_template(self) -> TokenTemplate:
        """The configured template, with an id beyond the vocabulary for each prompt vector."""
        template = super().token_template
        first_prompt_id = load_config(self.cloze_encoder.checkpoint).vocab_size
        prompt_ids = range(first_prompt_id, first_prompt_id + self._prompt_length)
        return replace(template, prefix_ids=[*template.prefix_ids, *prompt_ids])

    @property
    def _prompt_length(self) -> int:
        """The number of prompt vectors. It is 0 in zero-shot use, where they would stay randomly initialized."""
        return self.settings.p_tuning.vectors if self.settings.k else 0

    def load_pretrained_network(self) -> TrainableNetwork:
        if not self._prompt_length:
            return super().load_pretrained_network()
        return PromptEncoderNetwork(self.cloze_encoder.checkpoint, self.settings.compute, self._prompt_length)

    def prepare_tensors(self, data: TrainingData) -> None:
        super().prepare_tensors(data)
        if self.token_template.max_text_tokens < MIN_CLOZE_TEXT_TOKENS:
            raise VptError(
                f"p_tuning.vectors={self._prompt_length} leaves fewer than {MIN_CLOZE_TEXT_TOKENS} tokens for the text "
                f"in the encoder's maximum length of {self.token_template.max_length}. Lower p_tuning.vectors."
            )


METHOD = FineTuningMethod(
    PTuningTuner, "p_tuning", description="Like pet, with learned prompt vectors in the template."
)
