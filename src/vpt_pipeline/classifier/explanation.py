"""Word-level explanations by occlusion: the words whose removal most lowers the predicted class's log-odds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vpt_pipeline.classifier.model import Model
from vpt_pipeline.data.language import extract_terms, segment_text
from vpt_pipeline.progress import create_progress_bar

MAX_EXPLANATION_WORDS = 3
MAX_CANDIDATE_WORDS = 12  # each candidate requires encoding the text once more


def explain_predictions(model: Model, texts: Sequence[str]) -> list[list[str]]:
    """Return up to `MAX_EXPLANATION_WORDS` words for each text, in descending order of importance."""
    explanations = []
    with create_progress_bar(len(texts), "Explaining", "rows") as progress_bar:
        for text in texts:
            explanations.append(_explain_text(model, model.featurizer.get_encoded_text(text)))
            progress_bar.update()
    return explanations


def _explain_text(model: Model, text: str) -> list[str]:
    candidates = list(dict.fromkeys(extract_terms(text)))
    if len(candidates) < 2:
        return candidates
    if model.escalation:
        student_predictions = replace(model, escalation=None).predict([text])
        if model.escalation.should_escalate(student_predictions)[0]:
            model = model.escalation.teacher
    class_index = int(model.predict([text]).predicted[0])

    def compute_log_odds(texts: list[str]) -> np.ndarray:
        probabilities = model.head.predict_proba(model.featurizer(texts))[:, class_index].clip(1e-12, 1 - 1e-12)
        return np.log(probabilities / (1 - probabilities))

    if len(candidates) > MAX_CANDIDATE_WORDS:
        # Keep the words that score highest on their own, which is cheaper than occluding each one.
        top_indices = np.argsort(-compute_log_odds(candidates), kind="stable")[:MAX_CANDIDATE_WORDS]
        candidates = [candidates[index] for index in top_indices]
    full_log_odds, *occluded_log_odds = compute_log_odds([text, *(_remove_word(text, word) for word in candidates)])
    top_indices = np.argsort(occluded_log_odds, kind="stable")[:MAX_EXPLANATION_WORDS]
    return [candidates[index] for index in top_indices if occluded_log_odds[index] < full_log_odds]


def _remove_word(text: str, word: str) -> str:
    return "".join(segment for segment in segment_text(text) if segment != word)
