import time

import tqdm.std

from vpt_pipeline.progress import create_progress_bar


def test_non_terminal_progress_prints_one_line_every_30_seconds(capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
    with create_progress_bar(1, "Outer", "files"), create_progress_bar(7000, "Classifying", "rows") as bar:
        for _ in range(70):
            clock[0] += 1
            bar.update(100)
    assert capsys.readouterr().err == (
        "Classifying: 3,000 of 7,000 rows in 00:30\nClassifying: 6,000 of 7,000 rows in 01:00\n"
    )
