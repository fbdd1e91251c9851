"""Commands that write a model directory: `fit`, `distil`, `add-class` and `export`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from vpt_pipeline.cli.base import cli
from vpt_pipeline.cli.options import (
    EXISTING_FILE,
    MODEL_SETTINGS_HELP,
    Overrides,
    encoder_options,
    force_option,
    get_input_settings,
    get_setting_overrides,
    label_column_option,
    load_declared_classes,
    make_output_directory_option,
    make_set_option,
    model_argument,
    model_set_option,
    set_option,
    table_argument,
    table_options,
    task_options,
)
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.methods import METHODS
from vpt_pipeline.storage.outputs import Output


@cli.command()
@click.argument("table_path", metavar="[TABLE]", type=EXISTING_FILE, required=False)
@make_output_directory_option("Directory to save the model in.")
@click.option(
    "--method", type=click.Choice(list(METHODS)), default="multiview", show_default=True, help="Classification method."
)
@click.option(
    "--preset",
    metavar="fast|best",
    help="For the multiview method. fast lowers latency and accuracy: it distils a student if there are enough "
    "--unlabelled texts, and otherwise uses a small encoder. best searches instructions and additional encoders "
    "for up to ten minutes.",
)
@click.option(
    "--unlabelled",
    "unlabelled_path",
    type=EXISTING_FILE,
    help="Table of unlabelled texts from the same distribution, for self-training and the class prior.",
)
@encoder_options
@task_options
@table_options
@label_column_option
@set_option
@force_option
@click.option("--track", is_flag=True, help="Log the settings, the accuracy estimate and the model to MLflow.")
def fit(
    table_path: Path | None,
    output_directory: Path,
    method: str,
    preset: str | None,
    unlabelled_path: Path | None,
    class_names: tuple[str, ...],
    force: bool,
    track: bool,
    **options: Any,
) -> None:
    """Train a classifier on a labelled table, or on class names.

    Trains on every row of TABLE, which needs a text column and a label column, and prints a cross-validated accuracy
    estimate. Without TABLE, builds a zero-shot classifier from --class or --classes.
    """
    from vpt_pipeline.classifier.persistence import ModelOutput, save_model
    from vpt_pipeline.classifier.training import fit_model
    from vpt_pipeline.config.resolution import require_multiview, resolve_preset
    from vpt_pipeline.config.settings import PIPELINE_ONLY_SETTINGS
    from vpt_pipeline.data.examples import Examples
    from vpt_pipeline.data.loading import load_examples
    from vpt_pipeline.tables import TableFile

    if options["encoder"]:
        require_multiview("--encoder", method)
    overrides = get_setting_overrides(options)
    settings, teacher_settings = resolve_preset({"method": method} | get_input_settings(options), preset, overrides)
    if unsupported_keys := {key.split(".")[0] for key in overrides} & set(PIPELINE_ONLY_SETTINGS):
        raise VptError(
            f"Only the pipelines use {format_list(sorted(unsupported_keys))}; `vpt fit` trains on every row of TABLE. "
            "Remove that --set option."
        )
    if not (table_path or class_names or settings.columns.classes):
        raise VptError("No training input. Pass a labelled TABLE, or class names with --class or --classes.")
    output = ModelOutput(output_directory, "fit", force)
    output.check_writable()

    classes = load_declared_classes(class_names, settings)
    examples = Examples()
    if table_path:
        table_file = TableFile(table_path, settings.sheet, settings.encoding)
        examples = load_examples(table_file, settings.columns, settings.task, known_classes=classes)
        for note in examples.notes:
            click.echo(note)
        click.echo(
            f"Read texts from column {examples.text_column!r} and labels from column {examples.label_column!r}, "
            f"starting at row {examples.row_numbers[0]}."
        )
    unlabelled_texts = None
    if unlabelled_path:
        unlabelled_texts = _read_unlabelled_texts(unlabelled_path, examples.text_column, options)
    if track:
        from vpt_pipeline.tracking.runs import log_fit, open_experiment

        open_experiment()  # fail before training if the experiment is deleted

    model = fit_model(settings, examples, classes, unlabelled_texts, teacher_settings)
    save_model(model, output)
    texts_by_row_number = dict(zip(examples.row_numbers, examples.texts, strict=True))
    click.echo("\n".join(model.report.format_lines(texts_by_row_number)))
    click.echo(f"Saved to {output_directory}.")
    if track:
        click.echo(f"Logged to MLflow as {log_fit(model, settings, examples, table_path, output_directory)}.")


def _read_unlabelled_texts(path: Path, training_text_column: str | None, options: Mapping[str, Any]) -> Iterator[str]:
    """Yield the texts of the `--unlabelled` table.

    The table options describe TABLE, so they are applied to this file only if it cannot be read without them.
    """
    from vpt_pipeline.tables import TableFile, open_table
    from vpt_pipeline.tables.grid import WORKBOOK_SUFFIXES

    try:
        table = open_table(path, labelled=False, text_hint=training_text_column)
    except VptError:
        sheet = options["sheet"] if path.suffix.lower() in WORKBOOK_SUFFIXES else None
        table_file = TableFile(path, sheet, options["encoding"])
        table = open_table(
            table_file, text_column=options["text_column"], labelled=False, text_hint=training_text_column
        )
    yield from (row.text for row in table.iter_rows())
    for note in table.get_notes():
        click.echo(f"Unlabelled texts: {note}")


@cli.command()
@model_argument
@table_argument
@make_output_directory_option("Directory to save the student in.")
@click.option(
    "--escalate",
    is_flag=True,
    help="Also store the teacher, and route the texts on which the student is most uncertain to it.",
)
@table_options
@make_set_option(f"Override a student.* setting, or a setting of the teacher: {MODEL_SETTINGS_HELP}.")
@force_option
def distil(
    model_directory: Path,
    table_path: Path,
    output_directory: Path,
    escalate: bool,
    text_column: str | None,
    sheet: str | None,
    encoding: str | None,
    overrides: Overrides,
    force: bool,
) -> None:
    """Distil a model into a small, fast student.

    The teacher MODEL scores up to student.texts unlabelled texts of TABLE. A student that needs no encoder is trained
    on those scores. Prints its agreement with the teacher on held-out texts.
    """
    from vpt_pipeline.classifier import distillation
    from vpt_pipeline.classifier.persistence import ModelOutput, load_model, save_model
    from vpt_pipeline.classifier.table_inference import open_text_table
    from vpt_pipeline.tables import TableFile

    output = ModelOutput(output_directory, "distil", force)
    output.check_writable(model_directory)
    student_overrides = {key: value for key, value in overrides.items() if key.startswith("student.")}
    teacher_overrides = {key: value for key, value in overrides.items() if key not in student_overrides}
    teacher = load_model(model_directory, teacher_overrides)
    table = open_text_table(teacher, TableFile(table_path, sheet, encoding), text_column)
    student = distillation.distil(teacher, (row.text for row in table.iter_rows()), escalate, student_overrides)
    save_model(student, output)
    lines = [
        *table.get_notes(),
        f"Read texts from column {table.columns[table.text_index]!r}.",
        *student.report.format_lines(),
        f"Saved to {output_directory}.",
    ]
    click.echo("\n".join(lines))


@cli.command()
@model_argument
@click.argument("class_name", metavar="NAME")
@click.option("--description", default="", help="One sentence that describes the class.")
@make_output_directory_option("Directory to save the extended model in. It may be MODEL.")
@force_option
def add_class(model_directory: Path, class_name: str, description: str, output_directory: Path, force: bool) -> None:
    """Add a zero-shot class to a fitted model.

    The class is predicted from its NAME and --description, without examples or retraining. Students and multi-label
    models are not supported.
    """
    from vpt_pipeline.classifier import zero_shot
    from vpt_pipeline.classifier.persistence import ModelOutput, load_model, save_model

    output = ModelOutput.for_modified_model(model_directory, Output(output_directory, "add-class", force))
    output.check_writable()
    model = zero_shot.add_class(load_model(model_directory), class_name, description)
    save_model(model, output)
    click.echo(
        f"{output_directory} has {len(model.class_names):,} classes. "
        f"For higher accuracy, label examples of {class_name} and run `vpt fit` again."
    )


@cli.command()
@model_argument
@make_output_directory_option("Directory to save the exported model in.")
@model_set_option
@force_option
def export(model_directory: Path, output_directory: Path, overrides: Overrides, force: bool) -> None:
    """Export a model with its encoders in ONNX format.

    The exported copy of MODEL is self-contained: it predicts without torch and without downloading a checkpoint.
    """
    from vpt_pipeline.classifier.persistence import ModelOutput, export_model, load_model

    output = ModelOutput(output_directory, "export", force)
    output.check_writable(model_directory)
    export_model(load_model(model_directory, overrides), output)
    click.echo(f"Exported to {output_directory}. Pass that directory to `vpt predict` as MODEL.")
