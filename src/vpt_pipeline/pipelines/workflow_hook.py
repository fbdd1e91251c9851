"""The hook that records runs for Kedro-Viz's Workflow tab. Importing it requires the `viz` extra."""

from typing import Any

from kedro.framework.hooks import hook_impl
from kedro.pipeline import Pipeline
from kedro_viz.integrations.kedro.run_hooks import PipelineRunStatusHook

from vpt_pipeline.pipelines.hooks import is_shown_in_viz


class WorkflowHook(PipelineRunStatusHook):
    """Records the same runs as `LastRunHook`.

    Kedro-Viz's own hook skips resumed runs, records those of `predict` and of a study, whose nodes the tab cannot
    show, and accumulates the events of all runs in a process.
    """

    @hook_impl
    def before_pipeline_run(self, run_params: dict[str, Any], pipeline: Pipeline, catalog: Any) -> None:
        super().__init__()
        self.after_catalog_created(catalog)
        if is_shown_in_viz(run_params):
            super().before_pipeline_run({"runner": run_params["runner"]}, pipeline)
            # The tab reports a run without events as not found, and --only-missing-outputs may run no node.
            self.after_dataset_loaded("settings", None)
