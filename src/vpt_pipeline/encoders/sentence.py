"""Sentence encoders, their prompts, and the featurizer that selects one from the settings."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from vpt_pipeline.config.settings import ComputeSettings, Settings
from vpt_pipeline.encoders.base import EncoderNetwork, TextEncoder
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.encoders.instructed import InstructedEncoder, is_prefix_cacheable
from vpt_pipeline.encoders.tokenization import TokenTemplate
from vpt_pipeline.errors import VptError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from vpt_pipeline.encoders.sbert_adapter import SentenceNetwork

DEFAULT_INSTRUCTION = "Classify the text"  # stored models depend on it
INSTRUCTION_FIELD = "{instruction}"
INSTRUCTION_TEMPLATE = "Instruct: {instruction}\nQuery: "
# From the model cards of models whose files declare no prompt. bge uses a prompt only for retrieval.
TEMPLATES_BY_NAME_PATTERN = {r"e5\b.*\binstruct": INSTRUCTION_TEMPLATE, r"\be5-(small|base|large)": "query: "}
PROMPTS_FILE = "config_sentence_transformers.json"
ENTAILMENT_HYPOTHESIS = "This is good."


class SentenceTransformerEncoder(TextEncoder):
    """Reproduces `SentenceTransformer.encode`, with the model's own prompt, length limit, pooling and projection."""

    def __init__(
        self, checkpoint: Checkpoint, compute: ComputeSettings, prompt: str = "", uses_windows: bool = False
    ) -> None:
        """`prompt` replaces the model's default prompt. With `uses_windows`, a long text is split, not truncated."""
        identity_options = {"prompt": prompt, "windows": uses_windows}
        super().__init__(checkpoint, compute, **{name: value for name, value in identity_options.items() if value})
        self.prompt = prompt
        self.uses_windows = uses_windows

    @property
    def shared_graph_encoder(self) -> TextEncoder:
        return SentenceTransformerEncoder(self.checkpoint, self.compute, self.prompt)

    def load_tokenizer(self) -> Tokenizer:
        return self.load_network().tokenizer

    def load_token_template(self) -> TokenTemplate:
        return replace(self.load_network().token_template, truncates=not self.uses_windows)

    def load_network(self) -> SentenceNetwork:
        from vpt_pipeline.encoders.pretrained import load_shared_model
        from vpt_pipeline.encoders.sbert_adapter import load_sentence_network

        return load_shared_model(load_sentence_network, self.checkpoint, self.compute, self.prompt)


class SentenceEncoder(TextEncoder):
    """Any `transformers` model with an explicit `pooling`, `mean` or `cls`."""

    def __init__(self, checkpoint: Checkpoint, compute: ComputeSettings, pooling: str) -> None:
        super().__init__(checkpoint, compute, pooling=pooling)
        self.pooling = pooling

    def load_network(self) -> EncoderNetwork:
        from vpt_pipeline.encoders.pretrained import load_language_model, load_shared_model
        from vpt_pipeline.encoders.torch_networks import LastLayerPooler

        model = load_shared_model(load_language_model, self.checkpoint, self.compute, None)
        return LastLayerPooler(model, self.pooling)


class EntailmentEncoder(SentenceEncoder):
    """Returns an entailment model's [CLS] state for each text paired with `ENTAILMENT_HYPOTHESIS`.

    The hypothesis is fixed, so a text takes one forward pass regardless of the number of classes.
    """

    def __init__(self, checkpoint: Checkpoint, compute: ComputeSettings) -> None:
        super().__init__(checkpoint, compute, "cls")

    def load_token_template(self) -> TokenTemplate:
        pair = self.tokenizer.encode("0", ENTAILMENT_HYPOTHESIS)
        premise_indices = [index for index, sequence_id in enumerate(pair.sequence_ids) if sequence_id == 0]
        return replace(
            super().load_token_template(),
            prefix_ids=pair.ids[: premise_indices[0]],
            suffix_ids=pair.ids[premise_indices[-1] + 1 :],
        )


class SentenceFeaturizer(Featurizer):
    """Returns the embeddings of `multiview.sentence_encoder` under the key `sentence`."""

    SETTING_KEYS = (
        "instruction",
        *(
            f"multiview.{name}"
            for name in ("sentence_encoder", "sentence_pooling", "prompt", "cache_prompt", "windows")
        ),
    )

    def create_encoders(self) -> dict[str, TextEncoder]:
        multiview, compute = self.settings.multiview, self.settings.compute
        checkpoint = self.resolve_checkpoint(multiview.sentence_encoder)
        template, is_cached = resolve_sentence_prompt(checkpoint, self.settings)
        if multiview.sentence_pooling:
            return {"sentence": SentenceEncoder(checkpoint, compute, multiview.sentence_pooling)}
        prompt = format_prompt(template, self.settings.instruction)
        return {"sentence": create_prompted_encoder(checkpoint, compute, prompt, is_cached, multiview.windows)}


def create_prompted_encoder(
    checkpoint: Checkpoint, compute: ComputeSettings, prompt: str, is_cached: bool, uses_windows: bool = True
) -> InstructedEncoder | SentenceTransformerEncoder:
    """Return the encoder that puts `prompt` before each text, and computes its states once if `is_cached`."""
    if is_cached:
        return InstructedEncoder(checkpoint, compute, prompt)
    return SentenceTransformerEncoder(checkpoint, compute, prompt, uses_windows)


def find_prompt_template(checkpoint: Checkpoint) -> str:
    """Return the model's prompt for classification, with `INSTRUCTION_FIELD` if it accepts an instruction."""
    has_prompts_file = (checkpoint.directory_with_modules / PROMPTS_FILE).is_file()
    config = checkpoint.read_json(PROMPTS_FILE) if has_prompts_file else {}
    prompts = {name.lower(): prompt for name, prompt in (config.get("prompts") or {}).items() if prompt}
    default_prompt_name = (config.get("default_prompt_name") or "").lower()
    if declared_prompt := prompts.get("classification") or prompts.get(default_prompt_name):
        return declared_prompt
    # Qwen3-Embedding declares its format in its retrieval prompt.
    if match := re.fullmatch(r"(Instruct: ).+(\nQuery: ?)", prompts.get("query", "")):
        return match[1] + INSTRUCTION_FIELD + match[2]
    # A path into the hub's cache has the form models--OWNER--NAME/snapshots/COMMIT.
    path = Path(checkpoint.name)
    model_name = path.parents[1].name if path.parent.name == "snapshots" else path.name
    model_name = model_name.lower().replace("_", "-")
    for pattern, template in TEMPLATES_BY_NAME_PATTERN.items():
        if re.search(pattern, model_name):
            return template
    return ""


def resolve_sentence_prompt(checkpoint: Checkpoint, settings: Settings) -> tuple[str, bool]:
    """Return `multiview.prompt` and `multiview.cache_prompt`, with their nulls resolved."""
    multiview, instruction = settings.multiview, settings.instruction
    if not multiview.sentence_pooling:
        return resolve_prompt(checkpoint, multiview.prompt, multiview.cache_prompt, instruction, "multiview")
    if multiview.prompt or instruction:
        raise VptError(
            f"multiview.sentence_pooling={multiview.sentence_pooling} requires no prompt and no instruction, got "
            f"multiview.prompt={multiview.prompt!r} and instruction={instruction!r}."
        )
    return "", False


def resolve_prompt(
    checkpoint: Checkpoint, template: str | None, is_cached: bool | None, instruction: str | None, section: str
) -> tuple[str, bool]:
    """Return `template` and `is_cached`, which are the settings `prompt` and `cache_prompt` of `section`.

    The checkpoint is read only to resolve one that is None.
    """
    if template is None:
        template = find_prompt_template(checkpoint)
    if instruction and INSTRUCTION_FIELD not in template:
        raise VptError(
            f"{checkpoint.name} does not accept an instruction: its prompt is {template!r}. "
            f"Omit the instruction, or set {section}.prompt to a template that contains {INSTRUCTION_FIELD}."
        )
    if is_cached is None:
        is_cached = INSTRUCTION_FIELD in template and is_prefix_cacheable(checkpoint)
    return template, is_cached


def format_prompt(template: str, instruction: str | None) -> str:
    """Insert `instruction`, or else `DEFAULT_INSTRUCTION`, into `template`, collapsing its whitespace."""
    return template.replace(INSTRUCTION_FIELD, " ".join((instruction or DEFAULT_INSTRUCTION).split()))
