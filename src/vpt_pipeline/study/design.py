"""The schema of conf/base/study.yml. Field names are that file's keys."""

from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from vpt_pipeline.config.resolution import (
    ConfigTree,
    flatten_config,
    load_default_config,
    merge_configs,
    resolve_settings,
)
from vpt_pipeline.config.settings import FrozenConfig, PositiveFloat, PositiveInt, Settings, StudySettings
from vpt_pipeline.errors import VptError, describe_validation_error
from vpt_pipeline.study.grid import Grid

COMPARISON_EXHIBIT = "comparison"  # the only exhibit of `vpt compare`
_DEFAULT_COMPARISON_SEED_COUNT = 5
_DEFAULT_COMPARISON_METHODS = "vpt+multiview+tfidf"  # without a grid
_DEFAULT_COMPARISON_ROOT = Path("data/08_reporting/compare")


class Arm(FrozenConfig):
    """One configuration to evaluate, which is one row of a table."""

    settings: dict[str, Any] = {}
    scaled: dict[str, PositiveFloat] = {}  # integer setting -> multiplier of its resolved value
    absent: str = ""  # if set, the reason why the arm cannot be run


class Sweep(FrozenConfig):
    """Defines one arm for each of the `values` of `setting`. All arms share `settings`."""

    setting: str
    values: list[int | float]
    settings: dict[str, Any]


class Claim(FrozenConfig):
    """The hypothesis that `arm` is more accurate than every arm in `over`. `says` states it in the report."""

    says: str
    arm: str
    over: list[str] = []  # empty selects all other arms
    over_exhibit: str | None = None  # the exhibit that has those arms, if it is not the claim's own
    gain: PositiveFloat | None = None  # the claimed mean difference, in percentage points
    tolerance: PositiveFloat | None = None  # claims only that `arm` is never lower by more than this many points


class Exhibit(FrozenConfig):
    """One table or figure of the report."""

    title: str
    kind: Literal["statistics", "table", "bars", "line", "pictures"] = "table"
    note: str = ""
    datasets: list[str] | None = None  # None selects the design's datasets
    seeds: PositiveInt | None = None  # an upper limit on the design's seed count
    arms: dict[str, Arm] = {}
    sweep: Sweep | None = None
    paper: dict[str, dict[str, int | float | str]] = {}  # arm -> the paper's dataset, or "mean" -> published value
    published_by: str = "paper"
    claim: Claim | list[Claim] = []
    names: list[str] = []  # the class names to invert, if `kind` is "pictures"
    settings: dict[str, Any] = {}  # the overrides for that inversion

    @property
    def label(self) -> str:
        """The title's first sentence, such as "Table 2"."""
        return self.title.partition(". ")[0]

    @property
    def claims(self) -> list[Claim]:
        return [self.claim] if isinstance(self.claim, Claim) else self.claim

    @property
    def all_arms(self) -> dict[str, Arm]:
        """The arms that `sweep` defines if it is set, and otherwise `arms`."""
        if not (sweep := self.sweep):
            return self.arms
        return {f"{value:g}": Arm(settings=sweep.settings | {sweep.setting: value}) for value in sweep.values}


class BudgetRule(FrozenConfig):
    """Reduces the cost of the cells of `datasets` and `methods`. None matches all."""

    datasets: list[str] | None = None
    methods: list[str] | None = None
    seeds: PositiveInt | None = None  # an upper limit on the seed count
    settings: dict[str, Any] = {}
    skip: str = ""  # if set, the reason why the cells are skipped

    def is_applicable(self, dataset: str, method: str) -> bool:
        return (not self.datasets or dataset in self.datasets) and (not self.methods or method in self.methods)


class StudyDesign(FrozenConfig):
    """The contents of study.yml."""

    title: str = "A study"
    about: str = ""
    datasets: list[str]
    stand_ins: dict[str, str]  # a substitute dataset -> the paper's dataset that it replaces
    seeds: PositiveInt
    budget: list[BudgetRule]
    setting_labels: dict[str, str] = {}  # a setting's name -> its description in the report
    exhibits: dict[str, Exhibit]

    @property
    def all_datasets(self) -> list[str]:
        """`datasets`, followed by those that only an exhibit names."""
        exhibit_datasets = (dataset for exhibit in self.exhibits.values() for dataset in exhibit.datasets or ())
        return list(dict.fromkeys([*self.datasets, *exhibit_datasets]))

    def get_datasets(self, exhibit: Exhibit) -> list[str]:
        return exhibit.datasets or self.datasets

    def get_setting_label(self, setting: str) -> str:
        return self.setting_labels.get(setting, setting)

    def get_published_dataset(self, dataset: str) -> str:
        """Return the paper's dataset whose published values are shown beside the results on `dataset`."""
        return self.stand_ins.get(dataset, dataset)


class Study(FrozenConfig):
    """A design, with the Kedro configuration that is needed to resolve a cell's settings and run it on a worker."""

    design: StudyDesign
    parameters: dict[str, Any]
    runtime_params: dict[str, Any]  # from --params
    datasets: dict[str, Any]
    backbones: dict[str, Any]
    env: str | None
    conf_source: str

    @classmethod
    def from_json(cls, content: str) -> Study:
        """Validate `content`. If the settings select a comparison on one dataset, it replaces the design."""
        try:
            study = cls.model_validate_json(content)
        except ValidationError as error:
            raise VptError(f"Invalid study.yml: {describe_validation_error(error, skip_levels=1)}.") from None
        settings = study.get_settings()
        study_settings = resolve_study_settings(settings, study.runtime_params, study.datasets)
        runtime_params = merge_configs(study.runtime_params, {"study": study_settings.model_dump()})
        study = study.model_copy(update={"runtime_params": runtime_params})
        if not (grid := study.grid):
            return study
        grid.validate_values(study.get_settings)
        return study.model_copy(update={"design": _create_comparison_design(settings, grid)})

    @property
    def grid(self) -> Grid | None:
        """The methods and axes of a comparison, or None if the study is that of study.yml."""
        settings = self.get_settings().study
        return Grid.parse(settings.compare.split("+"), settings.grid) if settings.compare else None

    def get_settings(self, *overrides: ConfigTree, budget: tuple[ConfigTree, ...] = ()) -> Settings:
        """Resolve settings from, in increasing precedence: parameters.yml, `budget`, --params and `overrides`."""
        layers = (self.parameters, *budget, self.runtime_params, *overrides)
        return resolve_settings(*layers, datasets=self.datasets, backbones=self.backbones)


def get_dataset_name(dataset: str) -> str:
    """Return a dataset's display name: a benchmark's name, or the last component of a path."""
    return Path(dataset).resolve().name


def resolve_study_settings(settings: Settings, runtime_params: ConfigTree, datasets: ConfigTree) -> StudySettings:
    """Return `settings.study`. For a comparison on one dataset, `compare` and `out` take that mode's defaults.

    `study.compare` or `study.grid` selects a comparison, as does a `dataset` that is in `runtime_params` or is a path.
    """
    study = settings.study
    runtime_keys = dict(flatten_config(runtime_params)).keys()
    if not (study.compare or study.grid or "dataset" in runtime_keys or settings.dataset not in datasets):
        return study
    defaults = {"compare": study.compare or (settings.method if study.grid else _DEFAULT_COMPARISON_METHODS)}
    if "study.out" not in runtime_keys and study.out == load_default_config("parameters")["study"]["out"]:
        defaults["out"] = str(_DEFAULT_COMPARISON_ROOT / Path(get_dataset_name(settings.dataset)).stem)
    return study.model_copy(update=defaults)


def _create_comparison_design(settings: Settings, grid: Grid) -> StudyDesign:
    """Return a design with one arm per point of `grid` on `settings.dataset`, and no budget rules."""
    arms = {point.name: Arm(settings=point.overrides) for point in grid.points}
    title = "Validation and test accuracy" if grid.axes else "Test accuracy"
    return StudyDesign(
        title=f"{'Settings' if grid.axes else 'Methods'} compared on {get_dataset_name(settings.dataset)}",
        about="For each seed and shot count, all runs train on the same examples.",
        datasets=[settings.dataset],
        stand_ins={},
        seeds=settings.study.seeds or _DEFAULT_COMPARISON_SEED_COUNT,
        budget=[],
        exhibits={COMPARISON_EXHIBIT: Exhibit(title=title, kind="bars", arms=arms)},
    )
