"""Checkpoints of real `transformers` architectures, with tiny dimensions and random weights."""

import json
import string
from pathlib import Path

import torch
import transformers as hf
from tokenizers import AddedToken, ByteLevelBPETokenizer, Regex, Tokenizer, models, pre_tokenizers, processors

from vpt_pipeline.config.resolution import GENERIC_TEMPLATE
from vpt_pipeline.data.corpus import DEMO_PATH

SPECIAL_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
CHARACTERS = sorted(
    set(DEMO_PATH.read_text(encoding="utf-8-sig").lower() + GENERIC_TEMPLATE.lower() + "军添加修改删除受益品算")
    | set(string.ascii_lowercase + string.digits)
)
VOCABULARY = {token: index for index, token in enumerate([*SPECIAL_TOKENS.values(), *CHARACTERS])}
LAYER_CONFIG = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT_CONFIG = LAYER_CONFIG | {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
VISION_CONFIG = LAYER_CONFIG | {"image_size": 32, "patch_size": 16}
CONTEXT_LENGTH = 48


def build_character_tokenizer(template):
    """Return a tokenizer with one token per character. `template` adds the special tokens, as in "[CLS] $A [SEP]"."""
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split(Regex("."), "isolated")]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        template, f"{template} $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL_TOKENS)


def build_byte_pair_tokenizer():
    """Return a RoBERTa tokenizer: a word's token includes the preceding space, and the mask token strips it."""
    tokenizer = ByteLevelBPETokenizer()
    training_text = "This is about: the team won.. It was sports news! Won. 2 goals ( (sports) money"
    tokenizer.train_from_iterator(
        [training_text, " sports money"] * 2, 400, special_tokens=["<pad>", "<unk>", "<s>", "</s>", "<mask>"]
    )
    model = json.loads(tokenizer.to_str())["model"]
    mask_token = AddedToken("<mask>", lstrip=True, special=True)
    return hf.RobertaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])), mask_token=mask_token)


def build_checkpoint(architecture, directory: Path, seed=0, context_length=CONTEXT_LENGTH):
    """Save a model and its tokenizer in `directory`, and return that path as a string.

    `context_length` applies to the text tower of two-tower architectures only.
    """
    torch.manual_seed(seed)
    _build_model(architecture, context_length).save_pretrained(directory)
    _build_tokenizer(architecture).save_pretrained(directory)
    pixel_statistics = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(pixel_statistics))
    return str(directory)


def _build_model(architecture, context_length):
    towers = {"text_config": TEXT_CONFIG | {"max_position_embeddings": context_length}, "vision_config": VISION_CONFIG}
    bert = TEXT_CONFIG | {"max_position_embeddings": 128, "initializer_range": 0.1}
    constructors = {
        "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(**towers)),
        "clip": lambda: hf.CLIPModel(hf.CLIPConfig(**towers, projection_dim=32)),
        "chinese_clip": lambda: hf.ChineseCLIPModel(hf.ChineseCLIPConfig(**towers, projection_dim=32)),
        "cloze": lambda: hf.BertForMaskedLM(hf.BertConfig(**bert)),
        "pretraining": lambda: hf.BertForPreTraining(hf.BertConfig(**bert)),
        "roberta": lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**bert)),
        "byte_pair": lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**bert)),
        "mpnet": lambda: hf.MPNetModel(hf.MPNetConfig(**bert)),
        "roformer": lambda: hf.RoFormerModel(hf.RoFormerConfig(**bert)),
        "megatron": lambda: hf.MegatronBertModel(hf.MegatronBertConfig(**bert)),
        "qwen3": lambda: hf.Qwen3Model(hf.Qwen3Config(**bert, num_key_value_heads=1, head_dim=16)),
        "sentence": lambda: hf.BertModel(hf.BertConfig(**bert)),
        "xlm_roberta": lambda: hf.XLMRobertaModel(hf.XLMRobertaConfig(**bert)),
    }
    return constructors[architecture]()


def _build_tokenizer(architecture):
    if architecture == "byte_pair":
        return build_byte_pair_tokenizer()
    if architecture in ("siglip", "qwen3"):
        return build_character_tokenizer("$A [SEP]")
    return build_character_tokenizer("[CLS] $A [SEP]")
