"""Kedro hooks that validate a run's inputs, and record the run for Kedro-Viz."""

from pathlib import Path
from typing import Any

from kedro.framework.hooks import hook_impl
from kedro.io import MemoryDataset
from kedro.pipeline import Pipeline
from kedro.utils import find_kedro_project

from vpt_pipeline.datasets.base import AtomicDataset
from vpt_pipeline.datasets.last_run import LastRun
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.pipelines.config_loader import IN_MEMORY_PARAMETER, LAST_RUN_PATH
from vpt_pipeline.pipelines.fewshot import pipeline as fewshot
from vpt_pipeline.pipelines.shared_nodes import uses_visual_prompts
from vpt_pipeline.pipelines.visual_prompts import pipeline as visual_prompts
from vpt_pipeline.storage.files import write_text

_SELF_VALIDATED_INPUTS = {"tracked_run", "visual_prompts", "chosen_model"}
_TRIAL_PIPELINES = {"__default__", "visual_prompts", "fewshot"}


class InputValidationHook:
    """Rejects a run, before MLflow logs it, if an input that earlier nodes produce does not exist."""

    @hook_impl(tryfirst=True)
    def before_pipeline_run(self, pipeline: Pipeline, catalog: Any) -> None:
        input_names = pipeline.inputs()
        if missing_names := [name for name in sorted(input_names - _SELF_VALIDATED_INPUTS) if not catalog.exists(name)]:
            if any(isinstance(catalog.get(name), MemoryDataset) for name in missing_names):
                reason = "which earlier nodes produce in memory. Run the pipeline from its first node."
            else:
                reason = "which no run has saved for these settings and data. Use --only-missing-outputs instead."
            raise VptError(f"The selected nodes need {format_list(missing_names)}, {reason}")
        if "visual_prompts" in input_names and uses_visual_prompts(catalog.load("settings")):
            catalog.get("visual_prompts").check_exists()


class LastRunHook:
    """Records the inputs and files of each trial that ends, so that all of Kedro-Viz's previews show the same run."""

    @hook_impl
    def after_pipeline_run(self, run_params: dict[str, Any], catalog: Any) -> None:
        _record_run(run_params, catalog)

    @hook_impl
    def on_pipeline_error(self, run_params: dict[str, Any], catalog: Any) -> None:
        _record_run(run_params, catalog)


def is_shown_in_viz(run_params: dict[str, Any]) -> bool:
    """Return whether the run is one of the pipelines in Kedro-Viz's default graph, and is not part of a study."""
    is_trial = _TRIAL_PIPELINES.issuperset(run_params["pipeline_names"] or ())
    return is_trial and not run_params["runtime_params"].get(IN_MEMORY_PARAMETER)


def _record_run(run_params: dict[str, Any], catalog: Any) -> None:
    project_directory = find_kedro_project(Path.cwd())
    if not (project_directory and is_shown_in_viz(run_params)):
        return
    names = fewshot.create_pipeline().all_outputs()
    prompts_dataset = catalog.get("visual_prompts")
    if prompts_dataset.saved_path or uses_visual_prompts(catalog.load("settings")):
        names.update(visual_prompts.OUTPUTS)
    datasets = [dataset for dataset in map(catalog.get, names) if isinstance(dataset, AtomicDataset)]
    paths = [dataset.load_path for dataset in datasets if dataset.exists()]
    inputs = map(catalog.get, ("settings", "raw_files"))
    record = LastRun(
        inputs={type(dataset).__name__: (dataset.content, dataset.filepath) for dataset in inputs},
        paths={path.name: path for path in paths},
    )
    write_text(project_directory / LAST_RUN_PATH, record.model_dump_json())
