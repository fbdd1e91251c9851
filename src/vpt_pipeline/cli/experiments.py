"""Commands that run Kedro pipelines: `compare` and `run`."""

import os
import re
from pathlib import Path

import click

from vpt_pipeline.cli.base import cli
from vpt_pipeline.cli.options import (
    OUTPUT_PATH,
    Overrides,
    force_option,
    label_column_option,
    set_option,
    table_options,
)
from vpt_pipeline.config.paths import RESOURCE_ROOT
from vpt_pipeline.errors import VptError
from vpt_pipeline.methods import METHODS

# Kedro raises a plain ValueError for an unknown pipeline or node, so only the message identifies it.
_UNKNOWN_NAME_PATTERN = re.compile("pipeline named|^Pipeline (does not )?contain")


@cli.command()
@click.argument("dataset")
@click.option(
    "--out",
    "output_directory",
    type=OUTPUT_PATH,
    metavar="DIR",
    help="Directory for the results table, the figure and report.html.  [default: data/08_reporting/compare/NAME]",
)
@click.option(
    "--method",
    "methods",
    type=click.Choice(list(METHODS)),
    multiple=True,
    help="Method to compare. Repeatable.  [default: vpt, multiview, tfidf; with --grid, vpt]",
)
@click.option(
    "--grid",
    "grid_axes",
    multiple=True,
    metavar="KEY=VALUES",
    help="A setting and its comma-separated values, as in alpha=0,0.5,1. Repeatable; every combination is run.",
)
@click.option(
    "--shots",
    "shot_count",
    type=click.IntRange(0),
    help="Training examples per class; 0 is zero-shot.  [default: the benchmark's k, or 16]",
)
@click.option(
    "--seeds",
    "seed_count",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    help="Number of random seeds. Each samples different training examples.",
)
@table_options
@label_column_option
@set_option
@force_option
def compare(
    dataset: str,
    output_directory: Path | None,
    methods: tuple[str, ...],
    grid_axes: tuple[str, ...],
    shot_count: int | None,
    seed_count: int,
    text_column: str | None,
    sheet: str | None,
    encoding: str | None,
    label_column: str | None,
    overrides: Overrides,
    force: bool,
) -> None:
    """Compare the accuracy of methods or settings on one dataset.

    DATASET is a directory with train and test tables, one table that is split 8:1:1, or a benchmark's name in
    conf/base/datasets.yml. For each seed, all methods train on the same examples. Each run is logged to MLflow, and
    rerunning the command skips the finished runs. With --grid, the figure is a heat map, and the best combination is
    selected on validation accuracy.
    """
    _configure_kedro()
    from kedro.framework.session import KedroSession

    from vpt_pipeline.config.resolution import merge_configs
    from vpt_pipeline.study.design import COMPARISON_EXHIBIT

    optional_settings = {
        "sheet": sheet,
        "encoding": encoding,
        "columns.text": text_column,
        "columns.label": label_column,
        "k": shot_count,
        "study.compare": "+".join(methods) or None,
        "study.grid": list(grid_axes) or None,
        "study.out": output_directory,
    }
    runtime_params = merge_configs(
        overrides,
        {key: value for key, value in optional_settings.items() if value is not None},
        {"dataset": dataset, "force": force, "study.seeds": seed_count},
    )
    with (session := KedroSession.create(Path.cwd(), save_on_close=False, runtime_params=runtime_params)):
        session.run(pipeline_names=["study"])
        report_path = session.load_context().catalog.load("study_report")
    click.echo(report_path.with_name(f"{COMPARISON_EXHIBIT}.md").read_text("utf-8"))


@cli.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(arguments: tuple[str, ...]) -> None:
    """Run a Kedro pipeline.

    Takes the options of `kedro run`, such as --pipeline, --params and --env, and also works outside a clone. The
    pipelines are visual_prompts, fewshot, predict and study. The default runs visual_prompts if the method needs it,
    and then fewshot.
    """
    _configure_kedro()
    from kedro.framework.cli.project import run as kedro_run
    from kedro.io import DatasetNotFoundError

    # Kedro deprecates --pipeline in favour of --pipelines, and warns about it.
    kedro_arguments = [re.sub(r"^(--pipeline|-p)(?==|$)", "--pipelines", argument) for argument in arguments]
    try:
        kedro_run.main(kedro_arguments, click.get_current_context().command_path, standalone_mode=False)
    except (ValueError, DatasetNotFoundError) as error:
        if isinstance(error, DatasetNotFoundError) or _UNKNOWN_NAME_PATTERN.search(str(error)):
            raise VptError(str(error)) from None
        raise


def _configure_kedro() -> None:
    """Register this package as the Kedro project. Kedro reads its logging configuration on import."""
    os.environ.setdefault("KEDRO_LOGGING_CONFIG", str(RESOURCE_ROOT / "conf" / "logging.yml"))
    from kedro.framework.project import configure_project

    configure_project("vpt_pipeline")
