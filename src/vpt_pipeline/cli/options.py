"""Options that several commands share, and their conversion to settings."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from vpt_pipeline.config.settings import Settings
    from vpt_pipeline.data.examples import Classes

type Overrides = dict[str, Any]  # setting values by dotted name
type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
OUTPUT_PATH = click.Path(path_type=Path)
MODEL_SETTINGS_HELP = "compute.*, text.*, task.lost_share or task.other"


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds the options of `decorators`, which `--help` lists in this order."""

    def add_options(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return add_options


def make_set_option(help_text: str) -> Decorator:
    """Return the `--set KEY=VALUE` option, which is passed to the command as the dictionary `overrides`."""
    help_text = f"{help_text} Repeatable."
    return click.option(
        "--set", "overrides", multiple=True, metavar="KEY=VALUE", callback=_parse_assignments, help=help_text
    )


def make_port_option(default: int) -> Decorator:
    help_text = "TCP port to listen on; 0 selects a free port."
    return click.option("--port", type=click.IntRange(0, 65535), default=default, show_default=True, help=help_text)


def make_output_directory_option(help_text: str) -> Decorator:
    return click.option("--out", "output_directory", type=OUTPUT_PATH, required=True, metavar="DIR", help=help_text)


def _parse_assignments(ctx: click.Context, param: click.Parameter, assignments: tuple[str, ...]) -> Overrides:
    overrides: Overrides = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise click.BadParameter(f"expected KEY=VALUE, got {assignment!r}.")
        overrides[key.strip()] = None if value == "null" else value
    return overrides


model_argument = click.argument("model_directory", metavar="MODEL", type=EXISTING_DIRECTORY)
table_argument = click.argument("table_path", metavar="TABLE", type=EXISTING_FILE)

set_option = make_set_option(
    "Override a setting of conf/base/parameters.yml, as in compute.device=cpu. The value null sets it to null."
)
model_set_option = make_set_option(f"Override a setting of the fitted model: {MODEL_SETTINGS_HELP}.")
force_option = click.option(
    "--force", is_flag=True, help="Overwrite an output that this command did not write, or that was modified since."
)
label_column_option = click.option(
    "--label-column", metavar="NAME", help="Label column, by header or by 1-based number.  [default: detected]"
)
other_option = click.option(
    "--other", metavar="LABEL", help="Label that marks out-of-scope examples, which belong to no class."
)
table_options = combine_options(
    click.option(
        "--text-column", metavar="NAME", help="Text column, by header or by 1-based number.  [default: detected]"
    ),
    click.option("--sheet", metavar="NAME", help="Workbook sheet, by name or by 1-based number.  [default: detected]"),
    click.option(
        "--encoding", metavar="NAME", help="Character encoding of a text file, such as big5.  [default: detected]"
    ),
)
task_options = combine_options(
    click.option(
        "--classes",
        "classes_path",
        type=EXISTING_FILE,
        help="File with one class name per row, and an optional description. These classes need no examples.",
    ),
    click.option(
        "--class", "class_names", multiple=True, metavar="NAME", help="Add a class that needs no examples. Repeatable."
    ),
    click.option("--multi-label", is_flag=True, help="Multi-label task: a text's labels are separated by |."),
    click.option("--levels", is_flag=True, help="Hierarchical task: labels have the form parent/child."),
    other_option,
)
encoder_options = combine_options(
    click.option(
        "--encoder",
        metavar="NAME",
        help="sentence-transformers model, by Hugging Face name or directory. Sets multiview.sentence_encoder.",
    ),
    click.option(
        "--instruction",
        metavar="TEXT",
        help='Task instruction for the encoder, such as "Classify the sentiment of the review". Sets instruction.',
    ),
)


def get_setting_overrides(options: Mapping[str, Any]) -> Overrides:
    """Return the settings from `--set` and `encoder_options`, which take precedence over a preset."""
    from vpt_pipeline.config.resolution import add_encoder_overrides

    return add_encoder_overrides(options["overrides"], options["encoder"], options["instruction"])


def get_input_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings from `table_options` and, if present, `label_column_option` and `task_options`."""
    other_label = options.get("other")
    return {
        "sheet": options["sheet"],
        "encoding": options["encoding"],
        "columns": {
            "text": options["text_column"],
            "label": options.get("label_column"),
            "classes": options.get("classes_path"),
        },
        "task": {
            "multi_label": options.get("multi_label", False),
            "levels": options.get("levels", False),
            "other": other_label and other_label.strip(),
        },
    }


def load_declared_classes(class_names: Iterable[str], settings: Settings) -> Classes:
    """Return the classes from `--class` and from the file `columns.classes`, with their descriptions."""
    from vpt_pipeline.tables import read_classes

    file_classes = read_classes(Path(settings.columns.classes)) if settings.columns.classes else {}
    return dict.fromkeys(map(str.strip, class_names), "") | file_classes
