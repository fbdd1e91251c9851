import numpy as np
import pytest
import tiny_models
import torch
import transformers
from fits import fit_method
from synthetic_data import CLASS_CHARACTERS, CLASS_NAMES

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.methods.baselines.cloze import Verbalizer
from vpt_pipeline.methods.baselines.lm_bff import generate_templates
from vpt_pipeline.methods.baselines.networks import EncoderInput, MaskedLmNetwork, unpad_sequences

FINE_TUNING_METHODS = ["pet", "p_tuning", "lm_bff", "efl"]
CLASSES = dict.fromkeys(CLASS_NAMES, "")
CLS_ID, SEP_ID, MASK_ID = (tiny_models.VOCABULARY[token] for token in ("[CLS]", "[SEP]", "[MASK]"))
SPECIAL_TOKEN_COUNT = 5
ZERO_SHOT_OVERRIDES = {"k": 0, "template": "这是[MASK][MASK]：{text}"}


def tokenize_text(text):
    return [tiny_models.VOCABULARY[character] for character in text]


def make_examples(examples_per_class, seed):
    rng = np.random.default_rng(seed)
    texts = [
        "".join(rng.choice(list(CLASS_CHARACTERS[name]), rng.integers(6, 12)))
        for name in CLASS_NAMES
        for _ in range(examples_per_class)
    ]
    return texts, np.repeat(np.arange(len(CLASS_NAMES)), examples_per_class)


@pytest.fixture(scope="module")
def fit_baseline(make_settings):
    def fit(method, overrides=(), classes=CLASSES, epochs=2):
        defaults = (
            {f"{method}.epochs": epochs, f"{method}.learning_rate": 0.004} if method in FINE_TUNING_METHODS else {}
        )
        settings = make_settings(defaults | dict(overrides), method=method)
        splits = [make_examples(8, seed=0), make_examples(4, seed=1)] if settings.k else []
        return fit_method(settings, classes, *splits)

    return fit


@pytest.fixture(scope="module", params=["soft_prompt", *FINE_TUNING_METHODS])
def converged_result(request, fit_baseline):
    overrides = {"tuning.steps": 60, "prompt_length": 10, "lm_bff.demonstrations": 1}
    if request.param == "efl":  # from random weights, sentence-pair matching converges more slowly
        overrides |= {"efl.epochs": 120, "efl.learning_rate": 0.002, "template": "[MASK][MASK]{text}"}
    return fit_baseline(request.param, overrides, epochs=40)


@pytest.fixture(scope="module", params=FINE_TUNING_METHODS)
def briefly_trained_result(request, fit_baseline):
    return fit_baseline(request.param)


@pytest.fixture(scope="module")
def demonstration_result(fit_baseline):
    overrides = {"lm_bff.templates": 0, "lm_bff.demonstrations": 9, "lm_bff.draws": 20, "template": "[MASK]：{text}"}
    return fit_baseline("lm_bff", overrides)


@pytest.fixture(scope="module")
def truncating_classifier(tiny_settings):
    classifier = FewShotClassifier("lm_bff", settings=tiny_settings | {"baselines.max_tokens": 3})
    return classifier.fit(["主队绝杀", "冠军", "央行"], ["体育", "体育", "财经"])


@pytest.fixture(scope="module")
def bfloat16_result(fit_baseline):
    return fit_baseline("efl", {"baselines.least_steps": 9, "compute.precision": "bfloat16"}, epochs=0.1)


@pytest.mark.slow
def test_baseline_learns_separable_classes(converged_result):
    texts, targets = make_examples(10, seed=2)
    assert (converged_result.score(texts).argmax(axis=1) == targets).mean() > 0.8


@pytest.mark.slow
def test_head_comes_from_best_validation_step(converged_result):
    best_step = max(converged_result.history, key=lambda metrics: (metrics["val_accuracy"], -metrics["val_loss"]))
    validation = converged_result.data.validation
    logits = torch.tensor(converged_result.head.score(validation.features))
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(validation.targets))
    assert loss.item() == pytest.approx(best_step["val_loss"], abs=1e-4)


@pytest.mark.slow
def test_seed_determines_scores(briefly_trained_result, fit_baseline):
    method = briefly_trained_result.head.settings.method
    texts, _ = make_examples(3, seed=2)
    scores = briefly_trained_result.score(texts)
    np.testing.assert_array_equal(scores, fit_baseline(method).score(texts))
    assert not np.allclose(scores, fit_baseline(method, {"seed": 1}).score(texts))


@pytest.mark.slow
def test_scores_are_independent_of_batch(briefly_trained_result):
    texts, _ = make_examples(3, seed=2)
    unbatched_scores = [briefly_trained_result.score([text])[0] for text in texts]
    np.testing.assert_allclose(briefly_trained_result.score(texts), unbatched_scores, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", FINE_TUNING_METHODS)
@pytest.mark.parametrize("template", ["generic", "{text}。很[MASK]。"])
def test_roberta_in_bfloat16_handles_descriptions_and_overlong_texts(tiny_settings, tiny_checkpoints, method, template):
    overrides = {
        "baselines.encoder": tiny_checkpoints["roberta"],
        "compute.precision": "bfloat16",
        "template": template,
        f"{method}.epochs": 1,
    }
    classifier = FewShotClassifier(method, {"01": "体育", "财经": "央行降准"}, settings=tiny_settings | overrides)
    probabilities = classifier.fit(["主队" * 200, "股市"], ["01", "财经"]).predict_proba(["绝杀" * 300, "", "[MASK]"])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities[0, 0] != probabilities[2, 0]


@pytest.mark.slow
def test_training_runs_minimum_step_count(bfloat16_result):
    assert bfloat16_result.history[-1]["step"] == 9


@pytest.mark.slow
def test_logits_are_not_rounded_to_bfloat16(bfloat16_result):
    tuner = bfloat16_result.head.loaded_tuner
    with tuner.network.use_inference_mode():
        logits = tuner.network.compute_logits(tuner.build_inputs(tokenize_text("主队")))
    assert (logits != logits.bfloat16().float()).any()


@pytest.mark.slow
def test_truncated_texts_are_reported(truncating_classifier):
    report = truncating_classifier.model_.report
    assert (report.cut_at, report.rows_cut) == ("baselines.max_tokens", 1)


def test_verbalizer_matches_hand_calculation():
    log_probabilities = torch.tensor([[[0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1]]]).log()
    disjoint_scores = Verbalizer([[0, 1], [2, 3]], mask_count=2)(log_probabilities)
    assert disjoint_scores.exp().tolist()[0] == pytest.approx([0.1 * 0.3, 0.3 * 0.1])
    # Token 0 is in both names, so the longer name's first mask has weight 1/3 on token 0 and 2/3 on token 2.
    overlapping_scores = Verbalizer([[0], [0, 1, 2]], mask_count=2)(log_probabilities)
    first_mask_factor = (0.1 * 3) ** (1 / 3) * (0.3 * 1.5) ** (2 / 3)
    assert overlapping_scores.exp().tolist()[0] == pytest.approx([0.1 * 0.4, first_mask_factor * 0.3])


def test_fit_rejects_class_names_with_identical_tokens(tiny_settings):
    with pytest.raises(VptError, match="犇, 骉"):
        FewShotClassifier("pet", ["犇", "骉", "体育"], settings=tiny_settings).fit()


@pytest.mark.parametrize("template", ["This is about [MASK]: {text}", "This is about[MASK]: {text}"])
def test_class_names_are_tokenized_in_template_context(fit_baseline, tiny_checkpoints, template):
    overrides = {"k": 0, "baselines.encoder": tiny_checkpoints["byte_pair"], "template": template}
    names = fit_baseline("pet", overrides, {"sports": "", "money": ""}).head.arrays["names"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_checkpoints["byte_pair"])
    assert [tokenizer.convert_ids_to_tokens(ids) for ids in unpad_sequences(names)] == [["Ġsports"], ["Ġmoney"]]


@pytest.mark.parametrize("method", ["pet", "p_tuning", "lm_bff"])
def test_zero_shot_cloze_scores_match_transformers(fit_baseline, tiny_checkpoints, method):
    model = transformers.AutoModelForMaskedLM.from_pretrained(tiny_checkpoints["cloze"]).eval()
    ids = [CLS_ID, *tokenize_text("这是"), MASK_ID, MASK_ID, *tokenize_text("：主队"), SEP_ID]
    log_probabilities = model(torch.tensor([ids])).logits[0, 3:5].log_softmax(-1)
    expected = [log_probabilities[[0, 1], tokenize_text(name)].sum().item() for name in CLASSES]
    np.testing.assert_allclose(fit_baseline(method, ZERO_SHOT_OVERRIDES).score(["主队"])[0], expected, atol=1e-4)


def test_efl_is_initialized_from_next_sentence_head(fit_baseline, tmp_path):
    checkpoint = tiny_models.build_checkpoint("pretraining", tmp_path / "bert")
    result = fit_baseline("efl", ZERO_SHOT_OVERRIDES | {"baselines.encoder": checkpoint}, {"体育": "冠军", "财经": ""})
    model = transformers.BertForNextSentencePrediction.from_pretrained(checkpoint).eval()
    ids = torch.tensor([[CLS_ID, *tokenize_text("这是体育：冠军"), SEP_ID, *tokenize_text("主队"), SEP_ID]])
    logits = model(ids, token_type_ids=torch.tensor([[0] * 9 + [1] * 3])).logits[0].tolist()
    assert result.score(["主队"])[0, 0] == pytest.approx(logits[0] - logits[1], abs=1e-5)


def test_zero_shot_efl_rejects_checkpoint_without_next_sentence_head(fit_baseline):
    with pytest.raises(VptError, match=r"classifier\.(bias|weight)|pooler\.dense"):
        fit_baseline("efl", ZERO_SHOT_OVERRIDES).score(["主队"])


@pytest.mark.slow
def test_p_tuning_updates_prompt_encoder_and_language_model(fit_baseline):
    initial = fit_baseline("p_tuning", epochs=0).head.arrays
    trained = fit_baseline("p_tuning").head.arrays
    for module in ("prompt", "lstm", "mlp", "model.bert.encoder"):
        assert any((trained[key] != initial[key]).any() for key in trained if key.startswith(f"weights.{module}."))


@pytest.mark.slow
def test_demonstrations_cover_each_class_and_exclude_query(demonstration_result):
    token_by_id = {token_id: token for token, token_id in tiny_models.VOCABULARY.items()}
    text = unpad_sequences(demonstration_result.data.train.features["tokens"])[0]
    for sequence in demonstration_result.head.loaded_tuner.build_inputs(text):
        *segments, _ = "".join(map(token_by_id.get, sequence.ids)).split("[SEP]")
        (_, query), *demonstrations = (segment.split("：") for segment in segments)
        assert sorted(name for name, _ in demonstrations) == sorted(CLASS_NAMES)
        for name, demonstration in demonstrations:
            assert set(demonstration) <= set(CLASS_CHARACTERS[name])
            assert demonstration != query


@pytest.mark.slow
def test_demonstrations_are_limited_by_maximum_length(demonstration_result):
    inputs = demonstration_result.head.loaded_tuner.build_inputs(tokenize_text("主") * 104)
    assert {sequence.ids.count(SEP_ID) for sequence in inputs} == {2}


@pytest.mark.slow
def test_singleton_class_has_no_demonstration(truncating_classifier):
    assert truncating_classifier.model_.head.base_head.to_tensors()["shot_classes"].tolist() == [0, 0]


def test_template_generation_selects_highest_probability_token(make_settings, tiny_checkpoints):
    network = MaskedLmNetwork(Checkpoint.find(tiny_checkpoints["cloze"]), make_settings().compute)
    name, text = tokenize_text("体育"), tokenize_text("主队")
    special_ids = list(range(SPECIAL_TOKEN_COUNT))
    ((before, after),) = generate_templates(
        network, [(name, text)], [CLS_ID], [SEP_ID], MASK_ID, excluded_ids=special_ids, beam_width=1
    )
    ids = [CLS_ID, *before, *name, after[0], MASK_ID, *text, SEP_ID]
    with torch.no_grad():
        (log_probabilities,) = network([EncoderInput(ids, [ids.index(MASK_ID)])])
    assert after[1] == SPECIAL_TOKEN_COUNT + log_probabilities[SPECIAL_TOKEN_COUNT:].argmax()


@pytest.mark.slow
def test_template_search_keeps_best_validation_score(fit_baseline):
    result = fit_baseline("lm_bff", {"lm_bff.demonstrations": 0}, epochs=0)
    tuner, data = result.head.loaded_tuner, result.data
    selected_template = tuner.tensors["template"]
    scores = [tuner._evaluate_template(template, data) for template in tuner._generate_candidates(data)]
    assert len(set(scores)) == 4
    assert tuner._evaluate_template(selected_template, data) == max(scores)
