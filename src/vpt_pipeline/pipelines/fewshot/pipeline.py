from kedro.pipeline import Node, Pipeline

from vpt_pipeline.pipelines.fewshot import nodes
from vpt_pipeline.pipelines.shared_nodes import FEATURIZER_NODE, READ_CORPUS_NODE


def create_pipeline() -> Pipeline:
    preparation = [
        Node(nodes.create_splits, ["corpus", "class_names"], "splits", name="split_corpus"),
        Node(nodes.sample_test_set, ["splits", "settings"], "test_set", name="sample_test_set"),
        Node(nodes.sample_training_texts, ["splits", "class_names", "settings"], "shots", name="sample_shots"),
    ]
    training = [
        Node(
            nodes.tune_featurizer,
            ["shots", "class_names", "initial_featurizer"],
            "chosen_featurizer",
            name="tune_featurizer",
        ),
        Node(nodes.embed_shots, ["shots", "chosen_featurizer"], "shot_embeddings", name="embed_shots"),
        Node(
            nodes.train_model,
            ["shots", "shot_embeddings", "class_names", "visual_prompts", "chosen_featurizer"],
            "model",
            name="train_model",
        ),
    ]
    evaluation = [
        Node(nodes.embed_test_set, ["test_set", "chosen_featurizer"], "test_embeddings", name="embed_test_set"),
        Node(
            nodes.score_zero_shot,
            ["shot_embeddings", "class_names", "visual_prompts", "chosen_featurizer", "test_set", "test_embeddings"],
            "zero_shot_scores",
            name="score_zero_shot",
        ),
        Node(
            nodes.score_test_set,
            ["model", "test_set", "test_embeddings", "zero_shot_scores", "settings"],
            ["metrics", "class_scores", "test_predictions", "confusion_matrix"],
            name="score_test_set",
        ),
        Node(nodes.plot_training, "model", "training_curve", name="plot_training"),
    ]
    stages = {"prepare": preparation, "training": training, "evaluation": evaluation}
    pipelines = (
        Pipeline(stage, namespace=name, prefix_datasets_with_namespace=False) for name, stage in stages.items()
    )
    return Pipeline([READ_CORPUS_NODE, FEATURIZER_NODE, *pipelines])
