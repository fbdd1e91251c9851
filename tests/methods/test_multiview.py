import numpy as np
from fits import fit_method

TOWER_DIMENSION = 32  # of the tiny backbone


def test_description_replaces_coded_class_name(make_settings):
    classes = {"01": "主队头球绝杀", "02": "央行宣布降准", "03": "红烧肉的做法"}
    result = fit_method(make_settings(method="multiview"), classes)
    scores = result.score(["央行宣布降准", "红烧肉的做法", "主队头球绝杀"])
    assert scores.argmax(axis=1).tolist() == [1, 2, 0]


def test_visual_prompts_change_only_tower_view_weights(make_settings):
    def fit_weights(alpha):
        settings = make_settings({"multiview.views.tower": 1}, method="multiview", alpha=alpha)
        weights = fit_method(settings, {"体育": "", "财经": "", "美食": ""}).head.weights
        return np.split(weights, [-TOWER_DIMENSION])

    sentence_weights, tower_weights = fit_weights(alpha=0)
    visual_sentence_weights, visual_tower_weights = fit_weights(alpha=1)
    assert np.array_equal(sentence_weights, visual_sentence_weights)
    assert not np.allclose(tower_weights, visual_tower_weights, atol=1e-3)
