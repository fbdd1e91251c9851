from kedro.pipeline import Node, Pipeline

from vpt_pipeline.pipelines.predict import nodes


def create_pipeline() -> Pipeline:
    return Pipeline(
        [
            Node(
                nodes.classify_table,
                ["chosen_model", "table_to_label", "settings"],
                "predictions",
                name="classify_table",
            )
        ]
    )
