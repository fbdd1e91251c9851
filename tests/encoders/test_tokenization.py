from hypothesis import given
from hypothesis import strategies as st

from vpt_pipeline.encoders.tokenization import TokenTemplate


@given(st.lists(st.integers(5, 9), max_size=50), st.integers(3, 12))
def test_windows_keep_every_token_and_fit_in_max_length(token_ids, max_length):
    template = TokenTemplate([1], [2], 0, max_length, lowercase=False)
    windows = template.split_windows(token_ids)
    assert [token_id for window in windows for token_id in window] == token_ids
    ids, _ = template.build_batch(windows)
    assert ids.shape[1] <= max_length
