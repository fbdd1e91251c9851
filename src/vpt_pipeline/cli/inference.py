"""Commands that apply a fitted model: `predict`, `serve`, `evaluate` and `suggest`."""

import re
import sys
from io import BufferedIOBase
from pathlib import Path
from typing import cast

import click

from vpt_pipeline.cli.base import cli
from vpt_pipeline.cli.options import (
    OUTPUT_PATH,
    Overrides,
    force_option,
    label_column_option,
    make_port_option,
    model_argument,
    model_set_option,
    other_option,
    table_argument,
    table_options,
)
from vpt_pipeline.errors import SURROGATE_PATTERN, VptError
from vpt_pipeline.storage.outputs import Output

_STANDARD_INPUT = Path("-")
_HOST_NAME_PATTERN = re.compile(r"[\w.-]+|\[[\da-fA-F:.]+\]", re.ASCII)
_MAX_PREVIEW_CHARACTERS = 80


@cli.command()
@model_argument
@click.argument(
    "input_path", metavar="[TABLE]", type=click.Path(exists=True, allow_dash=True, path_type=Path), required=False
)
@click.option(
    "--out",
    "output_path",
    type=OUTPUT_PATH,
    help="Output file, whose suffix selects the format: .csv, .tsv, .xlsx, .xlsm, .jsonl or .parquet. "
    "If TABLE is a directory, the output directory, which is then required.  [default: standard output]",
)
@click.option("--text", "texts", multiple=True, help="Text to classify instead of TABLE. Repeatable.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["tsv", "csv", "jsonl"]),
    help="Format of standard output. Not allowed with --out.  [default: tsv]",
)
@click.option(
    "--explain",
    is_flag=True,
    help="Add an explanation column with the words that contribute most to each prediction. About ten times slower.",
)
@click.option(
    "--scheduler",
    "scheduler_address",
    metavar="ADDRESS",
    help="Dask scheduler to run on, if TABLE is a directory.  [default: a local cluster]",
)
@click.option(
    "--workers",
    "worker_count",
    type=click.IntRange(1),
    help="Number of local single-core worker processes, if TABLE is a directory.  "
    "[default: one per core, limited by memory and the number of files]",
)
@table_options
@model_set_option
@force_option
def predict(
    model_directory: Path,
    input_path: Path | None,
    output_path: Path | None,
    texts: tuple[str, ...],
    output_format: str | None,
    explain: bool,
    scheduler_address: str | None,
    worker_count: int | None,
    text_column: str | None,
    sheet: str | None,
    encoding: str | None,
    overrides: Overrides,
    force: bool,
) -> None:
    """Classify a table, a directory of tables, or single texts.

    Writes the rows of TABLE with MODEL's prediction columns appended. If TABLE is a directory, each table under it is
    classified on Dask, and a rerun skips the files that are up to date. If TABLE is - or omitted, classifies each
    --text, or else each line of standard input.
    """
    from vpt_pipeline.classifier.persistence import compute_model_digest, load_model
    from vpt_pipeline.classifier.table_inference import predict_table, predict_texts
    from vpt_pipeline.tables import StreamOutput, TableFile
    from vpt_pipeline.tables.text_files import read_piped_texts

    has_table_options = bool(text_column or sheet)
    _validate_predict_options(
        input_path, output_path, texts, output_format, scheduler_address, worker_count, has_table_options
    )
    if input_path and input_path.is_dir() and output_path:
        from vpt_pipeline.cluster.directory_prediction import JobConfig, predict_directory

        config = JobConfig(
            model_directory=model_directory.resolve(),
            model_digest=compute_model_digest(model_directory),
            overrides=tuple(sorted(overrides.items())),
            text_column=text_column,
            explain=explain,
        )
        source = TableFile(input_path, sheet, encoding)
        summary = predict_directory(config, source, output_path, force, scheduler_address, worker_count)
        click.echo(f"{summary} The outputs are in {output_path}.")
        if summary.failures:
            heading = f"{len(summary.failures):,} file(s) failed. Rerun the command to retry only those files."
            raise VptError("\n".join([heading, *sorted(summary.failures)]))
        return

    output = Output(output_path, "predict", force) if output_path else StreamOutput(sys.stdout, output_format or "tsv")
    model = load_model(model_directory, overrides)
    if input_path and input_path != _STANDARD_INPUT:
        counts = predict_table(model, TableFile(input_path, sheet, encoding), output, text_column, explain)
        if output_path:
            click.echo(f"{counts} Wrote {output_path}.")
        else:
            click.echo(str(counts), err=True)  # standard output holds the predictions
        return

    batches = [list(texts)] if texts else read_piped_texts(cast(BufferedIOBase, sys.stdin.buffer), encoding)
    predict_texts(model, batches, output, explain)
    if output_path:
        click.echo(f"Wrote {output_path}.")


def _validate_predict_options(
    input_path: Path | None,
    output_path: Path | None,
    texts: tuple[str, ...],
    output_format: str | None,
    scheduler_address: str | None,
    worker_count: int | None,
    has_table_options: bool,
) -> None:
    """Raise `UsageError` if the input is missing or unreadable, or if an option would be ignored."""
    table_path = None if input_path == _STANDARD_INPUT else input_path
    is_directory = bool(input_path and input_path.is_dir())
    if input_path and texts:
        raise click.UsageError("TABLE and --text are mutually exclusive.")
    if not (input_path or texts) and (not sys.stdin or sys.stdin.isatty()):
        raise click.UsageError("No input. Pass TABLE or --text, or send texts to standard input.")
    if table_path and table_path.is_fifo():
        raise click.UsageError("TABLE cannot be a pipe, because it is read twice. Send the texts to standard input.")
    if is_directory and not output_path:
        raise click.UsageError("TABLE is a directory, so --out must name an output directory.")
    if (scheduler_address or worker_count) and not is_directory:
        raise click.UsageError("--scheduler and --workers require TABLE to be a directory.")
    if scheduler_address and worker_count:
        raise click.UsageError("--workers sets the size of a local cluster, and cannot be combined with --scheduler.")
    if output_format and output_path:
        raise click.UsageError("--format applies to standard output only. The suffix of --out selects its format.")
    if has_table_options and not table_path:
        raise click.UsageError("--text-column and --sheet require TABLE. Standard input is read as one text per line.")
    if any(map(SURROGATE_PATTERN.search, texts)):
        raise click.UsageError("A --text value is not valid in the terminal's encoding.")


@cli.command()
@model_argument
@make_port_option(default=8000)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Address to listen on. The server has no authentication or TLS, so any client that can connect can use it.",
)
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="Host name to accept in the Host header, such as the one that a reverse proxy forwards. Repeatable.",
)
@model_set_option
def serve(model_directory: Path, port: int, host: str, allowed_hosts: tuple[str, ...], overrides: Overrides) -> None:
    """Serve a model over HTTP.

    Serves POST /predict, POST /explain and GET /health for MODEL, with a test page at / and the API reference at
    /docs. Runs until Ctrl-C or SIGTERM.
    """
    from vpt_pipeline.classifier.persistence import load_model
    from vpt_pipeline.web import server
    from vpt_pipeline.web.prediction_app import create_prediction_app

    for name in allowed_hosts:
        if not _HOST_NAME_PATTERN.fullmatch(name):
            raise click.UsageError(f"--allow-host takes an ASCII host name with no scheme, port or *, got {name!r}.")
    with server.open_listener(host, port) as listener:
        model = load_model(model_directory, overrides)
        for featurizer in model.featurizers:
            featurizer.load_encoders()
        url = server.get_base_url(listener)
        # The space after the URL keeps terminals from including the punctuation in the link.
        message = f"Serving {model_directory} at {url} , with a test page. The API reference is at {url}/docs"
        server.run_server(create_prediction_app(model), listener, lambda: click.echo(message), allowed_hosts)


@cli.command()
@model_argument
@table_argument
@click.option(
    "--out",
    "report_path",
    type=OUTPUT_PATH,
    default="report.html",
    show_default=True,
    help="Report file, with the suffix .html or .htm.",
)
@other_option
@table_options
@label_column_option
@model_set_option
@force_option
def evaluate(
    model_directory: Path,
    table_path: Path,
    report_path: Path,
    other: str | None,
    text_column: str | None,
    sheet: str | None,
    encoding: str | None,
    label_column: str | None,
    overrides: Overrides,
    force: bool,
) -> None:
    """Evaluate a model on a labelled table.

    Prints MODEL's accuracy, macro-F1 and expected calibration error on TABLE. Writes a self-contained HTML report with
    per-class scores, the confusion matrix, a reliability diagram and every error, by class.
    """
    from vpt_pipeline.classifier.persistence import load_model
    from vpt_pipeline.classifier.table_inference import evaluate_table
    from vpt_pipeline.config.settings import ColumnSettings
    from vpt_pipeline.tables import TableFile

    if report_path.suffix.lower() not in (".html", ".htm") or report_path.is_dir():
        raise VptError(f"--out must be an .html file, got {report_path}.")
    output = Output(report_path, "evaluate", force)
    output.check_writable(table_path)
    if other:
        overrides = overrides | {"task.other": other.strip()}
    columns = ColumnSettings(text=text_column or None, label=label_column or None, classes=None)
    model = load_model(model_directory, overrides)
    report = evaluate_table(model, model_directory.resolve().name, TableFile(table_path, sheet, encoding), columns)
    output.write_bytes(report.render_html().encode(errors="replace"))  # file names in it may not be valid UTF-8
    click.echo("\n".join([*report.format_lines(), f"Wrote {report_path}."]))


@cli.command()
@model_argument
@table_argument
@click.option("--count", type=int, default=20, show_default=True, help="Number of rows to select, at most 1,000.")
@click.option(
    "--out",
    "output_path",
    type=OUTPUT_PATH,
    help="Table to write the selected rows to, with their predictions and a source_row column.  "
    "[default: print the row numbers and texts]",
)
@table_options
@model_set_option
@force_option
def suggest(
    model_directory: Path,
    table_path: Path,
    count: int,
    output_path: Path | None,
    text_column: str | None,
    sheet: str | None,
    encoding: str | None,
    overrides: Overrides,
    force: bool,
) -> None:
    """Select the unlabelled rows to label next.

    Selects rows of TABLE by active learning: they are diverse, and MODEL is uncertain about them. The model's training
    texts are excluded.
    """
    from vpt_pipeline.classifier.persistence import load_model
    from vpt_pipeline.classifier.table_inference import suggest_rows
    from vpt_pipeline.tables import TableFile

    output = Output(output_path, "suggest", force) if output_path else None
    model = load_model(model_directory, overrides)
    rows, notes = suggest_rows(model, TableFile(table_path, sheet, encoding), output, text_column, count)
    for note in notes:
        click.echo(note, err=not output_path)
    if output_path:
        click.echo(f"Wrote {len(rows):,} rows to {output_path}.")
        return
    for row in rows:
        preview = " ".join(row.text.split())[:_MAX_PREVIEW_CHARACTERS]
        click.echo(f"row {row.number}: {preview}")
