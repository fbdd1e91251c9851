from kedro.pipeline import Node, Pipeline

from vpt_pipeline.pipelines.shared_nodes import FEATURIZER_NODE, READ_CORPUS_NODE
from vpt_pipeline.pipelines.visual_prompts import nodes

OUTPUTS = ["visual_prompts", "contact_sheet", "convergence_plot"]


def create_pipeline(skip_if_unused: bool = False) -> Pipeline:
    """Return the pipeline. With `skip_if_unused`, it inverts nothing unless `method` uses visual prompts."""
    if skip_if_unused:
        node = Node(
            nodes.invert_class_names_if_used,
            ["class_names", "initial_featurizer"],
            OUTPUTS,
            name="invert_class_names_if_used",
            namespace="training",
        )
        return Pipeline([READ_CORPUS_NODE, FEATURIZER_NODE, node])
    node = Node(
        nodes.invert_class_names, ["class_names", "settings"], OUTPUTS, name="invert_class_names", namespace="training"
    )
    return Pipeline([READ_CORPUS_NODE, node])
