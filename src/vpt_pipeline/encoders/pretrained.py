"""Loading of `transformers` models and tokenizers: thread-safe, cached per process, and strict about weights."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import AddedToken, Tokenizer

from vpt_pipeline.config.settings import ComputeSettings
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.devices import resolve_device, resolve_dtype
from vpt_pipeline.encoders.tokenization import TokenIds, configure_tokenizer, find_special_tokens
from vpt_pipeline.encoders.torch_networks import freeze_model
from vpt_pipeline.errors import VptError, format_list, summarize_error

# While `transformers` loads a model, it patches torch for the whole process and uses the global random generator.
TORCH_STATE_LOCK = threading.RLock()
MAX_SEQUENCE_LENGTH = 512  # in tokens; a longer text is split into windows


@dataclass(frozen=True)
class TokenizerInfo:
    """A fast tokenizer with its special token ids and its length limit."""

    tokenizer: Tokenizer
    prefix_ids: TokenIds  # the special tokens before a text
    suffix_ids: TokenIds  # the special tokens after a text
    pad_id: int
    unknown_id: int | None
    mask_id: int | None
    max_length: int  # the maximum sequence length in pretraining

    @property
    def mask_token(self) -> AddedToken:
        return self.tokenizer.get_added_tokens_decoder()[self.mask_id or 0]


@contextmanager
def guard_loading(checkpoint: Checkpoint, description: str) -> Iterator[None]:
    """Hold `TORCH_STATE_LOCK`, silence `transformers`, and convert any exception to `VptError`.

    `description` names what is being loaded, such as "a tokenizer".
    """
    with TORCH_STATE_LOCK:
        previous_verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        previous_hook = transformers.logging.set_tqdm_hook(
            lambda create_bar, args, kwargs: create_bar(*args, **kwargs | {"disable": True})
        )
        try:
            yield
        except VptError:
            raise
        except Exception as error:
            raise VptError(f"Cannot load {checkpoint.name} as {description}: {summarize_error(error)}") from error
        finally:
            transformers.logging.set_tqdm_hook(previous_hook)
            transformers.logging.set_verbosity(previous_verbosity)


@lru_cache(maxsize=8)
def load_tokenizer_info(checkpoint: Checkpoint) -> TokenizerInfo:
    with guard_loading(checkpoint, "a tokenizer"):
        try:
            wrapper = transformers.AutoTokenizer.from_pretrained(checkpoint.directory)
        except ImportError:  # a slow tokenizer requires sentencepiece
            wrapper = None
    return extract_tokenizer_info(wrapper, checkpoint)


def extract_tokenizer_info(wrapper: Any, checkpoint: Checkpoint) -> TokenizerInfo:
    """Return the back end and the special tokens of the `transformers` tokenizer `wrapper`.

    Do not call `wrapper` afterwards, because each call resets the back end's padding and truncation.
    """
    if not isinstance(getattr(wrapper, "backend_tokenizer", None), Tokenizer):
        raise VptError(
            f"{checkpoint.name} has no fast tokenizer for the `tokenizers` library, which is also true of SigLIP 1. "
            "Choose another model, such as siglip2."
        )
    tokenizer = configure_tokenizer(wrapper.backend_tokenizer)
    prefix_ids, suffix_ids = find_special_tokens(tokenizer)
    return TokenizerInfo(
        tokenizer,
        prefix_ids=prefix_ids,
        suffix_ids=suffix_ids,
        pad_id=wrapper.pad_token_id or 0,
        unknown_id=wrapper.unk_token_id,
        mask_id=wrapper.mask_token_id,
        max_length=wrapper.model_max_length,
    )


@lru_cache(maxsize=8)
def load_config(checkpoint: Checkpoint) -> Any:
    with guard_loading(checkpoint, "a model"):
        return transformers.AutoConfig.from_pretrained(checkpoint.directory)


def get_max_length(checkpoint: Checkpoint) -> int:
    """Return the longest sequence that both the tokenizer and the model allow, up to `MAX_SEQUENCE_LENGTH`."""
    # RoBERTa reserves two entries of its position table.
    position_count = getattr(load_config(checkpoint), "max_position_embeddings", MAX_SEQUENCE_LENGTH + 2) - 2
    return min(load_tokenizer_info(checkpoint).max_length, position_count, MAX_SEQUENCE_LENGTH)


def load_pretrained_model(
    class_name: str,
    checkpoint: Checkpoint,
    optional_modules: tuple[str, ...] = ("pooler",),
    directory: Path | None = None,
    **config: Any,
) -> Any:
    """Load `checkpoint` in float32 as the `transformers` class `class_name`.

    A missing weight raises `VptError`, unless its name contains one of `optional_modules`.
    """
    directory = directory or checkpoint.directory
    with guard_loading(checkpoint, class_name):
        # With `use_kernels`, transformers would download CUDA kernels from the hub, which fails offline.
        model, loading_info = getattr(transformers, class_name).from_pretrained(
            directory, dtype=torch.float32, output_loading_info=True, use_kernels=False, **config
        )
    missing_keys = [key for key in loading_info["missing_keys"] if not any(name in key for name in optional_modules)]
    if missing_keys:
        raise VptError(
            f"{checkpoint.name} is missing weights that {class_name} requires: {format_list(sorted(missing_keys), 3)}."
        )
    return model


def get_attention_options(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Return the `from_pretrained` options that select the fastest attention implementation for training.

    On a CPU in bfloat16, the fused kernel's backward pass takes four times as long as that of eager attention.
    """
    return {"attn_implementation": "eager"} if device.type == "cpu" and dtype == torch.bfloat16 else {}


def load_language_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, layer_count: int | None
) -> Any:
    """Load a frozen model without a task head. If `layer_count` is given, keep only that many of its first layers."""
    config = load_config(checkpoint)
    overrides = {"num_hidden_layers": min(layer_count, config.num_hidden_layers)} if layer_count else {}
    return freeze_model(load_pretrained_model("AutoModel", checkpoint, **overrides), device, dtype, config.model_type)


def load_compact_language_model(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    """Load a frozen model whose word table keeps the checkpoint's precision, which saves 0.5 GB in the default one."""
    model = load_language_model(checkpoint, device, dtype, None)
    table = model.get_input_embeddings().to(load_config(checkpoint).dtype or torch.float32)
    table.register_forward_hook(lambda module, inputs, embeddings: embeddings.float())
    return model


def load_shared_model(
    loader: Callable[..., Any], checkpoint: Checkpoint, compute: ComputeSettings, *options: Any
) -> Any:
    """Return `loader(checkpoint, device, dtype, *options)`, cached so that encoders share one copy of the model."""
    device = resolve_device(compute.device)
    with TORCH_STATE_LOCK:
        return load_once(loader, checkpoint, device, resolve_dtype(compute.precision, device), *options)


@lru_cache(maxsize=8)
def load_once(loader: Callable[..., Any], *arguments: Any) -> Any:
    """Return `loader(*arguments)` from the cache that `release_shared_models` clears."""
    return loader(*arguments)


def release_shared_models() -> None:
    """Free the memory of the frozen models that no encoder references, for example before fine-tuning."""
    load_once.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()
