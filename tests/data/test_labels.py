import pytest

from vpt_pipeline import VptError
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.data.labels import check_class_hierarchy, get_parent_class, normalize_labels
from vpt_pipeline.tables.provenance import LabelSource


def build_task(**overrides):
    return resolve_settings({"task": overrides}).task


@pytest.mark.parametrize("separator", ["|", " | ", "｜", ",", "，", "; ", "、", "/", "\n"])
def test_multi_label_cells_are_normalized_for_any_separator(separator):
    cells = ["体育", "财经", f"财经{separator}体育", f"体育{separator}财经{separator}体育", ""]
    assert normalize_labels(cells, build_task(multi_label=True)) == ["体育", "财经", "体育|财经", "体育|财经", ""]


def test_secondary_separator_inside_a_class_name_is_kept():
    assert normalize_labels(["辞、离职|解散", "a, b"], build_task(multi_label=True)) == ["解散|辞、离职", "a, b"]


def test_known_class_is_not_split():
    labels = normalize_labels(["a, b", "c, d"], build_task(multi_label=True), known_classes=["a, b"])
    assert labels == ["a, b", "c|d"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["C++", "Java", "C", "C++, Java"], ["C++", "Java", "C", "C++|Java"]),
        (["a", "b", "a/b|c"], ["a", "b", "a/b|c"]),
        (
            ["['体育', '财经']", '["a", "b"]', "['b' 'a']", "[1, 2]", "(其他)"],
            ["体育|财经", "a|b", "a|b", "1|2", "(其他)"],
        ),
    ],
)
def test_list_literals_and_separators_split_only_between_labels(cells, expected):
    assert normalize_labels(cells, build_task(multi_label=True)) == expected


def test_out_of_scope_label_matches_case_insensitively():
    assert normalize_labels(["OOS", "oos", "card"], build_task(other="oos")) == ["oos", "oos", "card"]


def test_numeric_out_of_scope_label_matches_exactly():
    assert normalize_labels(["-1", "1"], build_task(other="-1")) == ["-1", "1"]


def test_out_of_scope_label_cannot_be_combined_with_a_class():
    with pytest.raises(VptError, match=r"label oos .*: oos\|card"):
        normalize_labels(["oos|card"], build_task(other="oos", multi_label=True))


def test_level_separator_is_normalized():
    assert normalize_labels(["医学 ／ 中医", "医学/中医"], build_task(levels=True)) == ["医学/中医"] * 2


@pytest.mark.parametrize(("name", "expected"), [("医学/中医学/中药学", "医学"), ("其他", "其他")])
def test_parent_class_ends_at_the_first_slash(name, expected):
    assert get_parent_class(name) == expected


@pytest.mark.parametrize(
    ("names", "expected_pattern"), [(["体育", "财经"], r"task\.levels.*: 体育, 财经"), (["a/b", "a/"], r": a/\.$")]
)
def test_invalid_class_hierarchy_is_rejected(names, expected_pattern):
    with pytest.raises(VptError, match=expected_pattern):
        check_class_hierarchy(names)


@pytest.mark.parametrize(
    ("cells", "known_classes", "expected"),
    [
        (["refund", "Refund", "REFUND", "Refund"], (), ["Refund"] * 4),
        (["體育", "体育", "体 育", "体育", "ＡＢ", "AB"], (), ["体育"] * 4 + ["AB"] * 2),
        (["Refund", "Refund"], ["refund"], ["refund"] * 2),
        (["US", "us"], ["US", "us"], ["US", "us"]),
        (["C", "C++", "A+", "A-", "1.1", "11"], (), ["C", "C++", "A+", "A-", "1.1", "11"]),
    ],
)
def test_case_width_space_and_script_variants_are_merged(cells, known_classes, expected):
    assert normalize_labels(cells, build_task(), known_classes) == expected


def test_parenthesized_string_is_one_label():
    cells = ["('sports')", "('Sports', 'news')", "('sports',)"]
    assert normalize_labels(cells, build_task(multi_label=True)) == ["sports", "news|sports", "sports"]


def test_only_typed_cells_determine_the_separator():
    sources = [LabelSource.TYPED, LabelSource.CHOSEN]
    labels = normalize_labels(["login, account", "a|b"], build_task(multi_label=True), sources=sources)
    assert labels == ["account|login", "a|b"]
