"""Fill the docs' tables from the result files: python -m benchmarks.tables

The text between `<!-- table: NAME -->` and `<!-- end -->` is replaced by the rows of `tabulate_NAME`.
"""

import re
from pathlib import Path

from benchmarks import accuracy_tables, speed_tables
from vpt_pipeline.evaluation.reports import format_markdown_table

ROOT = Path(__file__).parents[1]


def fill_tables(page: str) -> str:
    def render_table(match: re.Match[str]) -> str:
        tabulate = (vars(accuracy_tables) | vars(speed_tables))[f"tabulate_{match[1]}"]
        table = format_markdown_table([list(map(str, row)) for row in tabulate()], escape=False)
        return f"<!-- table: {match[1]} -->\n{table}<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", render_table, page, flags=re.DOTALL)


def list_doc_pages() -> list[Path]:
    return sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


if __name__ == "__main__":
    for path in list_doc_pages():
        path.write_text(fill_tables(path.read_text("utf-8")), "utf-8")
