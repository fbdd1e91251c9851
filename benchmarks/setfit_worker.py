"""Train SetFit with its default settings and 20 iterations, and predict. `setfit_runner` starts this script.

Usage: python setfit_worker.py JOB_JSON RESULT_JSON

It runs in SetFit's virtual environment, so it cannot import the project.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from setfit import SetFitModel, Trainer, TrainingArguments
from torch import Tensor

ITERATION_COUNT = 20
WARM_UP_TEXT_COUNT = 32


def enable_sequence_packing(body: SentenceTransformer, verification_texts: list[str]) -> None:
    """Make a BERT-based `body` pack its batches during training, after verifying that embeddings do not change.

    Most of a batch is padding. Packing puts several short texts in one row, with separate position IDs and a
    block-diagonal attention mask, which gives the same hidden states and gradients in less time. It is for accuracy
    measurements only: SetFit is always timed without it.
    """
    bert = body[0].auto_model
    padded_forward = bert.forward
    packed_forward = partial(run_packed_forward, padded_forward)
    expected = body.encode(verification_texts, convert_to_tensor=True)
    bert.forward = packed_forward
    actual = body.encode(verification_texts, convert_to_tensor=True)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    bert.forward = lambda **inputs: (packed_forward if bert.training else padded_forward)(**inputs)


def run_packed_forward(forward: Callable[..., Any], input_ids: Tensor, attention_mask: Tensor, **_: Any) -> Any:
    """Call `forward` on the packed batch, and return its output with `last_hidden_state` in the padded layout."""
    is_token = attention_mask.bool()
    text_count, row_length = is_token.shape
    offsets = compute_packed_offsets(is_token.sum(dim=1).tolist(), row_length)
    packed_indices = (offsets[:, None] + torch.arange(row_length))[is_token]  # [tokens], into the flattened rows
    row_count = int(packed_indices.max()) // row_length + 1

    def pack(values: Tensor, padding_value: int) -> Tensor:
        token_values = values.expand(text_count, row_length)[is_token]
        packed = torch.full((row_count * row_length,), padding_value).index_put((packed_indices,), token_values)
        return packed.view(row_count, row_length)

    text_indices = pack(torch.arange(text_count)[:, None], -1)
    is_same_text = text_indices[:, None, :, None] == text_indices[:, None, None, :]
    output = forward(
        input_ids=pack(input_ids, 0),
        position_ids=pack(torch.arange(row_length), 0),
        token_type_ids=torch.zeros_like(text_indices),
        attention_mask=torch.where(is_same_text, 0.0, -1e9),
    )
    token_states = output.last_hidden_state.flatten(0, 1)[packed_indices]
    padded_states = token_states.new_zeros(text_count, row_length, token_states.shape[1])
    output.last_hidden_state = padded_states.index_put((is_token,), token_states)
    return output


def compute_packed_offsets(lengths: list[int], row_length: int) -> Tensor:
    """Return each text's offset in the flattened rows, by first-fit-decreasing bin packing."""
    used_lengths = [0] * len(lengths)
    offsets = [0] * len(lengths)
    for text_index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length = lengths[text_index]
        row_index = next(index for index, used in enumerate(used_lengths) if used + length <= row_length)
        offsets[text_index] = row_index * row_length + used_lengths[row_index]
        used_lengths[row_index] += length
    return torch.tensor(offsets)


def run_job(job: dict[str, Any]) -> dict[str, Any]:
    """Return the duration of each phase in seconds, the number of training steps, and the test predictions."""
    train_texts = job["train"]["text"]
    train_labels = job["train"]["label"]
    model_options = {"multi_target_strategy": "one-vs-rest"} if job["is_multi_label"] else {}
    model = SetFitModel.from_pretrained(job["encoder"], **model_options)
    if job["pack_sequences"] and model.device.type == "cpu":
        enable_sequence_packing(model.model_body, train_texts[::8])
    arguments = TrainingArguments(
        num_iterations=ITERATION_COUNT, max_steps=job["max_steps"], save_strategy="no", report_to="none"
    )
    trainer = Trainer(model, arguments, train_dataset=Dataset.from_dict(job["train"]))

    tuning_start = time.perf_counter()
    trainer.train_embeddings(train_texts, train_labels)
    head_start = time.perf_counter()
    trainer.train_classifier(train_texts, train_labels)
    head_end = time.perf_counter()
    model.predict(train_texts[:WARM_UP_TEXT_COUNT])
    prediction_start = time.perf_counter()
    predictions = model.predict(job["test_texts"])
    result = {
        "tuning_seconds": head_start - tuning_start,
        "head_seconds": head_end - head_start,
        "prediction_seconds": time.perf_counter() - prediction_start,
        "steps": trainer.st_trainer.state.global_step,
        "predictions": predictions.tolist(),
    }
    if job["is_multi_label"]:
        result["probabilities"] = model.predict_proba(job["test_texts"]).tolist()
    return result


if __name__ == "__main__":
    job_path, result_path = map(Path, sys.argv[1:])
    result_path.write_text(json.dumps(run_job(json.loads(job_path.read_bytes()))))
