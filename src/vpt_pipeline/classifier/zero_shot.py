"""Adding classes to a fitted model from their names or descriptions, without examples."""

from dataclasses import replace

from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.out_of_scope import compute_class_centroids
from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.data.class_names import has_semantic_name
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.data.labels import normalize_classes
from vpt_pipeline.data.loading import build_classes
from vpt_pipeline.errors import VptError, wrap_import_errors
from vpt_pipeline.methods import STUDENT_METHOD, get_method
from vpt_pipeline.methods.base import LabelledFeatures, TrainingData


def add_class(model: Model, name: str, description: str = "") -> Model:
    """Validate the new class `name`, and return a copy of `model` that also predicts it."""
    name, description = name.strip(), description.strip()
    if model.settings.method == STUDENT_METHOD:
        raise VptError("Cannot add a class to a student model. Add it to the teacher, and run `vpt distil` again.")
    if model.settings.task.multi_label:
        raise VptError("Cannot add a class to a fitted multi-label model. Run `vpt fit` again with --class.")
    normalized_classes = normalize_classes({name: description}, model.settings.task)
    if not normalized_classes:
        raise VptError(f"Cannot add {name!r} as a class, because it is the model's out-of-scope label (task.other).")
    (name,) = normalized_classes
    if name in model.class_names:
        raise VptError(f"The model already has the class {name!r}.")
    new_classes = {name: description}
    build_classes(model.class_names, new_classes)  # validates the class count and the name
    if not has_semantic_name(model.fitted_classes | model.added_classes | new_classes)[-1]:
        raise VptError(f"The class name {name!r} is a code. Provide a description, or fit again with examples of it.")
    return add_zero_shot_classes(model, new_classes)


@wrap_import_errors()
def add_zero_shot_classes(model: Model, new_classes: Classes) -> Model:
    """Return a copy of `model` that also predicts `new_classes`. The odds between fitted classes do not change."""
    added_classes = model.added_classes | new_classes
    all_classes = model.fitted_classes | added_classes
    method = get_method(model.settings.method)
    zero_shot_settings = override_settings(model.settings, {"k": 0})
    featurizer = model.featurizer
    if featurizer.onnx_directory and method.get_requirements(zero_shot_settings).uses_visual_prompts:
        featurizer = featurizer.with_settings({})  # visual prompts require the torch encoders, not the ONNX export
    method.validate_inputs(featurizer, all_classes, (), zero_shot_settings)
    data = TrainingData(all_classes, unlabelled=model.mean_features)
    zero_shot_head = method.fit(featurizer, data, zero_shot_settings).head

    new_centroids = compute_class_centroids(model.featurizer, model.head.base_head, new_classes, LabelledFeatures())
    head = replace(
        model.head,
        centroids=model.head.centroids.concatenate(new_centroids),
        zero_shot_head=zero_shot_head,
        added_class_count=len(added_classes),
    )
    return replace(model, head=head, added_classes=added_classes).with_report(added=list(added_classes))
