import pytest

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.data.examples import Examples
from vpt_pipeline.data.near_duplicates import Boilerplate, find_representative_indices, group_near_duplicates

SENTENCE_TEMPLATES = [
    "{}",
    "Could you {} what I bought last week",
    "{} it, the parcel never arrived",
    "Who do I ask to {} a gift",
    "Please {} everything before Friday",
]
REQUESTS = ["I was charged twice.", "Parcel is still missing.", "Reset my password now.", "The coupon has expired."]
ENGLISH_BODIES = {
    "billing": ["I was charged twice", "Send my invoice", "The coupon failed", "Wrong total on receipt"],
    "delivery": ["Parcel is late", "Box arrived crushed", "Courier never rang", "Use my new address"],
    "account": ["Cannot log in at all", "Reset my password", "Delete this profile", "Email link expired"],
}
CHINESE_BODIES = {
    "账单": ["扣了两次钱", "请开发票", "优惠券用不了", "金额不对"],
    "物流": ["快递还没到", "箱子压坏了", "没人送货", "改一下地址"],
    "账号": ["登录不上去", "忘记密码", "注销用户", "验证码过期"],
}
ENGLISH_SIGNATURES = [
    "{}. Kind regards, Ann Lee. This message is confidential and intended for the named recipient alone.",
    "{}. Sent from the customer portal of Northwind Traders, open every weekday from nine until five.",
    "Dear support team, I am writing through the contact form on your website about this matter: {}",
]
CHINESE_SIGNATURES = [
    "{}。此致敬礼，本邮件含有保密信息，仅限指定的收件人阅读使用。",
    "{}。发自某某商城客户服务中心，工作时间为每天九点至十八点。",
    "尊敬的客服人员您好，我通过网站的留言表单反映下面的问题：{}",
]


def build_keyword_examples(keywords):
    return Examples.from_pairs(
        (template.format(keyword), keyword) for keyword in keywords for template in SENTENCE_TEMPLATES
    )


def build_signed_examples(bodies, signatures, is_signature_per_class):
    return Examples.from_pairs(
        (signatures[(class_index if is_signature_per_class else index) % len(signatures)].format(body), label)
        for class_index, (label, texts) in enumerate(bodies.items())
        for index, body in enumerate(texts)
    )


@pytest.mark.parametrize("keywords", [("refund", "cancel"), ("refund the payment", "cancel the subscription")])
def test_texts_that_contain_a_short_example_are_not_near_duplicates(keywords):
    assert group_near_duplicates(build_keyword_examples(keywords)) == list(range(10))


@pytest.mark.parametrize("is_signature_per_class", [False, True])
@pytest.mark.parametrize("signature_count", [2, 3])
@pytest.mark.parametrize(
    ("bodies", "signatures"),
    [(ENGLISH_BODIES, ENGLISH_SIGNATURES), (CHINESE_BODIES, CHINESE_SIGNATURES)],
    ids=["english", "chinese"],
)
def test_texts_that_share_only_a_signature_are_not_near_duplicates(
    bodies, signatures, signature_count, is_signature_per_class
):
    examples = build_signed_examples(bodies, signatures[:signature_count], is_signature_per_class)
    assert find_representative_indices(examples) == list(range(12))


@pytest.mark.slow
@pytest.mark.parametrize(
    "examples",
    [
        build_keyword_examples(["refund", "cancel"]),
        build_signed_examples(ENGLISH_BODIES, ENGLISH_SIGNATURES, is_signature_per_class=True),
    ],
    ids=["keywords", "signatures"],
)
def test_accuracy_estimate_covers_all_independent_examples(examples):
    classifier = FewShotClassifier(method="tfidf").fit(examples.texts, examples.labels)
    assert classifier.model_.report.estimate.rows == len(examples)


@pytest.mark.parametrize(
    "variants",
    [
        [f"Your order {number} has been shipped today" for number in (10482, 77310, 52966, 98001)],
        [f"Dear {name}, your parcel is waiting at the depot" for name in ("Ann", "Bob", "Chris", "Dana")],
        ["My card was declined at checkout", "Fwd: My card was declined at checkout (see below)"],
        ["主队加时绝杀夺得冠军" + suffix for suffix in ("", "啊", "吧", "了")],
        ["主队加时绝杀夺得冠军" + suffix for suffix in ("", "_新浪新闻_新浪网", "_搜狐体育频道")],
        [ENGLISH_SIGNATURES[0].format(body) for body in ("The app keeps crashing", "The app keeps crashing!! ok")],
    ],
    ids=["numbers", "names", "forwarded", "particles", "sources", "signed"],
)
def test_near_duplicates_share_one_representative(variants):
    signed_examples = build_signed_examples(ENGLISH_BODIES, ENGLISH_SIGNATURES, is_signature_per_class=False)
    groups = group_near_duplicates(
        Examples.from_pairs([*signed_examples.iterate_pairs(), *((text, "billing") for text in variants)])
    )
    assert groups[:12] == list(range(12))
    (representative,) = set(groups[12:])
    assert representative >= 12
    assert groups[representative] == representative


def test_duplicate_with_a_different_label_forms_a_separate_group():
    text = "主队加时绝杀夺得冠军"
    assert group_near_duplicates(Examples([text, text, text + "啊"], ["体育", "娱乐", "体育"])) == [0, 1, 0]


def test_empty_examples_have_no_groups():
    assert group_near_duplicates(Examples()) == []


@pytest.mark.parametrize(
    "template",
    [
        "{}\n\n--\nSent from my telephone",
        "Dear support team,\n{}\nKind regards,\nAnn Lee",
        "{} This message is confidential. Delete it if you are not the recipient.",
        "尊敬的客服人员您好，我反映下面的问题：{}",
    ],
)
def test_boilerplate_is_stripped_from_fitted_and_unseen_texts(template):
    boilerplate = Boilerplate.fit([template.format(body) for body in REQUESTS])
    bodies = [*REQUESTS, "Where is my invoice?"]
    assert [boilerplate.strip(template.format(body)).strip() for body in bodies] == bodies


@pytest.mark.parametrize("template", ["How do I tell the company that {}", "申请退款。{}"])
def test_boilerplate_excludes_partial_and_short_inline_sentences(template):
    texts = [template.format(body) for body in REQUESTS]
    assert list(map(Boilerplate.fit(texts).strip, texts)) == texts


def test_boilerplate_excludes_a_body_that_recurs_with_several_signatures():
    signatures = ["Ann Lee, Northwind Traders", "Sent from my telephone", "Yours faithfully, Bob"]
    texts = [f"{body}\n{signature}" for body in REQUESTS for signature in signatures]
    assert [Boilerplate.fit(texts).strip(text).strip() for text in texts] == [
        body for body in REQUESTS for _ in range(3)
    ]
