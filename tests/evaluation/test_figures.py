import warnings

import numpy as np
import pytest

from vpt_pipeline.evaluation import figures
from vpt_pipeline.evaluation.metrics import EvaluationResult


@pytest.mark.slow
def test_figures_render_chinese_glyphs_and_do_not_parse_math(monkeypatch):
    monkeypatch.setattr(figures.warnings, "filterwarnings", lambda *_, **__: None)  # so a missing glyph is an error
    class_names = ["计算机科学与技术", r"$\bad{$"]
    result = EvaluationResult(class_names, np.arange(2), np.arange(2), np.ones(2), np.zeros(2, bool))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        images = [
            figures.plot_confusion_matrix(result),
            figures.plot_pseudo_images(dict.fromkeys(class_names, 0.5), np.zeros((2, 8, 8, 3), np.uint8)),
            figures.plot_inversion_curves(class_names, np.ones((2, 5))),
        ]
    assert all(image.startswith(b"\x89PNG") for image in images)


@pytest.mark.parametrize("max_width", [figures.MAX_IMAGE_TITLE_WIDTH, figures.MAX_NAME_WIDTH])
@pytest.mark.parametrize(
    "names",
    [
        [f"Cars and motorcycles and other vehicles: {topic}" for topic in ("repair", "rental", "sales")],
        [f"计算机科学与技术及其在工业领域的应用（{topic}）" for topic in ("硬件", "软件")],
        [f"Support for the {product} in the northern region, level {level}" for product in "AB" for level in (1, 2)],
        ["Cars and motorcycles and other vehicles", "Cars and motorcycles and other vehicles for sale"],
    ],
)
def test_long_names_are_shortened_and_stay_distinct(names, max_width):
    short_names = figures.shorten_names([*names, "体育"], max_width)
    assert len(set(short_names)) == len(names) + 1
    assert max(len(name.encode("gbk")) - name.count("…") for name in short_names) <= max_width
    assert short_names[-1] == "体育"
