import pytest

from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.data import normalization
from vpt_pipeline.data.normalization import strip_markup
from vpt_pipeline.encoders.featurizer import Featurizer

STYLED_HTML = f"<style>{'p {margin: 0}' * 20}</style><p>退款申請</p>"


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("<p>re<b>fund</b>\n me</p><p>now</p>", "refund me\nnow"),
        ("退款<br>太慢<BR/>了", "退款\n太慢\n了"),
        ('<span style="color:red">a &lt; b &amp;&nbsp;c', "a < b & c"),
        ("<font color=red>late", "late"),
        ("<p>no end tag", "no end tag"),
        ("<style>p {color: red}</style><script>if (a<b) f('</p>')</script><!-- note -->text", "text"),
        ("<html><head><title>Mail</title><meta charset=utf-8></head><body>text</body></html>", "text"),
        ("<table><tr><td>order</td><td>17</td></tr></table>", "order\n17"),
        ("<div><体育> <3</div>", "<体育> <3"),
        ('<p>text</p><img src="data:trunc', "text"),
        pytest.param(f"<p>&#{'9' * 5000};</p>", "\ufffd", id="overlong reference"),
        ("AT&amp;T &#39;&#x4e2d;&quot;", "AT&T '中\""),
    ],
)
def test_html_is_reduced_to_its_visible_text(html, expected):
    assert strip_markup(html) == expected


@pytest.mark.parametrize(
    "text",
    [
        "a < b and c > d",
        "a <b and c> d",
        "<3",
        "R&D; Q&A",
        "<体育>",
        "List<String>  Map<Table, Option>",
        "How do I center a <div>?",
        "Ann <a@example.com>",
        "?page=1&copy=2&notes;",
    ],
)
def test_plain_text_is_unchanged(text):
    assert strip_markup(text) == text


def test_only_a_prefix_of_a_long_document_is_parsed(monkeypatch):
    monkeypatch.setattr(normalization, "MAX_HTML_CHARACTERS", 80)
    assert strip_markup("<p>a</p>" * 1000).split() == ["a"] * 10


@pytest.mark.parametrize(
    ("is_enabled", "expected_text", "expected_truncated_count"),
    [(True, "退款申请", 0), (False, STYLED_HTML[:100].strip(), 1)],
    ids=["enabled", "disabled"],
)
def test_markup_is_stripped_before_truncation(is_enabled, expected_text, expected_truncated_count):
    featurizer = Featurizer(resolve_settings({"text.max_characters": 100, "text.strip_markup": is_enabled}))
    assert featurizer.preprocess_text(STYLED_HTML) == expected_text
    assert featurizer.count_truncated_texts([STYLED_HTML]) == expected_truncated_count
