"""The type, range and description of every setting. The defaults are in conf/base/parameters.yml."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

MODEL_SETTING_SUFFIXES = ("backbone", "encoder")  # of the settings whose value is a checkpoint
PIPELINE_ONLY_SETTINGS = ("data_dir", "split", "test_rows", "k", "model", "table", "out", "force", "study")
INPUT_SETTINGS = ("dataset", "sheet", "encoding", "columns")
CLOZE_VIEWS = ("mask", "template", "tokens", "ending")  # the fields of `ViewWeights` that need the cloze encoder
DEFAULT_FALSE_REJECTION_RATE = 0.05  # if task.lost_share is null
MAX_DEFAULT_TUNING_STEPS = {"adam": 30, "normalized": 16}  # by optimizer, if tuning.steps is null


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number, not true or false")
    return value


def _allow_surrogates(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Skip pydantic's string validation, which rejects the surrogates in a file name that is not UTF-8."""
    return value if value and type(value) is str else validate(value)


_NotBoolean = BeforeValidator(_reject_boolean)
NonNegativeInt = Annotated[int, Field(ge=0), _NotBoolean]
PositiveInt = Annotated[int, Field(ge=1), _NotBoolean]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False), _NotBoolean]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False), _NotBoolean]
Fraction = Annotated[float, Field(ge=0, lt=1), _NotBoolean]
NonEmptyString = Annotated[str, Field(min_length=1)]
FilePath = Annotated[NonEmptyString, WrapValidator(_allow_surrogates)]


class FrozenConfig(BaseModel):
    """An immutable configuration section that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class DownloadSource(FrozenConfig):
    """The download location of a benchmark dataset."""

    url: str
    """The URL prefix to which each file name is appended; empty if the dataset has no download."""
    files: dict[str, str | None]
    """The SHA-256 checksum of each file, by name; null skips the verification."""
    unzip: bool = False
    """Whether the files are ZIP archives to extract."""


class DatasetSpec(FrozenConfig):
    """An entry of datasets.yml."""

    reader: str
    """The name of the reader that parses the dataset's files."""
    source: DownloadSource = DownloadSource(url="", files={})
    """Where missing files are downloaded from."""
    classes: dict[str, str] = {}
    """The class name for each label in the files."""
    prompt_length: NonNegativeInt | None = None
    """The paper's N for this dataset, which applies unless the backbone has a default of its own."""
    defaults: dict[str, Any] = {}
    """This dataset's values for settings that are null."""


class ColumnSettings(FrozenConfig):
    """The columns of an input table."""

    text: NonEmptyString | None
    """The text column, as a header or a 1-based number; null detects it."""
    label: NonEmptyString | None
    """The label column, as a header or a 1-based number; null detects it."""
    classes: FilePath | None
    """The path of a table of class names and, optionally, descriptions."""


class TaskSettings(FrozenConfig):
    """The kind of classification task."""

    multi_label: bool
    """Whether a text may have several labels, which are joined by `|`."""
    levels: bool
    """Whether labels are hierarchical, written as `parent/child`."""
    other: NonEmptyString | None
    """The label of out-of-scope examples, which belong to no class."""
    lost_share: Annotated[Fraction, Field(le=0.5)] | None
    """The target false rejection rate of `out_of_scope` on in-scope texts; null is the saved model's, or 0.05."""
    class_prior: Literal["auto", "labels", "uniform"]
    """The class prior: `labels` follows the label counts, `uniform` ignores them, and `auto` decides from the data."""

    @model_validator(mode="after")
    def _check_exclusive_options(self) -> Self:
        if self.multi_label and self.levels:
            raise ValueError("set task.multi_label or task.levels, not both")
        return self

    @property
    def false_rejection_rate(self) -> float:
        return DEFAULT_FALSE_REJECTION_RATE if self.lost_share is None else self.lost_share

    @property
    def training_overrides(self) -> dict[str, Any]:
        """The task settings that affect training and differ from their defaults, by dotted key."""
        options = {"task.multi_label": self.multi_label, "task.levels": self.levels, "task.other": self.other}
        overrides: dict[str, Any] = {key: value for key, value in options.items() if value}
        if self.class_prior != "auto":
            overrides["task.class_prior"] = self.class_prior
        return overrides


class TextSettings(FrozenConfig):
    """Text preprocessing."""

    max_characters: Annotated[PositiveInt, Field(le=100_000)]
    """The length at which a text is truncated; truncated texts are counted and reported."""
    strip_markup: bool
    """Whether an HTML text is reduced to its visible text before encoding."""


class ComputeSettings(FrozenConfig):
    """The device and numeric precision of the encoders."""

    device: Literal["auto", "cpu", "cuda", "mps"]
    """The torch device; `auto` selects `cuda` if a GPU can run a kernel, and otherwise `cpu`."""
    precision: Literal["auto", "float32", "bfloat16", "int8"]
    """The precision; `auto` selects the first of int8, bfloat16 and float32 that suits the encoder and hardware."""
    recheck: NonNegativeFloat
    """In bfloat16, the margin between a text's top two log-probabilities below which it is re-encoded in float32."""


class TowerSettings(FrozenConfig):
    """The text tower of a stitched backbone."""

    kind: Literal["sentence", "cloze"] | None
    """A sentence encoder, or a masked language model under `template`; null is `sentence` if it has a modules.json."""
    prompt: str | None
    """A sentence encoder's prefix for each text, with an optional `{instruction}` slot; null is its default."""
    cache_prompt: bool | None
    """Whether the prompt's states are computed once; null does so for an instruction-tuned BERT or XLM-RoBERTa."""


class InversionSettings(FrozenConfig):
    """Model inversion, which computes the visual prompts (Algorithm 1)."""

    steps: NonNegativeInt
    """The number of optimization steps for each image; null is 80 on `stitched`, and otherwise 40."""
    learning_rate: PositiveFloat
    """The initial learning rate; null is 1 on `stitched`, and otherwise 0.3."""
    betas: tuple[Fraction, Fraction]
    """Adam's decay rates for the first and second moment estimates."""
    anneal: bool
    """Whether the learning rate decays to zero on a cosine schedule."""
    image_size: Annotated[PositiveInt, Field(le=1024)]
    """The side length of a pseudo image, in pixels; null is 32 on `stitched`, and otherwise 64."""
    initial_deviation: PositiveFloat
    """The standard deviation of the Gaussian noise that initializes an image."""
    batch_size: PositiveInt | None
    """The number of images inverted together, which does not affect the result; null selects it for the device."""
    objective: Literal["cosine", "centred", "contrastive"]
    """The loss: `cosine` is the paper's Equation 2, while `centred` and `contrastive` couple the classes."""
    images: PositiveInt
    """The number of pseudo images averaged per class; more than 1 departs from the paper."""
    augment: bool
    """Whether each step computes the loss on a random crop of the image, which departs from the paper."""
    smooth: bool
    """Whether to optimize a spectrum biased to low frequencies, within the pixel range; departs from the paper."""


class TuningSettings(FrozenConfig):
    """Soft prompt tuning (Algorithm 2)."""

    steps: NonNegativeInt | None
    """The number of optimization steps; null is 50, or if stitched 2 + 2k, up to 16 (`normalized`) or 30 (`adam`)."""
    learning_rate: PositiveFloat | None
    """The initial learning rate; null is 0.4 times the standard deviation of the backbone's word embeddings."""
    anneal: bool
    """Whether the learning rate decays to zero on a cosine schedule."""
    patience: PositiveInt | None
    """The number of steps without a better validation score before early stopping; null disables it."""
    batch_size: PositiveInt | None
    """The number of training examples per step; null uses all of them."""
    class_chunk: PositiveInt | None
    """The number of classes whose activations are stored, which bounds memory; null selects it for the device."""
    optimizer: Literal["adam", "normalized"]
    """The paper's `adam`, or `normalized`: gradient steps of a fixed length; null is the latter on `stitched`."""
    renormalise: bool
    """Whether Equation 3's sum is L2-normalized, making the score a cosine similarity; departs from the paper."""
    centre: bool
    """Whether each modality's mean is subtracted, which departs from the paper; null is the backbone's default."""
    visual: Literal["inverted", "noise", "text"]
    """The visual prompt: `inverted`, or as a control `noise` (an unoptimized image) or `text` (the class name)."""


class ViewWeights(FrozenConfig):
    """The relative weight of each view whose encoder is set. A weight of 0 disables the view."""

    mask: NonNegativeFloat
    """The weight of the cloze encoder's mean state at the template's first masks."""
    template: NonNegativeFloat
    """The weight of the cloze encoder's mean state over the template tokens around those masks."""
    tokens: NonNegativeFloat
    """The weight of the cloze encoder's mean state over the text's tokens."""
    ending: NonNegativeFloat
    """The weight of the cloze encoder's mean state at the masks after the text, if both sides have masks."""
    sentence: NonNegativeFloat
    """The weight of the embedding from `multiview.sentence_encoder`."""
    tower: NonNegativeFloat
    """The weight of the backbone's text tower, whose class vectors include `alpha` times the visual prompts."""
    second: NonNegativeFloat
    """The weight of the embedding from `multiview.second_encoder`."""
    verdict: NonNegativeFloat
    """The weight of the features from `multiview.verdict_encoder`."""


class MultiviewSettings(FrozenConfig):
    """The `multiview` method. Each encoder is a Hugging Face model name or a directory."""

    sentence_encoder: NonEmptyString
    """The main encoder, which is any sentence-transformers model; also set by `--encoder`."""
    prompt: str | None
    """The prefix of each text, with an optional `{instruction}` slot; null is the encoder's default."""
    cache_prompt: bool | None
    """Whether the prompt's states are computed once; null does so for an instruction-tuned BERT or XLM-RoBERTa."""
    windows: bool
    """Whether a long text is encoded as the mean of its windows; false truncates it, unless the prompt is cached."""
    sentence_pooling: Literal["mean", "cls"] | None
    """The pooling of the last layer, applied with no prompt; null pools as sentence-transformers does."""
    cloze_encoder: NonEmptyString | None
    """An optional masked language model that encodes each text in `template`."""
    cloze_layers: PositiveInt | None
    """The number of leading layers of the cloze encoder to use; null uses all of them."""
    second_encoder: NonEmptyString | None
    """An optional second sentence-transformers model."""
    second_prompt: str | None
    """The prefix of each text for the second encoder; null is that encoder's default."""
    verdict_encoder: NonEmptyString | None
    """An optional entailment model that tests each text against the hypothesis "This is good."."""
    views: ViewWeights
    """The relative weights of the views."""
    terms: bool
    """Whether a multi-label task also uses word unigram and bigram features."""
    ridge: Annotated[PositiveFloat, Field(ge=0.001)]
    """The regularization strength; a higher value gives less weight to the sample within-class covariance."""
    name_weight: NonNegativeFloat
    """The weight of the class names relative to the labelled examples."""
    kernel: bool | None
    """Whether the head includes kernel ridge regression; null selects by cross-validation."""
    self_training: bool | None
    """Whether unlabelled texts update the class means; null selects by cross-validation."""
    unlabelled_characters: NonNegativeInt
    """The maximum total length of the unlabelled texts used for self-training."""
    unlabelled_weight: PositiveFloat
    """The weight of an unlabelled text relative to a labelled example."""
    search_seconds: NonNegativeFloat
    """The time budget, from the start of a fit, for trying other instructions and the two trial encoders."""
    trial_cloze_encoder: NonEmptyString | None
    """The cloze encoder that model selection tries within `multiview.search_seconds`."""
    trial_second_encoder: NonEmptyString | None
    """The second encoder that model selection tries within `multiview.search_seconds`."""

    @property
    def view_weights(self) -> dict[str, float]:
        """The weight of each enabled view, which is one with a positive weight and an encoder."""
        optional_encoders = dict.fromkeys(CLOZE_VIEWS, self.cloze_encoder)
        optional_encoders |= {"second": self.second_encoder, "verdict": self.verdict_encoder}
        return {view: weight for view, weight in self.views if weight and optional_encoders.get(view, True)}

    @model_validator(mode="after")
    def _check_any_view_enabled(self) -> Self:
        if not self.view_weights:
            raise ValueError("at least one view in multiview.views needs an encoder and a weight above 0")
        return self


class TfidfSettings(FrozenConfig):
    """The `tfidf` method."""

    longest_ngram: Annotated[PositiveInt, Field(le=6)]
    """The maximum length of a character n-gram."""
    ridge: PositiveFloat
    """The regularization strength of the ridge regression."""


class StudentSettings(FrozenConfig):
    """Distillation by `vpt distil`."""

    texts: Annotated[PositiveInt, Field(ge=100, le=200_000)]
    """The maximum number of texts that the teacher labels; a larger table is sampled."""
    word_encoder: NonEmptyString | None
    """The sentence encoder whose token embeddings give the word vectors; null is the teacher's."""
    width: Annotated[PositiveInt, Field(le=1024)]
    """The dimension of a word vector."""
    anchors: Annotated[PositiveInt, Field(le=4096)]
    """The number of landmarks, which are representative texts that each text is compared with."""
    ridge: PositiveFloat
    """The regularization strength of the student's ridge regression."""
    most_escalated: Annotated[PositiveFloat, Field(le=1)]
    """With `--escalate`, the maximum fraction of texts that are passed to the teacher."""


class BaselineSettings(FrozenConfig):
    """Settings shared by the paper's baselines."""

    encoder: NonEmptyString
    """The masked language model, as a Hugging Face model name or a directory."""
    max_tokens: PositiveInt
    """The number of tokens at which a text is truncated."""
    checks: PositiveInt
    """The number of evaluations on the validation examples during training."""
    least_steps: NonNegativeInt
    """The minimum number of training steps, which applies if the epochs amount to fewer."""


class FineTuningSettings(FrozenConfig):
    """Settings shared by the baselines that fine-tune the whole encoder."""

    epochs: NonNegativeFloat
    """The number of passes over the training examples."""
    learning_rate: PositiveFloat
    """The optimizer's learning rate."""
    batch_size: PositiveInt
    """The number of texts per training step."""


class PetSettings(FineTuningSettings):
    """The `pet` baseline."""

    masking: Fraction
    """The fraction of a text's tokens that are masked for the auxiliary language modelling loss."""


class PTuningSettings(PetSettings):
    """The `p_tuning` baseline."""

    vectors: PositiveInt
    """The number of learned prompt vectors between the template and the text."""


class LmBffSettings(FineTuningSettings):
    """The `lm_bff` baseline."""

    templates: NonNegativeInt
    """The number of generated templates that compete with `template`; 0 disables the search."""
    search_epochs: NonNegativeFloat
    """The number of training epochs on each candidate template before they are ranked."""
    demonstrations: NonNegativeInt
    """The maximum number of training examples appended to a text, each from a different class."""
    demonstration_tokens: PositiveInt
    """The number of tokens at which a demonstration's text is truncated."""
    draws: PositiveInt
    """The number of demonstration samples that a prediction is averaged over."""


class EflSettings(FineTuningSettings):
    """The `efl` baseline."""

    negatives: PositiveInt
    """The number of incorrect classes that a text is paired with in each epoch."""


class StudySettings(FrozenConfig):
    """The `study` pipeline, whose experiments are defined in study.yml."""

    scheduler: NonEmptyString | None
    """The address of a Dask scheduler; null starts a local cluster."""
    workers: PositiveInt
    """The number of workers in the local cluster."""
    seeds: PositiveInt | None
    """The maximum number of seeds per cell; null sets no limit."""
    datasets: NonEmptyString | None
    """The datasets to run, joined by `+`, as in `thucnews10+csldcp`; null runs all of them."""
    exhibits: NonEmptyString | None
    """The tables and figures to produce, as in `table2+figure3`; null produces all of them."""
    compare: NonEmptyString | None
    """The methods to compare on `dataset` instead of the paper's exhibits, as in `vpt+tfidf`."""
    grid: list[NonEmptyString]
    """The settings to sweep on `dataset` instead of the paper's exhibits, each as in `alpha=0,0.5,1`."""
    run: bool
    """Whether to run the experiments; false only estimates their cost and reports on the finished cells."""
    out: NonEmptyString
    """The output directory."""


class Settings(FrozenConfig):
    """All settings, for Kedro, the `vpt` command and the Python class."""

    dataset: NonEmptyString
    """A name in datasets.yml, or the path of a table or of a directory with train.csv and test.csv."""
    data_dir: NonEmptyString
    """The directory that has one subdirectory per benchmark dataset."""
    split: Annotated[NonNegativeInt, Field(le=4)]
    """The index of one of FewCLUE's five published splits, independent of `seed`."""
    test_rows: PositiveInt | None
    """The size of a fixed sample of the test set to score; null scores the whole set."""
    seed: NonNegativeInt
    """The random seed for sampling the shots and initializing the prompts."""
    k: NonNegativeInt
    """The examples per class for training, and again for validation; 0 is zero-shot; null is the dataset's default."""
    method: NonEmptyString
    """The name of the classification method."""
    instruction: NonEmptyString | None
    """One sentence on what to classify by; null is "Classify the text"; also set by `--instruction`."""
    backbone: NonEmptyString
    """A name in backbones.yml, a Hugging Face name or a directory; null is `stitched` for `vpt`, else `siglip2`."""
    image_encoder: NonEmptyString | None
    """The model that provides the image tower if the backbone has only a text tower; null is the backbone's."""
    alpha: NonNegativeFloat | None
    """The visual prompt's weight in Equation 3; null is the backbone's default, which on `stitched` is k^(-1/3)."""
    prompt_length: NonNegativeInt
    """N, the number of soft prompt tokens; null is 4 on `stitched`, and otherwise the paper's N, or 10."""
    temperature: PositiveFloat
    """The softmax temperature, tau in Equation 4; null is the backbone's default."""
    template: NonEmptyString
    """A cloze template with `[MASK]` and `{text}`, or `generic`; null is the dataset's default."""
    model: NonEmptyString | None
    """The model directory for the `predict` pipeline; null is the newest model trained with these settings."""
    table: NonEmptyString | None
    """The input table of the `predict` pipeline."""
    out: NonEmptyString
    """The output table of the `predict` pipeline."""
    force: bool
    """Whether `out` and the study's report may overwrite files that the pipeline did not write."""
    sheet: NonEmptyString | None
    """The sheet of an input workbook, as a name or a 1-based number; null detects it."""
    encoding: NonEmptyString | None
    """The character encoding of an input text file, such as `big5`; null detects it."""
    columns: ColumnSettings
    """The columns of an input table."""
    task: TaskSettings
    """The kind of classification task."""
    text: TextSettings
    """Text preprocessing."""
    compute: ComputeSettings
    """The device and numeric precision of the encoders."""
    tower: TowerSettings
    """The text tower of a stitched backbone."""
    inversion: InversionSettings
    """Model inversion (Algorithm 1)."""
    tuning: TuningSettings
    """Soft prompt tuning (Algorithm 2)."""
    multiview: MultiviewSettings
    """The `multiview` method."""
    tfidf: TfidfSettings
    """The `tfidf` method."""
    student: StudentSettings
    """Distillation by `vpt distil`."""
    baselines: BaselineSettings
    """Settings shared by the paper's baselines."""
    pet: PetSettings
    """The `pet` baseline."""
    p_tuning: PTuningSettings
    """The `p_tuning` baseline."""
    lm_bff: LmBffSettings
    """The `lm_bff` baseline."""
    efl: EflSettings
    """The `efl` baseline."""
    study: StudySettings
    """The `study` pipeline."""

    @field_validator("template")
    @classmethod
    def _check_template_slots(cls, template: str) -> str:
        if template.count("{text}") != 1 or "[MASK]" not in template:
            raise ValueError("it should be generic, or contain {text} once and at least one [MASK]")
        return template

    @property
    def backbone_key(self) -> str | list[Any]:
        """The settings that determine the backbone's embeddings, for use in a hash."""
        if not self.image_encoder:
            return self.backbone
        # Stored visual prompts are found by this key, so that of a cloze tower must not change.
        sentence_options = [self.instruction, self.tower.prompt, self.tower.cache_prompt]
        if self.tower.kind == "sentence":
            return [self.backbone, self.image_encoder, *sentence_options]
        given_options = [option for option in sentence_options if option is not None]
        return [self.backbone, self.image_encoder, self.template, *given_options]

    def get_visual_weight(self, shot_count: int) -> float:
        """Return `alpha`, or else a weight that decreases with `shot_count`.

        The fixed visual prompt reduces the variance of a class with few examples, but biases one with many.
        """
        return max(shot_count, 1) ** (-1 / 3) if self.alpha is None else self.alpha

    def get_tuning_steps(self, shot_count: int) -> int:
        """Return `tuning.steps`, or else a count that grows with `shot_count`, since few examples overfit quickly."""
        if self.tuning.steps is not None:
            return self.tuning.steps
        return min(2 + 2 * shot_count, MAX_DEFAULT_TUNING_STEPS[self.tuning.optimizer])
