import numpy as np
import pytest
import torch
import transformers

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.encoders import instructed
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.instructed import InstructedEncoder

CLASSES = ["体育", "财经"]


def test_embedding_equals_transformers_if_the_text_is_the_only_probe(instructed_checkpoint, make_settings, monkeypatch):
    text = "主队头球绝杀"
    monkeypatch.setattr(instructed, "PROBE_TEXTS", [text])
    encoder = InstructedEncoder(Checkpoint.find(instructed_checkpoint), make_settings().compute, "topic: ")
    inputs = transformers.AutoTokenizer.from_pretrained(instructed_checkpoint)(f"topic: {text}", return_tensors="pt")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(instructed_checkpoint)(**inputs).last_hidden_state
    prompt_length = 1 + len("topic:")  # [CLS], then one token per character
    np.testing.assert_allclose(encoder.encode([text]), states[:, prompt_length:].mean(dim=1), atol=1e-5)


def test_changing_the_encoder_of_a_loaded_model_resets_its_prompt(tiny_checkpoints, instructed_checkpoint, tmp_path):
    FewShotClassifier(classes=CLASSES, encoder=instructed_checkpoint).fit().save(tmp_path)
    classifier = FewShotClassifier.load(tmp_path).set_params(encoder=tiny_checkpoints["sentence"]).fit()
    settings = classifier.model_.settings.multiview
    assert (settings.prompt, settings.cache_prompt) == ("", False)


def test_fit_rejects_an_instruction_that_exceeds_the_length_limit(instructed_checkpoint):
    with pytest.raises(VptError, match=r"instruction.*\b2\d\d\b"):
        FewShotClassifier(classes=CLASSES, encoder=instructed_checkpoint, instruction="x" * 200).fit()


def test_fit_rejects_an_instruction_if_the_prompt_has_no_instruction_field(tiny_settings):
    with pytest.raises(VptError, match=r"multiview\.prompt.*\{instruction\}"):
        FewShotClassifier(classes=CLASSES, settings=tiny_settings, instruction="by topic").fit()


def test_fit_rejects_an_instruction_for_a_method_without_a_sentence_encoder():
    with pytest.raises(VptError, match=r"(?=.*instruction)(?=.*multiview)(?=.*tfidf)"):
        FewShotClassifier("tfidf", classes=CLASSES, instruction="by topic").fit()
