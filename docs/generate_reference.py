"""Write docs/reference/ from the commands' help and the source's docstrings: python -m docs.generate_reference"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import click
import griffe
import griffe2md
from pydantic import BaseModel

from vpt_pipeline.cli import cli
from vpt_pipeline.config.resolution import load_default_config
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.evaluation.reports import format_markdown_table

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
GENERATED_NOTICE = "<!-- Generated from the source by `make docs`. Do not edit. -->"
HELP_WIDTH = 118


def render_commands() -> Iterator[str]:
    yield "# Commands\n\n`python -m vpt_pipeline` is the same as `vpt`."
    root_context = click.Context(cli, info_name="vpt", terminal_width=HELP_WIDTH, **cli.context_settings)
    for name in cli.list_commands(root_context):
        command = cli.get_command(root_context, name)
        help_text = command.get_help(click.Context(command, root_context, info_name=name))
        yield f"## `vpt {name}`\n\n```text\n{help_text}\n```"


def render_python(package: griffe.Module) -> Iterator[str]:
    yield "# Python\n\n```python\nfrom vpt_pipeline import FewShotClassifier, VptError\n```"
    config = {
        "docstring_style": "numpy",
        "show_root_full_path": False,
        "show_root_members_full_path": False,
        "show_object_full_path": False,
        "show_if_no_docstring": False,
        "show_bases": False,
        "inherited_members": False,
        "members_order": "source",
        "summary": False,
    }
    for path in ("classifier.estimator.FewShotClassifier", "errors.VptError"):
        markdown = griffe2md.render_object_docs(package[path], config, format_md=True)
        yield re.sub(r"\[([^\[\]]+)\]\(#[^)]*\)", r"\1", markdown).strip()  # its links to types have no target here


def render_settings(package: griffe.Module) -> Iterator[str]:
    yield (
        "# Settings\n\nOverride a setting with `--set KEY=VALUE` in the `vpt` command, `--params KEY=VALUE` in Kedro, "
        "or `settings={KEY: VALUE}` in Python."
    )
    yield from render_section(package, Settings, load_default_config("parameters"))


def render_section(package: griffe.Module, section: type[BaseModel], defaults: dict, prefix: str = "") -> Iterator[str]:
    """Yield a table of the section's own settings, and then a heading and a table for each subsection."""
    documented_class = package["config.settings"][section.__name__]
    subsection_names = [name for name in section.model_fields if isinstance(defaults[name], dict)]
    if prefix:
        yield f"## `{prefix.rstrip('.')}`\n\n{documented_class.docstring.value}"
    rows = [["Setting", "Default", "Meaning"]]
    for name in section.model_fields:
        if name not in subsection_names:
            description = " ".join(documented_class[name].docstring.value.split()).replace("|", r"\|")
            rows.append([f"`{prefix}{name}`", f"`{json.dumps(defaults[name])}`", description])
    yield format_markdown_table(rows, escape=False).strip()
    for name in subsection_names:
        yield from render_section(package, section.model_fields[name].annotation, defaults[name], f"{prefix}{name}.")


def render_pages() -> dict[Path, str]:
    """Return the text of each reference page, by its path."""
    package = griffe.load("vpt_pipeline", docstring_parser="numpy")
    blocks = {"commands": render_commands(), "python": render_python(package), "settings": render_settings(package)}
    return {
        REFERENCE_DIRECTORY / f"{name}.md": "\n\n".join([GENERATED_NOTICE, *page_blocks]) + "\n"
        for name, page_blocks in blocks.items()
    }


if __name__ == "__main__":
    for page_path, text in render_pages().items():
        page_path.write_text(text, "utf-8")
