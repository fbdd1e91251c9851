"""Tests on the default pretrained checkpoints, which are downloaded (3.1 GB) if they are not cached."""

from itertools import product

import numpy as np
import pytest
import torch
import transformers
from fits import fit_method
from sentence_transformers import SentenceTransformer
from skip_policy import skip_when_offline

from benchmarks.reference import ReferenceBackbone
from vpt_pipeline import FewShotClassifier
from vpt_pipeline.config.resolution import load_default_config, resolve_settings
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.encoders.sentence import SentenceTransformerEncoder
from vpt_pipeline.methods.multiview.views import MultiviewFeaturizer
from vpt_pipeline.methods.vpt.backbones import create_backbone, stitched
from vpt_pipeline.methods.vpt.backbones.contrastive import ContrastiveBackbone
from vpt_pipeline.methods.vpt.tuning import ClassPrompts

pytestmark = pytest.mark.slow(seconds=10)

DEFAULT_SETTINGS = resolve_settings()
FLOAT32_COMPUTE = resolve_settings({"compute.precision": "float32"}).compute
DEFAULT_ENCODER = DEFAULT_SETTINGS.multiview.sentence_encoder
SMALL_ENCODER = load_default_config("presets")["fast"]["multiview"]["sentence_encoder"]
OUT_OF_SCOPE_TEXTS = ["五花肉切块焯水，加冰糖小火慢炖一小时", "asdf", "😀😀", ""]


@pytest.fixture(scope="module", autouse=True)
def _download_checkpoints():
    with skip_when_offline():
        for name in (DEFAULT_SETTINGS.image_encoder, DEFAULT_ENCODER, SMALL_ENCODER):
            assert Checkpoint.find(name).directory.is_dir()


@pytest.fixture(autouse=True)
def _use_fewer_nouns(monkeypatch):
    """Fit the stitching map on fewer nouns, because encoding them would dominate this file's run time."""
    monkeypatch.setattr(stitched, "NOUN_COUNT", 128)


@pytest.fixture(scope="module")
def sports_finance_rows(demo_table):
    return demo_table[demo_table.label.isin(["体育", "财经"])]


@pytest.fixture(scope="module")
def held_out_rows(sports_finance_rows):
    return sports_finance_rows[16:]


@pytest.fixture
def sports_finance_classifier(sports_finance_rows):
    train = sports_finance_rows[:16]
    return FewShotClassifier().fit(train.text, train.label)


def make_random_image():
    return torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))


def center_and_normalize(vectors):
    return l2_normalize(vectors - vectors.mean(axis=0))


def test_sentence_encoder_matches_sentence_transformers():
    texts = ["主队绝杀夺冠", "How do I top up my card?", "The bank cut its forecast, and shares fell. " * 60]
    encoder = SentenceTransformerEncoder(Checkpoint.find(SMALL_ENCODER), FLOAT32_COMPUTE)
    np.testing.assert_allclose(encoder.encode(texts), SentenceTransformer(SMALL_ENCODER).encode(texts), atol=1e-5)


def test_int8_default_encoder_with_cached_prompt_approximates_sentence_transformers(demo_table):
    texts = [*demo_table.text[:6], "How do I top up my card?", "What a waste of an evening"]
    featurizer = MultiviewFeaturizer(resolve_settings({"compute.device": "cpu"}))
    assert featurizer.encoders["sentence"].precision.startswith("int8")
    reference = SentenceTransformer(DEFAULT_ENCODER, device="cpu", model_kwargs={"dtype": torch.float32})
    expected = center_and_normalize(reference.encode(texts, prompt="Instruct: Classify the text\nQuery: "))
    actual = center_and_normalize(featurizer(texts)["sentence"])
    assert (actual * expected).sum(axis=1).mean() > 0.85


def test_siglip2_backbone_matches_transformers():
    checkpoint = Checkpoint.find(DEFAULT_SETTINGS.image_encoder)
    texts = ["体育", "nba总决赛今晚开打"]
    pixels = make_random_image()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.directory)
    token_ids = torch.tensor(tokenizer(texts, padding="max_length", max_length=64)["input_ids"])
    backbone = ContrastiveBackbone(checkpoint, FLOAT32_COMPUTE)
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(checkpoint.directory).eval()(token_ids, pixels)
        image_embedding = backbone.towers.encode_images(pixels.to(backbone.towers.device)).cpu()
    np.testing.assert_allclose(backbone.encode(texts), expected.text_embeds, atol=1e-4)
    np.testing.assert_allclose(image_embedding, expected.image_embeds, atol=1e-4)


def test_stitched_backbone_matches_reference_implementation():
    settings = resolve_settings({"dataset": "thucnews10", "compute.precision": "float32"})
    class_names = ["体育", "NBA总决赛"]
    pixels = make_random_image()
    backbone = create_backbone(settings)
    # Any map works here. The default one is used because another test reuses its cached noun vectors.
    backbone.stitching_map = create_backbone(DEFAULT_SETTINGS).stitching_map
    reference = ReferenceBackbone(backbone)
    prompts = ClassPrompts(backbone, class_names, 3, 0, None)
    with torch.no_grad():
        np.testing.assert_allclose(backbone.encode(class_names), reference.encode(class_names), atol=1e-4)
        expected_class_vectors = reference.encode_batch(class_names, prompts.vectors.cpu())
        np.testing.assert_allclose(prompts.encode().cpu(), expected_class_vectors, atol=1e-4)
        image_embedding = backbone.towers.encode_images(pixels.to(backbone.towers.device)).cpu()
        np.testing.assert_allclose(image_embedding, reference.encode_image(pixels), atol=1e-4)


def test_vpt_learns_classes_with_uninformative_names(sports_finance_rows):
    texts = sports_finance_rows.text.tolist()
    targets = (sports_finance_rows.label == "财经").to_numpy(int)
    settings = resolve_settings({"inversion.steps": 10, "tuning.steps": 10})
    fitted = fit_method(settings, {"苹果": "", "香蕉": ""}, (texts[:36], targets[:36]))
    assert (fitted.score(texts[36:]).argmax(axis=1) == targets[36:]).mean() > 0.75


def test_default_classifier_is_accurate_and_confident_in_scope(sports_finance_classifier, held_out_rows):
    assert sports_finance_classifier.score(held_out_rows.text, held_out_rows.label) > 0.9
    assert sports_finance_classifier.predict_table(held_out_rows.text).unsure.mean() < 0.35


def test_default_classifier_flags_out_of_scope_texts_as_unsure(sports_finance_classifier):
    assert sports_finance_classifier.predict_table(OUT_OF_SCOPE_TEXTS).unsure.all()


def test_add_class_predicts_the_new_class_and_keeps_accuracy(sports_finance_classifier, held_out_rows):
    sports_finance_classifier.add_class("军事")
    assert sports_finance_classifier.predict(["海军舰艇编队在远海举行实弹演习"]).tolist() == ["军事"]
    assert sports_finance_classifier.score(held_out_rows.text, held_out_rows.label) > 0.9


@pytest.mark.parametrize("row_count", [0, 2])
def test_zero_and_one_shot_classifiers_flag_out_of_scope_texts_as_unsure(sports_finance_rows, held_out_rows, row_count):
    train = sports_finance_rows[:row_count]
    classifier = FewShotClassifier(classes=["体育", "财经"]).fit(train.text, train.label)
    assert classifier.predict_table(OUT_OF_SCOPE_TEXTS).unsure.all()
    assert classifier.predict_table(held_out_rows.text).unsure.mean() < 0.35


def test_similar_intents_are_separated_despite_class_imbalance():
    phrase_parts = product(("我", "我们", "客户"), ("想", "要", "怎么", "能不能"), ("", "吗", "。"))
    templates = [f"{subject}{modal}{{}}受益人{suffix}" for subject, modal, suffix in phrase_parts]
    intents = [
        ("添加受益人", ["添加", "增加", "新增"], 70),
        ("修改受益人", ["修改", "变更"], 21),
        ("删除受益人", ["删除", "去掉"], 29),
    ]
    generator = np.random.default_rng(0)
    train, test = [], []
    for label, verbs, train_count in intents:
        texts = generator.permutation([template.format(verb) for template in templates for verb in verbs]).tolist()
        train += [(text, label) for text in texts[:train_count]]
        test += [(text, label) for text in texts[-10:]]
    classifier = FewShotClassifier().fit(*zip(*train, strict=True))
    assert classifier.score(*zip(*test, strict=True)) > 0.9
    assert "修改受益人" in classifier.summary()


def test_catch_all_class_is_predicted_for_texts_outside_the_named_classes(demo_table):
    rows = demo_table[:90]
    predictions = FewShotClassifier(classes=["体育", "其他"]).fit().predict(rows.text)
    is_sports = (rows.label == "体育").to_numpy()
    assert (predictions[is_sports] == "体育").mean() > 0.7
    assert (predictions[~is_sports] == "其他").mean() > 0.9


def test_instruction_shifts_similarity_between_topic_and_emotion():
    texts = ["球队夺冠，太开心了", "球队惨败，太难过了", "股票大涨，太开心了", "股票暴跌，太难过了"]

    def compute_topic_margin(instruction):
        vectors = MultiviewFeaturizer(resolve_settings({"instruction": instruction}))(texts)["sentence"]
        same_topic_similarity = vectors[0] @ vectors[1] + vectors[2] @ vectors[3]
        same_emotion_similarity = vectors[0] @ vectors[2] + vectors[1] @ vectors[3]
        return same_topic_similarity - same_emotion_similarity

    margin_with_topic_instruction = compute_topic_margin("Identify the topic of the text")
    assert margin_with_topic_instruction > compute_topic_margin("Classify the emotion of the text")


def test_zero_shot_classifies_english_topics():
    class_names = ["sports", "finance", "cooking"]
    texts = [
        "The striker scored twice in the final",
        "Shares fell after the bank cut its forecast",
        "Simmer the sauce",
    ]
    assert FewShotClassifier(classes=class_names).fit().predict(texts).tolist() == class_names


def test_zero_shot_classifies_chinese_sentiment():
    classifier = FewShotClassifier(classes=["好评", "差评"]).fit()
    assert classifier.predict(["太好用了，强烈推荐", "质量很差，已经退货"]).tolist() == ["好评", "差评"]


def test_single_labelled_example_does_not_dominate_unlabelled_classes():
    classifier = FewShotClassifier(classes=["体育", "财经", "美食"]).fit(["主队绝杀夺冠"], ["体育"])
    assert classifier.predict(["央行宣布降息，银行股上涨"]).tolist() == ["财经"]


def test_labelling_one_class_at_a_time_keeps_at_least_zero_shot_accuracy(demo_table):
    class_names = sorted(set(demo_table.label))
    pool = demo_table[:90].sort_values("label")
    test = demo_table[90:]

    def score_after_labelling(row_count):
        classifier = FewShotClassifier(classes=class_names).fit(pool.text[:row_count], pool.label[:row_count])
        return classifier.score(test.text, test.label)

    zero_shot_accuracy = score_after_labelling(0)
    accuracies = [score_after_labelling(row_count) for row_count in (15, 16, 45, 76)]
    assert min(accuracies) >= zero_shot_accuracy - 0.012
    assert accuracies[-1] > zero_shot_accuracy


def test_predictions_of_an_overlapping_added_class_are_unsure(demo_table):
    rows = demo_table[demo_table.label.isin(["科技", "汽车"])]
    classifier = FewShotClassifier().fit(rows.text[:16], rows.label[:16]).add_class("电脑")
    added_class_predictions = classifier.predict_table(rows.text[16:]).query("prediction == '电脑'")
    assert len(added_class_predictions) > 0
    assert added_class_predictions.unsure.mean() > 0.7
