import pytest
import tiny_models


@pytest.fixture(scope="module", params=["sentence", "xlm_roberta"])
def instructed_checkpoint(request, tmp_path_factory):
    """The path of a tiny BERT or XLM-RoBERTa whose name selects the instruction template."""
    return tiny_models.build_checkpoint(request.param, tmp_path_factory.mktemp("models") / "tiny-e5-instruct")
