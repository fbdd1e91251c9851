"""Expand a study's design into cells. Exhibits that need the same run share one cell."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from vpt_pipeline.config.resolution import flatten_config, override_settings
from vpt_pipeline.config.settings import MODEL_SETTING_SUFFIXES, Settings
from vpt_pipeline.encoders.checkpoint import get_local_revision
from vpt_pipeline.errors import VptError, describe_unknown_name
from vpt_pipeline.methods import get_method
from vpt_pipeline.methods.vpt.visual_prompts import dump_inversion_settings
from vpt_pipeline.storage.hashing import hash_values
from vpt_pipeline.storage.migrations import omit_newer_settings
from vpt_pipeline.study import cost
from vpt_pipeline.study.dataset_statistics import (
    CORPUS_SETTINGS,
    DatasetStatistics,
    StatisticsOrError,
    compute_dataset_statistics,
)
from vpt_pipeline.study.design import Arm, Exhibit, Study

# The settings in a cell's key, in addition to those of its method.
_CELL_KEY_SETTINGS = ("dataset", "seed", "k", "method", "test_rows", "text", "compute")


@dataclass(frozen=True)
class Cell:
    """One run of a method on one dataset with one seed."""

    key: str  # a hash of the data, settings and local checkpoints that determine its scores
    settings: Settings
    statistics: DatasetStatistics
    visual_prompts_key: str | None  # equal for cells that share visual prompts; None if it uses none
    checkpoints: tuple[str, ...]  # the pretrained models that it uses

    @property
    def estimated_tokens(self) -> float:
        return cost.estimate_cell_tokens(self.settings, self.statistics)


@dataclass(frozen=True)
class ArmCells:
    """The cells of one arm on one dataset."""

    keys: tuple[str, ...] = ()  # one per seed
    skip_reason: str = ""  # set if there are no cells


@dataclass(frozen=True)
class ContactSheet:
    """The figure of an exhibit of the kind "pictures": one pseudo image per class name."""

    class_names: list[str]
    settings: Settings

    @property
    def path(self) -> Path:
        """The PNG file in the study's directory, named by a hash of its inputs."""
        backbone = self.settings.backbone
        inversion = dump_inversion_settings(self.settings.inversion)
        key = hash_values(self.class_names, backbone, get_local_revision(backbone), inversion)[:16]
        return Path(self.settings.study.out, "pictures", f"{key}.png")


@dataclass(frozen=True)
class CellSelection:
    """The part of a plan that passes the filters `study.exhibits`, `study.datasets` and `study.seeds`."""

    exhibits: list[str]
    datasets: set[str] = field(default_factory=set)
    cell_keys: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class StudyPlan:
    """All cells of a study. Only those in `selection` are run, but the report covers all of them."""

    study: Study
    dataset_statistics: dict[str, StatisticsOrError]
    selection: CellSelection
    cells: dict[str, Cell] = field(default_factory=dict)  # by key
    arm_cells: dict[tuple[str, str, str], ArmCells] = field(default_factory=dict)  # by exhibit, arm and dataset
    ignored_axes: dict[str, set[str]] = field(default_factory=dict)  # of a comparison's grid, by method

    @property
    def dataset_errors(self) -> dict[str, str]:
        """The error message of each dataset that could not be loaded."""
        return {dataset: value for dataset, value in self.dataset_statistics.items() if isinstance(value, str)}

    def get_contact_sheets(self) -> dict[str, ContactSheet]:
        """Return the contact sheets by exhibit name."""
        sheets = {}
        for name, exhibit in self.study.design.exhibits.items():
            if exhibit.kind == "pictures":
                settings = self.study.get_settings(exhibit.settings)
                # A pseudo image is recognizable only if it is inverted against the image tower's own text tower.
                overrides = {"backbone": settings.image_encoder or settings.backbone, "image_encoder": None}
                sheets[name] = ContactSheet(exhibit.names, override_settings(settings, overrides))
        return sheets


def create_plan(study: Study, dataset_statistics: dict[str, StatisticsOrError]) -> StudyPlan:
    """Return the cells of every arm on every dataset, and the selection that this run's filters make."""
    filters = study.get_settings().study
    selected_exhibits = _parse_filter("exhibit", filters.exhibits, study.design.exhibits)
    selected_datasets = _parse_filter("dataset", filters.datasets, dataset_statistics)
    plan = StudyPlan(study, dataset_statistics, CellSelection(selected_exhibits))
    statistics_cache = {
        _get_corpus_key(study.get_settings({"dataset": dataset})): statistics
        for dataset, statistics in dataset_statistics.items()
    }
    for exhibit_name, exhibit in study.design.exhibits.items():
        for arm_name, arm in exhibit.all_arms.items():
            for dataset in study.design.get_datasets(exhibit):
                arm_cells = _add_arm_cells(plan, exhibit, arm, dataset, statistics_cache)
                plan.arm_cells[exhibit_name, arm_name, dataset] = arm_cells
                if exhibit_name in selected_exhibits and dataset in selected_datasets:
                    plan.selection.cell_keys.update(arm_cells.keys[: filters.seeds])
                    plan.selection.datasets.add(dataset)
    if (grid := study.grid) and not plan.dataset_errors:
        keys_by_arm = {arm: arm_cells.keys for (_, arm, _), arm_cells in plan.arm_cells.items()}
        plan.ignored_axes.update(grid.find_ignored_axes(keys_by_arm))
    return plan


def estimate_hours(cells: Collection[Cell]) -> float:
    """Return the time to run `cells` at `cost.TOKENS_PER_SECOND`. Shared encodings and inversions count once."""
    tokens = sum(cell.estimated_tokens for cell in cells)
    cells_by_encoding = {(cell.settings.dataset, cell.settings.method, cell.checkpoints): cell for cell in cells}
    for cell in cells_by_encoding.values():
        tokens += cost.estimate_cached_tokens(cell.settings, cell.statistics)
    cells_by_prompts = {cell.visual_prompts_key: cell for cell in cells if cell.visual_prompts_key}
    for cell in cells_by_prompts.values():
        tokens += cost.estimate_inversion_tokens(cell.settings, cell.statistics.class_count)
    return tokens / cost.TOKENS_PER_SECOND / 3600


def _parse_filter(kind: str, value: str | None, valid_names: Collection[str]) -> list[str]:
    """Return the names in a filter such as "table2+figure1", or all `valid_names` if `value` is None."""
    names = value.split("+") if value else list(valid_names)
    for name in names:
        if name not in valid_names:
            raise VptError(describe_unknown_name(f"study {kind}", name, valid_names))
    return names


def _get_corpus_key(settings: Settings) -> str:
    return settings.model_dump_json(include=CORPUS_SETTINGS)


def _add_arm_cells(
    plan: StudyPlan, exhibit: Exhibit, arm: Arm, dataset: str, statistics_cache: dict[str, StatisticsOrError]
) -> ArmCells:
    """Add the cells of `arm` on `dataset` to `plan.cells`, and return their keys or the reason why there are none.

    `statistics_cache` is keyed by `_get_corpus_key`, and is extended if the arm's settings load different examples.
    """
    study = plan.study
    if arm.absent:
        return ArmCells(skip_reason=arm.absent)
    if dataset in plan.dataset_errors:
        return ArmCells(skip_reason=f"{dataset} could not be loaded")
    method = study.get_settings(arm.settings).method
    rules = [rule for rule in study.design.budget if rule.is_applicable(dataset, method)]
    if skip_reasons := [rule.skip for rule in rules if rule.skip]:
        return ArmCells(skip_reason=skip_reasons[0])

    settings = study.get_settings(arm.settings, {"dataset": dataset}, budget=tuple(rule.settings for rule in rules))
    corpus_key = _get_corpus_key(settings)
    if corpus_key not in statistics_cache:
        statistics_cache[corpus_key] = compute_dataset_statistics(study, settings)
    statistics = statistics_cache[corpus_key]
    if isinstance(statistics, str):
        raise VptError(f"Cannot load {dataset} with the settings {arm.settings}: {statistics}")
    values = dict(flatten_config(settings.model_dump()))
    settings = override_settings(settings, {key: round(values[key] * factor) for key, factor in arm.scaled.items()})

    if settings.k == 0:
        seed_count = 1  # zero-shot samples no examples, so all seeds give the same result
    else:
        seed_limits = [study.design.seeds, exhibit.seeds, *(rule.seeds for rule in rules)]
        seed_count = min(limit for limit in seed_limits if limit)
    cells = [_create_cell(override_settings(settings, {"seed": seed}), statistics) for seed in range(seed_count)]
    plan.cells.update({cell.key: cell for cell in cells})
    return ArmCells(tuple(cell.key for cell in cells))


def _create_cell(settings: Settings, statistics: DatasetStatistics) -> Cell:
    """Return the cell for `settings`. Stored results are found by its key, so the hashed values must not change."""
    method = get_method(settings.method)
    key_settings = omit_newer_settings(method.get_effective_settings(settings, *_CELL_KEY_SETTINGS))
    del key_settings["compute.device"]  # a study may resume on other hardware
    checkpoints = tuple(value for name, value in key_settings.items() if name.endswith(MODEL_SETTING_SUFFIXES))
    revisions = [get_local_revision(checkpoint) for checkpoint in checkpoints]
    key = hash_values(statistics.content_digest, key_settings, revisions)[:16]

    visual_prompts_key = None
    if method.get_requirements(settings).uses_visual_prompts:
        visual_prompts_key = hash_values(
            _get_corpus_key(settings), settings.backbone_key, dump_inversion_settings(settings.inversion)
        )
    return Cell(key, settings, statistics, visual_prompts_key, checkpoints)
