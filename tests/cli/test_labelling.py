import pandas as pd
import pytest
from synthetic_data import CLASS_NAMES, make_single_label_rows, write_labelled_csv


@pytest.mark.slow
def test_discover_applies_overrides_to_the_out_of_scope_model(run_cli, student_directory, tmp_path):
    texts, _ = make_single_label_rows([*CLASS_NAMES, "其他"], 20, seed=4)
    write_labelled_csv(tmp_path / "in.csv", texts, [""] * len(texts))

    def count_clustered_rows(*options):
        run_cli("discover", "in.csv", "--model", student_directory, "--out", "out.csv", *options)
        return pd.read_csv("out.csv")["group"].count()

    assert count_clustered_rows("--set=task.lost_share=0.5") > count_clustered_rows() + 10
