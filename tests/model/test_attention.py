import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prisme_hf.model.attention import AttentionInputs, KeyValueMemory

HEADS, SIZE, COLUMNS = 3, 4, 40


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, COLUMNS), min_size=1, max_size=3).filter(any))
def test_each_head_sees_its_own_part_of_its_own_row(tokens_by_row):
    """However few or many tokens a row has, and so whichever product is chosen."""
    torch.manual_seed(0)
    keys, values = torch.randn(2, len(tokens_by_row), COLUMNS, HEADS, SIZE)
    positions = torch.arange(COLUMNS).expand(len(keys), -1)
    rows, columns = (positions >= COLUMNS - torch.tensor(tokens_by_row)[:, None]).nonzero().T
    text = AttentionInputs.of(
        KeyValueMemory(positions, keys.flatten(2), values.flatten(2)), rows, columns
    )
    queries = torch.randn(len(rows), HEADS, SIZE)
    scores = text.dot_keys(queries)
    torch.testing.assert_close(scores, torch.einsum("ths,tchs->thc", queries, keys[rows]))
    weights = scores.softmax(-1)
    fetched = torch.einsum("thc,tchs->ths", weights, values[rows]).flatten(1)
    torch.testing.assert_close(text.fetch(weights, text.values), fetched)
