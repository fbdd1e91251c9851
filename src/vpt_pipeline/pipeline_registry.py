"""Kedro's pipeline registry."""

from kedro.pipeline import Pipeline

from vpt_pipeline.pipelines.fewshot import pipeline as fewshot
from vpt_pipeline.pipelines.predict import pipeline as predict
from vpt_pipeline.pipelines.study import pipeline as study
from vpt_pipeline.pipelines.visual_prompts import pipeline as visual_prompts


def register_pipelines() -> dict[str, Pipeline]:
    return {
        "__default__": visual_prompts.create_pipeline(skip_if_unused=True) + fewshot.create_pipeline(),
        "visual_prompts": visual_prompts.create_pipeline(),
        "fewshot": fewshot.create_pipeline(),
        "predict": predict.create_pipeline(),
        "study": study.create_pipeline(),
        "study_cell": study.create_cell_pipeline(),
    }
