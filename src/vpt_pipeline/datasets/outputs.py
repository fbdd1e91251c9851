"""Datasets for the tables that people open, and for the study's report."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from kedro.io import AbstractDataset, MemoryDataset
from kedro_datasets._typing import TablePreview

from vpt_pipeline.datasets.base import PREVIEW_ROW_COUNT, AtomicDataset
from vpt_pipeline.study.report import PAGE_FILENAME, StudyReport
from vpt_pipeline.tables import open_table, write_table
from vpt_pipeline.tables.cells import cell_to_text
from vpt_pipeline.tables.delimited import unescape_formula


class SafeCSVDataset(AtomicDataset):
    """A data frame in a CSV file that a spreadsheet can open safely: unlike `pandas.CSVDataset`, it escapes formulas.

    `text_columns` are loaded verbatim. The other columns hold numbers or booleans.
    """

    def __init__(self, filepath: str, text_columns: list[str], metadata: dict[str, Any] | None = None) -> None:
        super().__init__(filepath, metadata=metadata)
        self._text_columns = text_columns

    def read(self, path: Path) -> pd.DataFrame:
        frame = pd.read_csv(path, dtype=str, na_filter=False, encoding="utf-8-sig")
        for name, cells in frame.items():
            frame[name] = cells.map(unescape_formula if name in self._text_columns else _parse_scalar)
        return frame

    def write(self, path: Path, data: pd.DataFrame) -> None:
        write_table(path, list(data.columns), data.astype(object).where(data.notna(), None).to_numpy().tolist())

    def preview(self, nrows: int = PREVIEW_ROW_COUNT) -> TablePreview:
        return _preview_table(self.preview_path, nrows)


class TablePathDataset(MemoryDataset):
    """The path of a table that a node streams from or to. The preview shows the table's first rows."""

    def __init__(self, path: str | None, metadata: dict[str, Any] | None = None) -> None:
        super().__init__(path or "", metadata=metadata)
        self.path = path or ""

    def preview(self, nrows: int = PREVIEW_ROW_COUNT) -> TablePreview:
        return _preview_table(Path(self.path), nrows)


class OutputTablePathDataset(TablePathDataset):
    """Is always a missing output for `--only-missing-outputs`, because its path identifies neither model nor table."""

    def __init__(self, path: str, metadata: dict[str, Any] | None = None) -> None:
        super().__init__(path, metadata)
        self._EPHEMERAL = False

    def _exists(self) -> bool:
        return False


class StudyReportDataset(AbstractDataset[StudyReport, Path]):
    """The study's report. Loading returns the path of its HTML page.

    The directory also holds the finished cells, so the report's files are replaced individually.
    """

    _EPHEMERAL = True  # so that `--only-missing-outputs` rewrites the report after it runs the pending cells

    def __init__(self, filepath: str, metadata: dict[str, Any] | None = None) -> None:
        self.directory = Path(filepath)
        self.metadata = metadata

    def save(self, data: StudyReport) -> None:
        data.write()

    def load(self) -> Path:
        return self.directory / PAGE_FILENAME

    def _exists(self) -> bool:
        return (self.directory / PAGE_FILENAME).exists()

    def _describe(self) -> dict[str, Any]:
        return {"filepath": self.directory}


def _parse_scalar(cell: str) -> Any:
    return json.loads(cell) if cell else None


def _preview_table(path: Path, row_count: int) -> TablePreview:
    table = open_table(path, text_column="1", labelled=False)  # the table need not have a text column
    rows = [list(map(cell_to_text, row.cells)) for row in islice(table.iter_rows(), row_count)]
    return TablePreview({"index": list(range(len(rows))), "columns": table.columns, "data": rows})
