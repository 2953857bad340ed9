"""A Layout's views, against torch's."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from finegemm.base.layout import ALIGNMENT, layout_of

SHAPES = st.lists(st.integers(1, 4), min_size=2, max_size=5)


@st.composite
def tensors(draw):
    """Distinct values, in any order of the axes and with gaps."""
    shape = draw(SHAPES)
    whole = torch.arange(torch.Size(shape).numel(), dtype=torch.int16).view(shape)
    x = whole.permute(draw(st.permutations(range(len(shape)))))
    return x[tuple(slice(draw(st.integers(0, size - 1)), None, draw(st.sampled_from([1, 1, 2]))) for size in x.shape)]


def assert_describes(layout, x, expected):
    found = layout.tensor([x])
    assert torch.equal(found, expected)
    assert layout.misalignment == found.data_ptr() % ALIGNMENT


@given(tensors(), st.integers(0, 3), st.integers(1, 4))
def test_views_are_torchs(x, start, length):
    layout, start = layout_of(x), start % x.shape[-2]
    assert_describes(layout.mT, x, x.mT)
    assert_describes(layout.narrow(-2, start, start + length), x, x[..., start : start + length, :])
    assert_describes(layout.select(len(x) - 1), x, x[-1])
    assert_describes(layout.unsqueeze(-2), x, x.unsqueeze(-2))
    batch = (2, *(3 if size == 1 else size for size in x.shape[:-2]))
    assert_describes(layout.expand(batch), x, x.expand(*batch, -1, -1))
    assert (layout.expand(batch).bytes, layout.is_contiguous) == (x.nbytes, x.is_contiguous())


@given(tensors(), st.integers(1, 4))
def test_it_folds_exactly_where_torch_needs_no_copy(x, row_axes):
    row_axes = min(row_axes, x.ndim - 1)
    expected = x.reshape(x.shape[: -1 - row_axes].numel(), -1, x.shape[-1])
    folded = layout_of(x).folded(row_axes)
    assert (folded is not None) == (expected.untyped_storage().data_ptr() == x.untyped_storage().data_ptr())
    if folded:
        assert_describes(folded, x, expected)
