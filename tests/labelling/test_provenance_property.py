"""Randomized test: no sequence of commands and edits turns a prediction into a human label, or loses a human label."""

import random
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.labelling.deduplicated_table import get_text_key
from vpt_pipeline.labelling.label_state import LabelEvent, RenameEvent, UndoEvent
from vpt_pipeline.labelling.session import export_filled_table
from vpt_pipeline.tables import TableFile
from vpt_pipeline.tables.label_column import read_fillable_table
from vpt_pipeline.tables.provenance import LabelSource

TEXTS = [f"order {number} arrived {emoticon}" for number in range(20) for emoticon in (":)", ":(")]
CLASS_NAMES = ["a", "b", "c"]  # shared by both label columns, so that their values cannot identify them
STEP_COUNT = 14


class SimulatedUser:
    """Runs random commands and edits on a table. `expected_labels` is the oracle: {column: {text: human label}}."""

    def __init__(self, seed, run_fill, open_session, training_sets):
        self.rng = random.Random(seed)
        self.run_fill = run_fill
        self.open_session = open_session
        self.training_sets = training_sets
        self.path = Path("table.xlsx" if seed % 3 == 0 else "table.csv")
        self.name_count = 0
        columns = ["topic", "tone"][: 1 + seed % 2]
        self.expected_labels = {
            column: dict(zip(self.rng.sample(TEXTS, 6), CLASS_NAMES * 2, strict=True)) for column in columns
        }
        cells = {column: [labels.get(text) for text in TEXTS] for column, labels in self.expected_labels.items()}
        frame = pd.DataFrame({"text": TEXTS} | cells)
        if self.path.suffix == ".csv":
            frame.to_csv(self.path, index=False)
        else:
            frame.to_excel(self.path, index=False)

    def create_unique_name(self):
        self.name_count += 1
        return f"name{self.name_count}"

    def read_table(self, column):
        return read_fillable_table(TableFile(self.path), "text", column, False)

    def edit_rows(self, modify_rows):
        """Call `modify_rows` on the rows, including the header, and save them. Cell styles move with their rows."""
        if self.path.suffix == ".csv":
            rows = pd.read_csv(self.path, header=None, dtype=str, keep_default_na=False).to_numpy().tolist()
            modify_rows(rows)
            pd.DataFrame(rows).to_csv(self.path, index=False, header=False)
            return
        workbook = openpyxl.load_workbook(self.path)
        rows = [[cell.value or "" for cell in row] for row in workbook.active]
        styles_by_text = {row[0].value: [cell._style for cell in row] for row in workbook.active}
        modify_rows(rows)
        for cells, values in zip(workbook.active, rows, strict=True):
            for cell, value, style in zip(cells, values, styles_by_text[values[0]], strict=True):
                cell.value = value or None
                cell._style = style
        workbook.save(self.path)

    def choose_rename(self, column, class_names):
        """Return the old and new name of a random rename or merge, and apply it to the oracle."""
        old_name = self.rng.choice(class_names)
        new_name = self.rng.choice([self.create_unique_name(), *(class_names if len(class_names) > 2 else ())])
        self.expected_labels[column] = {
            text: new_name if label == old_name else label for text, label in self.expected_labels[column].items()
        }
        return old_name, new_name

    def assert_trained_on_human_labels(self, column):
        assert self.training_sets[-1].items() <= self.expected_labels[column].items()

    def assert_table_matches_oracle(self):
        for column, expected in self.expected_labels.items():
            examples = read_labelled_table(self.path, text_column="text", label_column=column)
            pairs = zip(examples.texts, examples.labels, strict=True)
            assert {text: label for text, label in pairs if label} == expected

    def fill_column(self, column):
        table = self.read_table(column)
        if not table.provenance and all(entry.label for entry in table.entries):
            return
        output_path = self.path.with_stem(self.create_unique_name())
        self.run_fill(self.path, output_path, column)
        self.assert_trained_on_human_labels(column)
        self.path = output_path

    def run_session(self, column):
        """Apply random events, and write them to the table by an export or by `vpt fill`."""
        with self.open_session(self.path, column) as session:
            for _ in range(self.rng.randint(1, 6)):
                previous_labels = dict(self.expected_labels[column])
                self.apply_random_event(session, column)
                if self.rng.random() < 0.2:
                    session.apply_event(UndoEvent(do="undo"))
                    self.expected_labels[column] = previous_labels
            if self.rng.random() < 0.5:
                self.path = export_filled_table(session)
                self.assert_trained_on_human_labels(column)
                return
        if self.rng.choice([True, False]):
            self.shuffle_rows(column)
        self.fill_column(column)

    def apply_random_event(self, session, column):
        class_names = list(session.state.classes)
        action = self.rng.choice(["single", "random_query", "batch", "bulk", "rename"])
        if action == "rename":
            old_name, new_name = self.choose_rename(column, class_names)
            session.apply_event(RenameEvent(do="rename", name=old_name, to=new_name))
            return
        texts = self.rng.sample(TEXTS, 1 if action == "single" else 8)
        if action == "random_query" and (query := session.select_next_row(at_random=True)):
            texts = [session.entries[query[0]].text]
        labels = {text: self.rng.choice(class_names) for text in texts}
        rows = {get_text_key(text): label for text, label in labels.items()}
        session.apply_event(LabelEvent(do="label", rows=rows, source="bulk" if action == "bulk" else None))
        if action != "bulk":
            self.expected_labels[column] |= labels

    def shuffle_rows(self, column):
        def shuffle_data_rows(rows):
            rows[1:] = self.rng.sample(rows[1:], len(rows) - 1)

        self.edit_rows(shuffle_data_rows)

    def review_cell(self, column):
        """Correct or check one label cell, and fill again."""
        table = self.read_table(column)
        entry = self.rng.choice(table.entries)
        current_label = entry.label or entry.record.label
        label = self.rng.choice(sorted({*self.expected_labels[column].values(), current_label} - {""}))

        def mark_checked(rows):
            rows[entry.row_number - 1][table.provenance.indices["checked"]] = "y"

        def set_label(rows):
            rows[entry.row_number - 1][rows[0].index(column)] = label
            if table.provenance and (label in (current_label, entry.record.label) or self.rng.random() < 0.3):
                mark_checked(rows)

        self.edit_rows(set_label)
        sources = {edited_entry.text: edited_entry.source for edited_entry in self.read_table(column).entries}
        if sources[entry.text] is LabelSource.BULK:
            # Correcting a class's last row is indistinguishable from a merge, so the row must also be checked.
            self.edit_rows(mark_checked)
        self.expected_labels[column][entry.text] = label
        self.fill_column(column)

    def replace_class(self, column):
        """Rename or merge a class by find-and-replace in the label column."""
        old_name, new_name = self.choose_rename(column, sorted(set(self.expected_labels[column].values())))

        def replace_labels(rows):
            column_index = rows[0].index(column)
            for row in rows[1:]:
                if row[column_index] == old_name:
                    row[column_index] = new_name

        self.edit_rows(replace_labels)

    def rename_column(self, column):
        self.fill_column(column)  # so that the provenance records match the cells
        new_name = self.create_unique_name()

        def rename_header(rows):
            rows[0][rows[0].index(column)] = new_name

        self.edit_rows(rename_header)
        self.expected_labels[new_name] = self.expected_labels.pop(column)
        self.fill_column(new_name)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_human_labels_match_oracle_after_each_step(seed, run_fill, open_session, training_sets):
    user = SimulatedUser(seed, run_fill, open_session, training_sets)
    actions = [
        user.fill_column,
        user.run_session,
        user.run_session,  # twice as likely as the others
        user.shuffle_rows,
        user.review_cell,
        user.replace_class,
        user.rename_column,
    ]
    for _ in range(STEP_COUNT):
        column = user.rng.choice(list(user.expected_labels))
        if len(set(user.expected_labels[column].values())) > 1:
            user.rng.choice(actions)(column)
        user.assert_table_matches_oracle()
    assert training_sets
