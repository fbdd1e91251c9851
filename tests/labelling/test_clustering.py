import numpy as np
import pandas as pd
import pytest
from synthetic_data import CLASS_CHARACTERS, CLASS_NAMES, make_single_label_rows, write_labelled_csv

from vpt_pipeline.data.language import split_words
from vpt_pipeline.labelling import active_learning, clustering
from vpt_pipeline.labelling.clustering import MAX_KEYWORD_SCAN_CHARACTERS, find_clusters
from vpt_pipeline.web.labelling_app import cluster_rows

BODIES, LABELS = make_single_label_rows(CLASS_NAMES, 12)
# Each template occurs with every class, and is longer than the body.
TEMPLATES = [
    "{}\n\n--\nAnn Lee, Northwind Traders\nThis message is confidential and intended for the named recipient alone.",
    '<div style="font-family: Arial; font-size: 14px"><p>{}</p><p>zzz qqq xxx zzz qqq xxx zzz qqq xxx zzz</p></div>',
]
TEMPLATED_TEXTS = [TEMPLATES[index % 2].format(body) for index, body in enumerate(BODIES)]
TWO_CLUSTER_EMBEDDINGS = np.repeat(np.eye(2, dtype=np.float32), 6, axis=0)


def write_unlabelled_csv(texts):
    write_labelled_csv("in.csv", texts, [""] * len(texts))


def assert_one_group_per_class(groups, labels):
    assert len(set(zip(groups, labels, strict=True))) == groups.nunique() == len(CLASS_NAMES)


def test_discover_recovers_classes_that_fill_accepts(run_cli):
    texts, labels = make_single_label_rows(CLASS_NAMES, 15)
    write_unlabelled_csv(texts)
    output = run_cli("discover", "in.csv", "--groups", 3, "--out", "groups.csv", "--classes-out", "classes.csv")
    groups = pd.read_csv("groups.csv").group
    assert_one_group_per_class(groups, labels)
    assert all(name in output for name in groups)
    assert "3 classes" in run_cli("fill", "in.csv", "--classes", "classes.csv", "--out", "out.csv")


@pytest.mark.slow
def test_discover_with_model_clusters_only_out_of_scope_rows(run_cli, distillation_directory):
    texts, labels = make_single_label_rows([*CLASS_NAMES, "其他"], 20, seed=4)
    write_unlabelled_csv(texts)
    run_cli("discover", "in.csv", "--model", distillation_directory / "student", "--out", "groups.csv")
    clustered_fractions = pd.read_csv("groups.csv").group.notna().groupby(labels).mean()
    assert clustered_fractions.pop("其他") > 0.9
    assert clustered_fractions.mean() < 0.25


def test_discover_ignores_signatures_and_markup(run_cli, monkeypatch):
    monkeypatch.setattr(clustering, "MAX_CLUSTERING_TEXTS", 30)  # the other rows are assigned to the nearest centroid
    write_unlabelled_csv(TEMPLATED_TEXTS)
    run_cli("discover", "in.csv", "--groups", 3, "--out", "groups.csv")
    groups = pd.read_csv("groups.csv").group
    assert_one_group_per_class(groups, LABELS)
    assert set("".join(groups)) <= set(" ".join(CLASS_CHARACTERS[name] for name in CLASS_NAMES))


@pytest.mark.parametrize(("reencoding_limit", "expected_count"), [(500, 36), (24, 24)])
def test_session_clustering_ignores_signatures_and_markup(open_session, monkeypatch, reencoding_limit, expected_count):
    monkeypatch.setattr(active_learning, "MAX_REENCODED_TEXTS", reencoding_limit)
    write_unlabelled_csv(TEMPLATED_TEXTS)
    label_by_text = dict(zip(TEMPLATED_TEXTS, LABELS, strict=True))
    with open_session("in.csv", "label") as session:
        session.active_learner.encode_next_batch()
        result = cluster_rows(session, out_of_scope=False, cluster_count=3)
    cluster_labels = [{label_by_text[row["text"]] for row in cluster["rows"]} for cluster in result["clusters"]]
    assert sorted(map(list, cluster_labels)) == sorted([name] for name in CLASS_NAMES)
    assert result["textCount"] == expected_count


@pytest.mark.parametrize(
    ("templates", "keywords"),
    [
        (["{} 주세요", "{} 언제 되나요", "{} 안 돼요"], ["환불", "비밀번호"]),
        (["{}をお願いします", "{}について", "まだ{}が届かない"], ["パスワード", "請求書"]),
        (["Нужен {}", "Где мой {}?", "{} не пришёл"], ["возврат", "пароль"]),
        (["मुझे {} चाहिए", "{} कहाँ है", "मेरा {}"], ["रिफंड", "पासवर्ड"]),
        (["我要{}", "怎麼{}", "請問{}"], ["退貨", "登錄"]),
    ],
)
def test_keywords_are_whole_words(templates, keywords):
    texts = [template.format(keyword) for keyword in keywords for template in templates * 2]
    clusters = find_clusters(texts, TWO_CLUSTER_EMBEDDINGS, 2)
    assert [cluster.keywords[0] for cluster in clusters] == keywords
    assert all(word in " ".join(texts).lower() for cluster in clusters for word in cluster.keywords)


def test_truncated_word_is_not_a_keyword():
    padded_length = MAX_KEYWORD_SCAN_CHARACTERS - 3
    texts = [f"{keyword:<{padded_length}}truncated" for keyword in ("refund", "password") for _ in range(6)]
    clusters = find_clusters(texts, TWO_CLUSTER_EMBEDDINGS, 2)
    assert [cluster.keywords for cluster in clusters] == [["refund"], ["password"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("支払いの問い合わせが届かない", ["支払い", "問い合わせ", "届かない"]),
        ("ありがとう、返金してiPhoneをｷｬﾝｾﾙ", ["ありがとう", "返金", "iPhone", "キャンセル"]),
        ("café的发票抬头", ["café", "的", "发票", "抬头"]),
    ],
)
def test_words_are_split_by_script(text, expected):
    assert split_words(text) == expected
