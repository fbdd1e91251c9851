"""Knowledge distillation: training a small student model on a teacher's predictions for unlabelled texts."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from vpt_pipeline.classifier.calibration import LOGISTIC_PRIOR_MEAN, CalibratedHead, compute_label_set_probability
from vpt_pipeline.classifier.fit_report import MAX_LISTED_RARE_CLASSES, DistillationReport, FitReport
from vpt_pipeline.classifier.model import Escalation, Model
from vpt_pipeline.classifier.out_of_scope import DetectorInputs, compute_leave_one_out_similarity, fit_class_centroids
from vpt_pipeline.classifier.predictions import Predictions
from vpt_pipeline.config.resolution import ConfigTree, flatten_config, override_settings
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.normalization import get_duplicate_key, is_placeholder
from vpt_pipeline.data.splits import sample_by_hash
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.features import Features, select_feature_rows
from vpt_pipeline.encoders.ngrams import NgramFeaturizer
from vpt_pipeline.encoders.word_vectors import WordVectors, build_word_vectors
from vpt_pipeline.errors import VptError, format_list, wrap_import_errors
from vpt_pipeline.methods import STUDENT_METHOD
from vpt_pipeline.methods.student import StudentHead, StudentTrainer

MIN_STUDENT_TEXTS = 100
HELD_OUT_FRACTION = 0.2  # of the texts, for calibration and for measuring agreement with the teacher
MAX_HELD_OUT_TEXTS = 4000
MAX_OUT_OF_SCOPE_TEXTS = 300  # stored in the student; prediction compares every text with all of them
MAX_ACCURACY_LOSS = 0.003  # escalation stops once the expected accuracy is within this of the teacher's

MIN_CLASS_TEXTS = 10  # a class with fewer texts is rare, and a student is unlikely to learn it
MIN_GAP_RATIO = 10  # between consecutive class sizes; a long-tailed distribution has no such gap
MAX_ABSENT_FRACTION = 1 / 3  # of the teacher's training examples, in classes that are absent from the texts
MIN_CONFIDENT_FRACTION = 0.25  # of a class's predictions, at or above the median confidence
EM_ITERATIONS = 100


class MissingClassesError(VptError):
    """The unlabelled texts lack some of the teacher's classes, as the first rows of a sorted table would."""


@wrap_import_errors()
def distil(teacher: Model, texts: Iterable[str], escalate: bool = False, overrides: ConfigTree | None = None) -> Model:
    """Return a calibrated student that is trained on the teacher's predictions for `texts`.

    With `escalate`, the student defers its most uncertain texts to the teacher. `overrides` may set `student.*` only.
    """
    if teacher.escalation:
        teacher = teacher.escalation.teacher
    settings = _build_student_settings(teacher, overrides or {})
    sample = sample_distinct_texts(texts, settings.student.texts)
    if len(sample) < MIN_STUDENT_TEXTS:
        raise VptError(
            f"Distillation requires at least {MIN_STUDENT_TEXTS} distinct texts, got {len(sample)}. "
            "Provide several thousand for good accuracy."
        )

    featurizer = NgramFeaturizer(settings)
    teacher_predictions = teacher.predict_in_batches(sample)
    rare_classes = check_class_coverage(teacher_predictions, teacher.report.rows)
    features = featurizer(sample)
    word_vectors = _compute_word_vectors(teacher, featurizer, sample)
    teacher_logits = _compute_teacher_logits(teacher_predictions)
    trainer = StudentTrainer(features["counts"], teacher_logits, word_vectors, settings.student)

    # The sample is in random order, so its first texts serve as the held-out set.
    held_out_count = min(round(HELD_OUT_FRACTION * len(sample)), MAX_HELD_OUT_TEXTS)
    held_out_features = select_feature_rows(features, np.arange(held_out_count))
    held_out_scores = trainer.fit_head(start_index=held_out_count).score(held_out_features)

    student_head = trainer.fit_head()
    head = _fit_student_detector(student_head, features, teacher_predictions, held_out_scores)
    if len(word_vectors.lexical_terms) and not teacher.report.wordless:
        head = replace(head, base_head=replace(student_head, lexical_terms=word_vectors.lexical_terms))
    held_out_targets = _sample_targets(teacher_predictions.probabilities[:held_out_count], settings)
    head = head.with_calibration(held_out_scores, held_out_targets)

    student_predictions = Predictions.from_probabilities(
        teacher.class_names, settings.task, head.calibrate_scores(held_out_scores), head.multilabel_calibrator
    )
    agrees = (student_predictions.label_mask == teacher_predictions.label_mask[:held_out_count]).all(axis=1)
    distillation_report = DistillationReport(
        texts=len(sample),
        held_out=held_out_count,
        agreement=agrees.mean(),
        teacher=teacher.report.estimate,
        rare_classes=rare_classes,
    )

    escalation = None
    if escalate:
        max_fraction = settings.student.most_escalated
        threshold = _select_escalation_threshold(student_predictions, teacher_predictions, max_fraction)
        escalation = Escalation(teacher, threshold)
        is_escalated = escalation.should_escalate(student_predictions)
        distillation_report = distillation_report.model_copy(
            update={"escalated": is_escalated.mean(), "escalated_agreement": (agrees | is_escalated).mean()}
        )
    inherited_fields = teacher.report.model_dump(include={"distinct_rows", "text_column", "label_column", "wordless"})
    class_counts = {name: teacher.report.rows.get(name, 0) for name in teacher.class_names}
    return Model(
        settings,
        featurizer,
        head,
        FitReport(rows=class_counts, distillation=distillation_report, **inherited_fields),
        teacher.fitted_classes | teacher.added_classes,
        training_fingerprints=teacher.training_fingerprints,
        label_values=teacher.label_values,
        indicator_columns=teacher.indicator_columns,
        escalation=escalation,
    )


def sample_distinct_texts(texts: Iterable[str], max_count: int) -> list[str]:
    """Return up to `max_count` texts in a fixed pseudo-random order, without blanks, placeholders or duplicates."""
    # Oversample, because deduplication removes some texts.
    sample = sample_by_hash((text for text in texts if text.strip()), 2 * max_count)
    texts_by_key = {get_duplicate_key(text): text for text in sample if not is_placeholder(text)}
    return list(texts_by_key.values())[:max_count]


def _build_student_settings(teacher: Model, overrides: ConfigTree) -> Settings:
    if teacher.settings.method == STUDENT_METHOD:
        raise VptError("Cannot distil a student model. Distil its teacher instead.")
    if invalid_keys := [key for key, _ in flatten_config(overrides) if not key.startswith("student.")]:
        raise VptError(
            f"Distillation accepts only student.* settings. To change {format_list(invalid_keys)}, "
            "fit the teacher again."
        )
    settings = override_settings(override_settings(teacher.settings, overrides), {"method": STUDENT_METHOD})
    word_encoder = settings.student.word_encoder or settings.multiview.sentence_encoder
    return override_settings(settings, {"student.word_encoder": word_encoder})


def _compute_word_vectors(teacher: Model, featurizer: NgramFeaturizer, texts: list[str]) -> WordVectors:
    """Embed the vocabulary of `texts` with `student.word_encoder`, at the teacher's revision if it uses that model."""
    encoder_name = featurizer.settings.student.word_encoder or ""
    revision = teacher.featurizer.revisions.get(encoder_name)
    checkpoint = Checkpoint(encoder_name, revision) if revision else Checkpoint.find(encoder_name)
    preprocessed_texts = [featurizer.preprocess_text(text) for text in texts]
    return build_word_vectors(checkpoint, featurizer.settings.compute, preprocessed_texts)


def _compute_teacher_logits(teacher_predictions: Predictions) -> np.ndarray:
    """Convert the teacher's probabilities to regression targets, on the scale that calibration's prior assumes."""
    probabilities = teacher_predictions.probabilities.clip(1e-30, 1 - 1e-12)
    if teacher_predictions.task.multi_label:
        slope, intercept = LOGISTIC_PRIOR_MEAN
        return (np.log(probabilities / (1 - probabilities)) - intercept) / slope
    log_probabilities = np.log(probabilities)
    return log_probabilities - log_probabilities.mean(axis=1, keepdims=True)


def _sample_targets(probabilities: np.ndarray, settings: Settings) -> np.ndarray:
    """Sample calibration targets from the teacher's `probabilities`.

    With sampled targets the student's confidence estimates its accuracy, not its agreement with the teacher.
    """
    rng = np.random.default_rng(settings.seed)
    if settings.task.multi_label:
        return rng.random(probabilities.shape) < probabilities
    return (np.log(probabilities.clip(1e-30)) + rng.gumbel(size=probabilities.shape)).argmax(axis=1)


def _fit_student_detector(
    student_head: StudentHead, features: Features, teacher_predictions: Predictions, held_out_scores: np.ndarray
) -> CalibratedHead:
    """Return `student_head` with class centroids and an out-of-scope detector. `held_out_scores` are the first texts'.

    The texts that the teacher rejects serve as out-of-scope examples. It rejects `task.lost_share` of in-scope texts
    by design, so that many of the rejected texts, the most confident ones, are treated as in scope.
    """
    text_count = len(teacher_predictions.probabilities)
    rejected_indices = np.flatnonzero(teacher_predictions.out_of_scope)
    false_rejection_count = round(teacher_predictions.task.false_rejection_rate * text_count)
    confidence_order = np.argsort(-teacher_predictions.confidence[rejected_indices], kind="stable")
    out_of_scope_indices = np.sort(rejected_indices[confidence_order][false_rejection_count:])
    in_scope_indices = np.setdiff1d(np.arange(text_count), out_of_scope_indices)

    embeddings = student_head.embed_features(select_feature_rows(features, in_scope_indices))
    targets = teacher_predictions.predicted[in_scope_indices]
    zero_name_embeddings = np.zeros((len(teacher_predictions.classes), embeddings.shape[1]), np.float32)
    centroids = fit_class_centroids(zero_name_embeddings, embeddings, targets, student_head.min_similarity)

    is_held_out = in_scope_indices < len(held_out_scores)
    top_scores = held_out_scores[in_scope_indices[is_held_out]].max(axis=1)
    similarities = compute_leave_one_out_similarity(embeddings, targets, centroids.vectors)
    in_scope = DetectorInputs(top_scores, similarities[is_held_out], embeddings[is_held_out])
    out_of_scope_features: Features = {}
    if len(out_of_scope_indices):
        out_of_scope_features = select_feature_rows(features, out_of_scope_indices[:MAX_OUT_OF_SCOPE_TEXTS])
    return CalibratedHead(student_head, centroids).with_detector(in_scope, out_of_scope_features)


def _select_escalation_threshold(
    student_predictions: Predictions, teacher_predictions: Predictions, max_fraction: float
) -> float:
    """Return the highest uncertainty threshold that meets `MAX_ACCURACY_LOSS`, escalating at most `max_fraction`.

    `student_predictions` are for the held-out texts, which are the first rows of `teacher_predictions`.
    """
    text_count = len(student_predictions.probabilities)
    probabilities = teacher_predictions.probabilities[:text_count]

    def compute_expected_accuracy(label_mask: np.ndarray) -> np.ndarray:
        if student_predictions.task.multi_label:
            return compute_label_set_probability(probabilities, label_mask)
        return probabilities[label_mask]

    teacher_accuracy = compute_expected_accuracy(teacher_predictions.label_mask[:text_count])
    student_accuracy = compute_expected_accuracy(student_predictions.label_mask)
    uncertainty_order = np.argsort(-student_predictions.uncertainty, kind="stable")
    losses = (teacher_accuracy - student_accuracy)[uncertainty_order]
    remaining_losses = np.cumsum(losses[::-1])[::-1] / text_count  # entry i: the loss if the first i are escalated
    required_count = int((remaining_losses > MAX_ACCURACY_LOSS).sum())
    escalated_count = min(required_count, int(max_fraction * text_count), text_count - 1)
    return float(student_predictions.uncertainty[uncertainty_order[escalated_count]])


def check_class_coverage(predictions: Predictions, training_counts: dict[str, int]) -> list[str]:
    """Return the classes with fewer than `MIN_CLASS_TEXTS` texts, or raise if they are absent rather than rare.

    `predictions` are the teacher's, and `training_counts` is its number of examples per class. In a long-tailed
    distribution, class sizes decrease gradually and few are zero. Classes are absent if many are near zero, or if a
    gap separates them from all the others.
    """
    label_counts = np.array([training_counts.get(name, 0) + 1 for name in predictions.classes])
    counts = _estimate_class_counts(predictions, label_counts)
    is_rare = counts < MIN_CLASS_TEXTS
    rare_classes = [predictions.classes[index] for index in np.argsort(counts, kind="stable") if is_rare[index]]
    smallest_common_count = MIN_CLASS_TEXTS if is_rare.all() else counts[~is_rare].min()
    is_absent = is_rare & (counts < smallest_common_count / MIN_GAP_RATIO)
    has_gap = counts.min() < 1 and (is_absent == is_rare).all() and smallest_common_count >= 2 * MIN_CLASS_TEXTS
    if has_gap or np.average(is_absent, weights=label_counts) > MAX_ABSENT_FRACTION:
        raise MissingClassesError(
            f"The {len(predictions.probabilities):,} unlabelled texts have too few examples of {len(rare_classes)} of "
            f"the teacher's {len(counts)} classes: {format_list(rare_classes, MAX_LISTED_RARE_CLASSES)}. "
            f"Add at least {MIN_CLASS_TEXTS} texts of each, or fit the teacher without those classes."
        )
    return rare_classes


def _estimate_class_counts(predictions: Predictions, label_counts: np.ndarray) -> np.ndarray:
    """Estimate each class's text count, corrected for teacher errors, which give an absent class many predictions.

    Each count is the maximum of three estimates, so that a class that is present is not reported as absent. Two are
    mixture estimates, for a uniform teacher prior and for one proportional to `label_counts`. An underconfident
    teacher biases both downward, so the third counts confident predictions, if errors cannot account for them.
    """
    predicted_counts = predictions.label_mask.sum(axis=0)
    if predictions.task.multi_label:
        return predicted_counts
    is_confident = predictions.confidence >= np.median(predictions.confidence)
    confident_counts = predictions.label_mask[is_confident].sum(axis=0)
    confident_counts[confident_counts < MIN_CONFIDENT_FRACTION * predicted_counts] = 0
    mixture_counts = [_fit_mixture_counts(predictions.probabilities / prior) for prior in (1, label_counts)]
    return np.max([confident_counts, *mixture_counts], axis=0)


def _fit_mixture_counts(likelihoods: np.ndarray) -> np.ndarray:
    """Return the maximum-likelihood class counts, by expectation maximization, from [texts, classes] `likelihoods`."""
    counts = np.ones(likelihoods.shape[1])
    for _ in range(EM_ITERATIONS):
        counts *= (1 / (likelihoods @ counts)) @ likelihoods
    return counts
