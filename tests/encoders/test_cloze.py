from dataclasses import replace

import numpy as np
import pytest
import tiny_models
import torch
import transformers

from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.cloze import ClozeEncoder

TEMPLATE = "关于[MASK][MASK]：{text}很[MASK]"


@pytest.mark.parametrize("architecture", ["cloze", "roberta"])
def test_each_view_is_the_mean_of_its_hidden_states(tiny_checkpoints, make_settings, architecture):
    path, text = tiny_checkpoints[architecture], "主队夺冠"
    ids = transformers.AutoTokenizer.from_pretrained(path)(TEMPLATE.format(text=text))["input_ids"]
    model = transformers.AutoModel.from_pretrained(path).eval()
    with torch.no_grad():
        (states,) = model(torch.tensor([ids])).last_hidden_state
    mask, template, tokens, ending = states[3:5].mean(0), states[:6].mean(0), states[6:10].mean(0), states[11]
    encoder = ClozeEncoder(Checkpoint.find(path), make_settings().compute, TEMPLATE)
    np.testing.assert_allclose(encoder.encode([text])[0], torch.cat([mask, template, tokens, ending]), atol=1e-5)


def test_a_literal_mask_in_a_text_is_never_a_mask_token(make_settings, tmp_path):
    checkpoint = Checkpoint.find(tiny_models.build_checkpoint("cloze", tmp_path))  # its tokenizer is not yet cached
    encoder = ClozeEncoder(checkpoint, make_settings().compute, TEMPLATE)
    # Lowercasing would turn [MASK] into [mask], which is not a special token.
    encoder.token_template = replace(encoder.token_template, lowercase=False)
    first_ids, second_ids = (encoder.tokenize(["a [MASK] b"])[0] for _ in range(2))
    assert tiny_models.VOCABULARY["[MASK]"] not in first_ids
    assert first_ids == second_ids


@pytest.mark.parametrize("template", ["This is about [MASK]: {text}. It is [MASK].", "{text} It was[MASK] [MASK]"])
@pytest.mark.parametrize("text", ["the team won", "Won.", "(sports) news!", "2 goals"])
def test_byte_pair_ids_equal_those_of_the_filled_template(tiny_checkpoints, make_settings, template, text):
    path = tiny_checkpoints["byte_pair"]
    filled_template = template.format(text=text).replace("[MASK]", "<mask>")
    expected = transformers.AutoTokenizer.from_pretrained(path)(filled_template)["input_ids"]
    encoder = ClozeEncoder(Checkpoint.find(path), make_settings().compute, template)
    ids, _ = encoder.token_template.build_batch(encoder.tokenize([text]))
    assert ids.tolist() == [expected]
