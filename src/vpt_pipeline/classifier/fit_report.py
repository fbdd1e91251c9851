"""The fit report, from which the printed summary, the model card and the MLflow metrics are produced.

The field names of these records are keys in model.json, so renaming one requires a migration.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from vpt_pipeline.errors import format_list
from vpt_pipeline.evaluation.metrics import describe_accuracy, describe_task_scores
from vpt_pipeline.methods.class_prior import PriorBasis
from vpt_pipeline.tables.provenance import MIN_SAMPLE_ROWS

MAX_LISTED_CLASSES = 5  # classes, or confused pairs, on one line of the summary
MAX_LISTED_RARE_CLASSES = 30
MAX_LISTED_LABEL_ISSUES = 10
MAX_EXCERPT_CHARACTERS = 40
LOW_ACCURACY_THRESHOLD = 0.75  # below it, many label issues are errors of the model
RECOMMENDED_STUDENT_TEXTS = 2000  # with fewer texts, a student is much less accurate than its teacher

TrialStatus = Literal["accepted", "rejected", "unavailable", "timed out", "interrupted"]
PRIOR_EXPLANATIONS: dict[PriorBasis, str] = {
    "setting": "as set by task.class_prior",
    "balanced": "because the classes are balanced",
    "random": "because the labelled rows are consistent with a random sample",
    "distribution": "because the labelled rows and the unlabelled texts have different distributions",
    "one class": "because only one class has examples; if they are a random sample, set task.class_prior=labels",
    "order": "because the rows are grouped by class; if they are a random sample, set task.class_prior=labels",
    "ties": "because many classes have equal counts; if the rows are a random sample, set task.class_prior=labels",
}


class FrozenRecord(BaseModel):
    model_config = ConfigDict(frozen=True)


class AccuracyEstimate(FrozenRecord):
    """The accuracy on held-out examples, with its 95% confidence interval."""

    method: str  # how the examples were held out, such as "5-fold cross-validation"
    rows: int  # the number of scored examples
    accuracy: float
    accuracy_interval: tuple[float, float]
    majority_accuracy: float | None = None  # of always predicting the scored examples' most frequent label
    micro_f1: float | None = None  # for a multi-label task
    parent_accuracy: float | None = None  # for a hierarchical task
    parent_majority_accuracy: float | None = None
    is_random_sample: bool = False  # true if the labelling page sampled the rows; otherwise randomness is assumed


class LabelIssue(FrozenRecord):
    """A training example whose out-of-fold prediction is much more probable than its label."""

    row: int  # the row number that the user sees
    label: str
    prediction: str


class TrialResult(FrozenRecord):
    """The result of one trial of `--preset best`."""

    setting: str
    value: str
    status: TrialStatus

    def describe(self) -> str:
        return f"Trial of {self.setting}={self.value!r}: {self.status}."


class PriorReport(FrozenRecord):
    """The class prior, and the reason for it."""

    probabilities: dict[str, float]  # by fitted class
    basis: PriorBasis

    def describe(self) -> str:
        if len(set(self.probabilities.values())) == 1:
            distribution = "uniform"
        else:
            ranked_classes = sorted(self.probabilities, key=lambda name: -self.probabilities[name])
            entries = (f"{name} {self.probabilities[name]:.0%}" for name in ranked_classes)
            distribution = format_list(entries, MAX_LISTED_CLASSES)
        return f"Class prior: {distribution}, {PRIOR_EXPLANATIONS[self.basis]}."


class DistillationReport(FrozenRecord):
    """A student's agreement with its teacher on held-out texts."""

    texts: int  # the number of texts that the teacher labelled
    held_out: int  # the number of those on which agreement is measured
    agreement: float
    teacher: AccuracyEstimate | None = None
    escalated: float | None = None  # the fraction of texts that is deferred to the teacher
    escalated_agreement: float | None = None
    rare_classes: list[str] = []  # classes with too few texts to learn, in ascending order of size

    def format_lines(self) -> Iterator[str]:
        """Yield the lines of a student's summary."""
        yield f"Student model, distilled from the teacher's predictions for {self.texts:,} texts."
        yield f"Agreement with the teacher: {self.agreement:.1%} of {self.held_out:,} held-out texts."
        if self.rare_classes:
            class_list = format_list(self.rare_classes, MAX_LISTED_RARE_CLASSES)
            yield f"Classes with too few texts, which are seldom or never predicted: {class_list}."
        if self.escalated is not None:
            yield (
                f"Escalating the most uncertain {self.escalated:.0%} of texts to the teacher "
                f"raises agreement to {self.escalated_agreement:.1%}."
            )
        if self.teacher:
            yield f"The teacher's estimated accuracy: {describe_accuracy(self.teacher.model_dump())}."
        if self.texts < RECOMMENDED_STUDENT_TEXTS:
            yield (
                f"With fewer than {RECOMMENDED_STUDENT_TEXTS:,} texts, a student is much less accurate than its "
                "teacher. Distil again with more texts."
            )


class FitReport(FrozenRecord):
    """Statistics of the training data, the selected settings, and held-out results. It contains no training text."""

    rows: dict[str, int]  # the number of training examples of each fitted class
    distinct_rows: int | None = None  # the total, which is below the sum of `rows` in a multi-label task
    other_rows: int = 0  # the number of out-of-scope examples
    other_rows_used: bool = False  # whether the out-of-scope detector uses them
    unlabelled_rows: int = 0  # the number of texts used for self-training
    unsampled_rows: int = 0  # the number of training examples that are not a random sample, and so are not scored
    encoders: list[str] = []
    instruction: str | None = None
    has_kernel: bool = False
    class_prior: PriorReport | None = None
    trials: list[TrialResult] = []
    choices: list[str] = []  # formats 1 and 2 store sentences instead of the five fields above
    # The values that fitting gave to null settings, by dotted key. The settings stay null, so a refit decides again.
    selected_settings: dict[str, Any] = {}
    added: list[str] = []  # the zero-shot classes
    text_column: str | None = None
    label_column: str | None = None
    rows_cut: int = 0  # the number of truncated training texts
    cut_at: str = "text.max_characters"  # the setting that limits the text length
    wordless: bool = False  # over a tenth of the training texts have no letters, so such texts can be in scope
    history: list[dict[str, int | float]] = []  # the metrics of each gradient step

    estimate: AccuracyEstimate | None = None
    val_accuracy: float | None = None  # the estimate's accuracy, if it is from a validation set
    recall: dict[str, float] = {}  # by class, on held-out examples
    confused: list[tuple[str, str, int]] = []  # (label, prediction, row count)
    suspects: list[LabelIssue] = []
    distillation: DistillationReport | None = None  # set for a student, which has no `estimate`

    def format_lines(self, texts: Mapping[int, str] | None = None) -> Iterator[str]:
        """Yield the lines of the summary. `texts`, by row number, provide an excerpt for each label issue."""
        yield f"{len(self.rows):,} classes, {self.distinct_rows or sum(self.rows.values()):,} distinct training rows."
        if self.distillation:
            yield from self.distillation.format_lines()
            return
        if self.other_rows and self.other_rows_used:
            yield f"{self.other_rows:,} out-of-scope examples are used for out-of-scope detection."
        elif self.other_rows:
            yield f"{self.other_rows:,} out-of-scope examples are unused, because the classes have too few examples."
        yield from self.describe_selection()
        if self.rows_cut:
            yield f"Truncated at {self.cut_at}: {self.rows_cut:,} rows."
        if self.added:
            yield f"Zero-shot classes, which these figures exclude: {format_list(self.added)}."
        yield from self.describe_estimate()
        if self.recall:
            yield from self._describe_class_errors()
            yield from self._describe_label_issues(texts or {})

    def describe_selection(self) -> Iterator[str]:
        """Yield lines on the encoders, the trials, the head and the class prior."""
        yield from self.choices
        if self.encoders:
            instruction_clause = f", with the instruction {self.instruction!r}" if self.instruction else ""
            yield f"Texts are encoded by {format_list(self.encoders)}{instruction_clause}."
        yield from (trial.describe() for trial in self.trials)
        if self.has_kernel:
            yield "The head includes kernel ridge regression."
        if self.class_prior:
            yield self.class_prior.describe()

    def describe_estimate(self) -> Iterator[str]:
        """Yield the accuracy estimate and its assumptions, or the reason that there is none."""
        estimate = self.estimate
        if not estimate:
            if self.unsampled_rows or self.unlabelled_rows:
                yield (
                    f"No accuracy estimate: it requires {MIN_SAMPLE_ROWS} rows that were sampled at random or labelled "
                    "without seeing a prediction, and two examples in most classes."
                )
            else:
                yield "No accuracy estimate: it requires two examples in at least half of the classes."
            return

        sample_clause = ""
        if estimate.is_random_sample:
            sample_clause = ", on randomly sampled rows"
        elif self.unsampled_rows:
            sample_clause = ", on the rows that you labelled without seeing a prediction"
        scores = estimate.model_dump()
        yield f"Estimated accuracy, by {estimate.method}{sample_clause}: {describe_accuracy(scores)}."
        yield from describe_task_scores(scores)
        if not estimate.is_random_sample:
            yield "The interval assumes that those rows are a random sample of the texts."
            if self.unsampled_rows:
                yield "The interval has no upper bound, because the estimate understates the gain from corrections."

    def _describe_class_errors(self) -> Iterator[str]:
        if untested_classes := [name for name in self.rows if name not in self.recall]:
            yield f"Too few examples to estimate recall: {format_list(untested_classes)}."
        ranked_classes = sorted(self.recall, key=self.recall.__getitem__)
        recalls = (f"{name} {self.recall[name]:.0%}" for name in ranked_classes)
        yield f"Recall, lowest first: {format_list(recalls, MAX_LISTED_CLASSES)}."
        if self.confused:
            pairs = (f"{label} predicted as {prediction} ({count})" for label, prediction, count in self.confused)
            yield f"Most frequent confusions: {format_list(pairs)}."

    def _describe_label_issues(self, texts: Mapping[int, str]) -> Iterator[str]:
        if not self.suspects:
            return
        has_low_accuracy = self.estimate and self.estimate.accuracy < LOW_ACCURACY_THRESHOLD
        caveat = " (at this accuracy, many are model errors)" if has_low_accuracy else ""
        yield f"Rows most likely to be mislabelled{caveat}:"
        for issue in self.suspects[:MAX_LISTED_LABEL_ISSUES]:
            excerpt = " ".join(texts.get(issue.row, "").split())[:MAX_EXCERPT_CHARACTERS]
            yield f"  row {issue.row}: labelled {issue.label}, predicted {issue.prediction}  {excerpt}".rstrip()
