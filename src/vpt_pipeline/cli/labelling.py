"""Commands for a table with few labels or none: `fill`, `label` and `discover`."""

import os
import secrets
import sys
import webbrowser
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import click

from vpt_pipeline.cli.base import cli
from vpt_pipeline.cli.options import (
    EXISTING_DIRECTORY,
    MODEL_SETTINGS_HELP,
    OUTPUT_PATH,
    combine_options,
    encoder_options,
    force_option,
    get_input_settings,
    get_setting_overrides,
    label_column_option,
    load_declared_classes,
    make_port_option,
    set_option,
    table_argument,
    table_options,
    task_options,
)
from vpt_pipeline.storage.outputs import Output

if TYPE_CHECKING:
    from vpt_pipeline.config.settings import Settings
    from vpt_pipeline.data.examples import Classes
    from vpt_pipeline.tables import TableFile

_labelling_options = combine_options(encoder_options, task_options, table_options, label_column_option, set_option)


def _resolve_options(table_path: Path, options: Mapping[str, Any]) -> tuple[TableFile, Settings, Classes]:
    """Return the input file, the settings and the declared classes that the shared `options` specify."""
    from vpt_pipeline.config.resolution import resolve_settings
    from vpt_pipeline.tables import TableFile

    settings = resolve_settings({"method": "multiview"}, get_input_settings(options), get_setting_overrides(options))
    table_file = TableFile(table_path, settings.sheet, settings.encoding)
    return table_file, settings, load_declared_classes(options.get("class_names", ()), settings)


@cli.command()
@table_argument
@click.option(
    "--out",
    "output_path",
    type=OUTPUT_PATH,
    required=True,
    help="Output table. It may be TABLE itself if that is the output of an earlier fill.",
)
@_labelling_options
@force_option
def fill(table_path: Path, output_path: Path, force: bool, **options: Any) -> None:
    """Predict the blank labels of a partly labelled table.

    Trains on the labelled rows of TABLE, and writes a copy with a prediction in each blank label cell and the columns
    confidence, checked and filled_as. Correct or tick some predictions in the copy, then rerun the command to retrain.
    """
    from vpt_pipeline.labelling.fill import fill_table

    table_file, settings, classes = _resolve_options(table_path, options)
    result = fill_table(table_file, Output(output_path, "fill", force), settings, classes)
    click.echo("\n".join([*result.format_summary(), f"Wrote {output_path}."]))


@cli.command()
@table_argument
@make_port_option(default=8765)
@click.option(
    "--journal",
    "journal_path",
    type=OUTPUT_PATH,
    metavar="FILE",
    help="Append-only file that stores the labels.  [default: TABLE.labels.jsonl]",
)
@click.option("--no-browser", is_flag=True, help="Print the page's URL without opening a browser.")
@_labelling_options
def label(table_path: Path, port: int, journal_path: Path | None, no_browser: bool, **options: Any) -> None:
    """Label a table in the browser, with active learning.

    Serves a labelling page on the loopback interface. A model retrains as you label, and selects the next rows. Labels
    are saved to the journal and TABLE is not modified, so rerunning the command resumes the session.
    """
    from vpt_pipeline.labelling.journal import find_journal_path
    from vpt_pipeline.labelling.session import LabellingSession
    from vpt_pipeline.tables.label_column import read_fillable_table
    from vpt_pipeline.tables.writing import check_new_columns
    from vpt_pipeline.web import server
    from vpt_pipeline.web.labelling_app import create_labelling_app, has_header

    table_file, settings, classes = _resolve_options(table_path, options)
    with server.open_listener(server.LOOPBACK_HOST, port) as listener, ExitStack() as cleanup:
        columns = settings.columns
        source_table = read_fillable_table(table_file, columns.text, columns.label, settings.task.multi_label)
        check_new_columns(source_table.table, table_path, source_table.added_columns)
        journal_path = journal_path or find_journal_path(source_table)
        click.echo("\n".join(source_table.get_notes()))
        if not has_header(source_table):
            click.echo("No header row was found, so the first row is data. If it is a header, pass --text-column.")
        token = secrets.token_urlsafe()
        url = f"{server.get_base_url(listener)}/?token={token}"

        def on_ready() -> None:
            # The space after the URL keeps terminals from including the punctuation in the link.
            click.echo(f"Label at {url} . Each label is saved to {journal_path} immediately; stop with Ctrl-C.")
            if not no_browser and _has_display():
                redirect_path = cleanup.enter_context(_write_redirect_page(url))
                webbrowser.open(redirect_path.as_uri())

        with closing(LabellingSession(source_table, settings, classes, journal_path)) as session:
            session.start()
            server.run_server(create_labelling_app(session, token), listener, on_ready)


@contextmanager
def _write_redirect_page(url: str) -> Iterator[Path]:
    """Yield an owner-only HTML file that redirects to `url`.

    The URL contains the access token, and other users can read the browser's command line.
    """
    with TemporaryDirectory(prefix="vpt-label-") as directory:
        path = Path(directory, "open.html")
        path.touch(0o600)
        path.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={url}">', "utf-8")
        yield path


def _has_display() -> bool:
    """Return whether there is a graphical display. Without one, `webbrowser` starts a text browser and blocks."""
    return sys.platform != "linux" or bool(os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"})


@cli.command()
@table_argument
@click.option(
    "--groups",
    "cluster_count",
    type=click.IntRange(2, 200),
    help="Number of clusters.  [default: half the square root of the number of distinct texts]",
)
@click.option(
    "--model",
    "model_directory",
    type=EXISTING_DIRECTORY,
    metavar="DIR",
    help="Cluster only the rows that this model marks as out of scope. "
    f"--set also overrides its settings {MODEL_SETTINGS_HELP}.",
)
@click.option(
    "--out",
    "output_path",
    type=OUTPUT_PATH,
    help="Write a copy of TABLE with a group column that names each row's cluster.",
)
@click.option(
    "--classes-out",
    "classes_output_path",
    type=OUTPUT_PATH,
    help="Write the clusters' names and descriptions to this table, in the format that --classes reads.",
)
@encoder_options
@table_options
@set_option
@force_option
def discover(
    table_path: Path,
    cluster_count: int | None,
    model_directory: Path | None,
    output_path: Path | None,
    classes_output_path: Path | None,
    force: bool,
    **options: Any,
) -> None:
    """Propose classes by clustering a table's texts.

    Clusters up to 5,000 distinct texts of TABLE with k-means, and prints each cluster's name, keywords and
    representative texts.
    """
    from vpt_pipeline.classifier.persistence import OVERRIDABLE_SETTINGS, load_model
    from vpt_pipeline.labelling.clustering import cluster_table
    from vpt_pipeline.tables import check_table_output, open_table
    from vpt_pipeline.tables.writing import check_new_columns

    table_file, settings, _ = _resolve_options(table_path, options)
    if output_path and classes_output_path and output_path.resolve() == classes_output_path.resolve():
        raise click.UsageError(f"--out and --classes-out must be different files, but both are {output_path}.")
    for path in filter(None, (output_path, classes_output_path)):
        check_table_output(Output(path, "discover", force), table_path, preserves_workbook=path == output_path)

    model = None
    if model_directory:
        # The remaining overrides are fixed in a fitted model, and apply only to the clustering.
        overrides = {key: value for key, value in options["overrides"].items() if key.startswith(OVERRIDABLE_SETTINGS)}
        model = load_model(model_directory, overrides)
    text_hint = model.report.text_column if model else None
    table = open_table(table_file, text_column=settings.columns.text, labelled=False, text_hint=text_hint)
    if output_path:
        check_new_columns(table, output_path, ["group"])

    clustering = cluster_table(table, settings, cluster_count, model)
    click.echo("\n".join([*table.get_notes(), *clustering.format_summary()]))
    if classes_output_path:
        clustering.write_classes(Output(classes_output_path, "discover", force))
        click.echo(f"\nWrote {classes_output_path}. Rename, merge or delete its rows, then pass it as --classes.")
    if output_path:
        clustering.write_assignments(table, Output(output_path, "discover", force))
        click.echo(f"\nWrote {output_path}.")
