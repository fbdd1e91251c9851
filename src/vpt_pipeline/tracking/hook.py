"""The Kedro hook that logs each Kedro run as one MLflow run."""

import logging
from typing import TYPE_CHECKING, Any

from kedro.framework import project
from kedro.framework.hooks import hook_impl
from kedro.pipeline import Pipeline

from vpt_pipeline.classifier.model import Model
from vpt_pipeline.datasets.artifacts import ModelDataset, VisualPromptsDataset
from vpt_pipeline.datasets.base import AtomicDataset
from vpt_pipeline.datasets.conversion import build_corpus
from vpt_pipeline.datasets.outputs import StudyReportDataset
from vpt_pipeline.errors import VptError
from vpt_pipeline.evaluation.figures import plot_pseudo_images
from vpt_pipeline.tracking.run_names import create_run_name

if TYPE_CHECKING:
    from vpt_pipeline.tracking.runs import TrackedRun

logger = logging.getLogger(__name__)

_PREDICT_SETTINGS = {"model", "table", "out", "sheet", "encoding", "columns", "compute"}


class MlflowHook:
    """Starts an MLflow run with the pipeline, logs datasets as they are saved, and sets the final status."""

    run: TrackedRun | None = None

    @hook_impl
    def before_pipeline_run(self, run_params: dict[str, Any], catalog: Any) -> None:
        from vpt_pipeline.tracking.runs import TrackedRun

        if "ParallelRunner" in run_params["runner"]:
            raise VptError(
                "ParallelRunner is not supported: the nodes share loaded models, so they must run in one process. "
                "To run in parallel, start one run per seed."
            )
        self.catalog = catalog
        pipeline_names = sorted(run_params["pipeline_names"] or ["__default__"])
        settings = catalog.load("study").get_settings() if pipeline_names == ["study"] else catalog.load("settings")
        is_prediction = pipeline_names == ["predict"]
        parameters = settings.model_dump(mode="json", include=_PREDICT_SETTINGS if is_prediction else None)
        # A loaded model's rate is used only by a prediction that sets none.
        task = settings.task
        parameters["task.lost_share"] = task.lost_share if is_prediction else task.false_rejection_rate
        tags = {"pipeline": "+".join(pipeline_names), "environment": run_params["env"] or "base"}
        self.run = TrackedRun(create_run_name(settings, pipeline_names), parameters, tags)
        catalog.save("tracked_run", self.run)
        self.finished_nodes: list[str] = []
        self.pipeline_nodes = {node.name for name in pipeline_names for node in project.pipelines[name].nodes}

    @hook_impl
    def after_node_run(self, node: Any) -> None:
        self.finished_nodes.append(node.name)

    @hook_impl
    def after_dataset_loaded(self, dataset_name: str, data: Any) -> None:
        if self.run and isinstance(data, Model) and not self.run.has_model:
            self.run.log_reused_model(data, self.catalog.get(dataset_name).load_path)

    @hook_impl
    def after_dataset_saved(self, dataset_name: str, data: Any) -> None:
        if not (run := self.run):
            return
        dataset = self.catalog.get(dataset_name)
        if dataset_name == "corpus":
            self._log_corpus(run, data)
        elif dataset_name == "class_names":
            run.log_json("classes.json", data)
        elif dataset_name == "unsaved_model":
            run.log_used_settings(data)
            run.log_training_curves(data)
        elif isinstance(dataset, StudyReportDataset):
            for path in data.list_files():
                run.log_artifact(path)
        elif isinstance(dataset, ModelDataset) and dataset.saved_path:
            run.log_model(data, dataset.saved_path)
        elif isinstance(dataset, AtomicDataset) and dataset.saved_path and not dataset.is_intermediate:
            run.log_artifact(dataset.saved_path)
            if isinstance(dataset, VisualPromptsDataset):
                mean_curve = data.cosine_curves.mean(axis=0)
                run.log_metrics(*({"step": step, "cosine": float(cosine)} for step, cosine in enumerate(mean_curve)))
            if dataset_name == "metrics":
                run.log_scores(data)

    @hook_impl
    def after_pipeline_run(self, pipeline: Pipeline) -> None:
        for name in sorted(pipeline.all_outputs() & {"visual_prompts", "model", "metrics"}):
            if saved_path := self.catalog.get(name).saved_path:
                logger.info("%s: %s", name, saved_path)
        corpus = self.catalog.get("corpus")
        is_resumed = isinstance(corpus, AtomicDataset) and not corpus.saved_path and "metrics" in pipeline.outputs()
        if self.run and is_resumed and corpus.exists():
            self._log_corpus(self.run, corpus.load())
        self._finish_run("FINISHED")

    @hook_impl
    def on_pipeline_error(self) -> None:
        self._finish_run("FAILED")

    def _log_corpus(self, run: TrackedRun, corpus_frame: Any) -> None:
        dataset_path, _ = self.catalog.load("raw_files")
        run.log_dataset(self.catalog.load("settings").dataset, dataset_path, build_corpus(corpus_frame, {}))

    def _log_reused_visual_prompts(self, run: TrackedRun) -> None:
        """If this run used the visual prompts of an earlier one, log their contact sheet and a link to that run."""
        dataset = self.catalog.get("visual_prompts")
        if dataset.loaded_path and not dataset.saved_path:
            prompts = dataset.read(dataset.loaded_path)
            run.log_bytes("contact_sheet.png", plot_pseudo_images(prompts.final_cosines, prompts.images))
            run.add_visual_prompts_link(version=dataset.loaded_path.parent.name)

    def _finish_run(self, status: str) -> None:
        if self.run:
            self._log_reused_visual_prompts(self.run)
            dataset = self.catalog.get("visual_prompts")
            prompts_path = dataset.loaded_path or dataset.saved_path
            self.run.log_parameters({"visual_prompts_version": prompts_path.parent.name if prompts_path else None})
            if status == "FINISHED" and self.pipeline_nodes.difference(self.finished_nodes):
                self.run.mark_partial(self.finished_nodes)
            self.run.finish(status)
        self.run = None
