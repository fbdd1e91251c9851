"""Adapts a sentence-transformers model to `EncoderNetwork`, so that it is batched, cached and exported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding, Transformer
from tokenizers import Tokenizer
from torch import Tensor

from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.pretrained import extract_tokenizer_info, guard_loading, load_once, load_pretrained_model
from vpt_pipeline.encoders.tokenization import AdjacentText, TokenTemplate, configure_tokenizer
from vpt_pipeline.encoders.torch_networks import TorchNetwork, copy_structure, freeze_model
from vpt_pipeline.errors import VptError

PROBE_TEXT = "The 2 texts, 一二"
UNLIMITED_LENGTH = 10**9  # in tokens, for a model without a position limit, such as a static embedding


@dataclass(frozen=True)
class Preprocessing:
    """The equivalent of a model's `preprocess` method."""

    tokenizer: Tokenizer
    token_template: TokenTemplate
    extra_inputs: dict[str, Any]  # the inputs that are not tensors, such as the prompt's length


class SentenceNetwork(TorchNetwork):
    """Runs all the modules of a `SentenceTransformer` on token ids."""

    def __init__(self, model: SentenceTransformer, preprocessing: Preprocessing) -> None:
        first_module: Any = model[0]
        super().__init__(model, hidden_size=first_module.get_embedding_dimension())
        self.tokenizer = preprocessing.tokenizer
        self.token_template = preprocessing.token_template
        self.extra_inputs = preprocessing.extra_inputs

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "attention_mask": mask}
        if isinstance(self.model[0], StaticEmbedding):
            lengths = mask.sum(dim=1)
            inputs = {"input_ids": ids[mask.bool()], "offsets": lengths.cumsum(dim=0) - lengths}
        return self.model(inputs | self.extra_inputs)["sentence_embedding"][:, : self.model.truncate_dim]

    def get_input_embeddings(self) -> np.ndarray:
        """Return the input embedding table as float32 [tokens, dimension]."""
        module: Any = self.model[0]
        table = module.embedding if isinstance(module, StaticEmbedding) else module.auto_model.get_input_embeddings()
        return table.weight.detach().float().cpu().numpy()


def load_sentence_network(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, prompt: str
) -> SentenceNetwork:
    """Return a frozen network in `dtype`.

    Loading the tokenizer takes a second, so all dtypes copy one cached model. That model is never run, so it is safe
    to copy while other threads encode.
    """
    original_model, preprocessing = load_once(_load_sentence_transformer, checkpoint, device, prompt)
    first_module = original_model[0]
    shared_objects = (first_module.tokenizer, getattr(first_module, "processor", None))
    model = copy_structure(original_model, {id(shared): shared for shared in shared_objects})
    architecture = first_module.config.model_type if isinstance(first_module, Transformer) else "static"
    return SentenceNetwork(freeze_model(model, device, dtype, architecture), preprocessing)


def _load_sentence_transformer(
    checkpoint: Checkpoint, device: torch.device, prompt: str
) -> tuple[SentenceTransformer, Preprocessing]:
    directory = checkpoint.directory_with_modules
    with guard_loading(checkpoint, "a sentence-transformers model"):
        options = {"dtype": torch.float32, "use_kernels": False}
        model = SentenceTransformer(str(directory), device="cpu", local_files_only=True, model_kwargs=options)
        first_module = model[0]
        if not isinstance(first_module, Transformer | StaticEmbedding):
            raise VptError(
                f"The first module of {checkpoint.name} must be Transformer or StaticEmbedding, "
                f"got {type(first_module).__name__}."
            )
        if isinstance(first_module, Transformer):
            _check_weights(first_module, checkpoint, directory)
        model = model.to(device)
        return model, _infer_preprocessing(model, checkpoint, prompt)


def _check_weights(transformer: Transformer, checkpoint: Checkpoint, directory: Path) -> None:
    """Raise `VptError` if weights are missing, which sentence-transformers would initialize randomly."""
    if (directory / "config.json").is_file():
        load_pretrained_model(type(transformer.auto_model).__name__, checkpoint, directory=directory)


def _get_position_limit(transformer: Any) -> int:
    """Return the position count if positions start after the padding id, as in RoBERTa, or else `UNLIMITED_LENGTH`."""
    embeddings = getattr(transformer.auto_model, "embeddings", None)
    if embeddings is None or getattr(embeddings, "padding_idx", None) is None:
        return UNLIMITED_LENGTH
    return transformer.config.max_position_embeddings - embeddings.padding_idx - 1


def _infer_preprocessing(model: SentenceTransformer, checkpoint: Checkpoint, prompt: str) -> Preprocessing:
    """Derive the token template from the tokens that `model.preprocess` adds around `PROBE_TEXT`."""
    prompt = prompt or model.prompts.get(model.default_prompt_name or "") or ""
    inputs = model.preprocess([PROBE_TEXT], prompt=prompt or None)
    input_ids = inputs["input_ids"].flatten().tolist()
    extra_inputs = {name: value for name, value in inputs.items() if not isinstance(value, Tensor)}

    if isinstance(model[0], StaticEmbedding):
        max_length = (model[0].tokenizer.truncation or {}).get("max_length", UNLIMITED_LENGTH)
        tokenizer, pad_id = configure_tokenizer(model[0].tokenizer), 0
    else:
        info = extract_tokenizer_info(model.tokenizer, checkpoint)
        max_length = min(info.max_length, _get_position_limit(model[0]))
        tokenizer, pad_id = info.tokenizer, info.pad_id
        if model.tokenizer.truncation_side != "right":
            raise VptError(f"{checkpoint.name} has truncation_side=left, which is not supported.")

    adjacent_text = AdjacentText.from_strings(tokenizer, prompt, "")
    (text_ids,) = adjacent_text.tokenize(tokenizer, [PROBE_TEXT])
    text_starts = [start for start in range(len(input_ids)) if input_ids[start : start + len(text_ids)] == text_ids]
    if not text_starts:
        raise VptError(f"{checkpoint.name} modifies texts before tokenizing them, which is not supported.")
    token_template = TokenTemplate(
        prefix_ids=input_ids[: text_starts[-1]],
        suffix_ids=input_ids[text_starts[-1] + len(text_ids) :],
        pad_id=pad_id,
        max_length=max_length,
        lowercase=False,
        truncates=True,
        adjacent_text=adjacent_text,
    )
    return Preprocessing(tokenizer, token_template, extra_inputs)
