from kedro.pipeline import Node, Pipeline

from vpt_pipeline.pipelines.fewshot import pipeline as fewshot
from vpt_pipeline.pipelines.study import nodes
from vpt_pipeline.study.plan import create_plan
from vpt_pipeline.study.report import create_report


def create_pipeline() -> Pipeline:
    return Pipeline(
        [
            Node(nodes.describe_datasets, "study", "dataset_statistics", name="describe_datasets"),
            Node(create_plan, ["study", "dataset_statistics"], "study_plan", name="create_plan"),
            Node(nodes.run_cells, ["study_plan", "tracked_run"], ["cell_results", "cell_failures"], name="run_cells"),
            Node(create_report, ["study_plan", "cell_results", "cell_failures"], "study_report", name="create_report"),
            Node(nodes.finish_study, ["study_report", "cell_failures"], None, name="finish_study"),
        ]
    )


def create_cell_pipeline() -> Pipeline:
    """Return the `fewshot` pipeline for one cell. It saves no model, since a fine-tuned one takes 400 MB or more."""
    trial = Pipeline(fewshot.create_pipeline(), outputs={"model": "unsaved_model"})
    result_node = Node(
        nodes.create_cell_result, ["metrics", "unsaved_model", "tracked_run"], "cell_result", name="create_cell_result"
    )
    return trial + Pipeline([result_node])
