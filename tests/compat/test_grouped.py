"""DeepGEMM's grouped products, against the reference."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    FP8,
    FP32,
    as_passed,
    assert_right,
    assert_surroundings_untouched,
    blank,
    is_interpreted,
    operands,
    padded_groups,
    poison_rows,
    replayed,
    zero_rows,
)

import finegemm as fg
from finegemm.compat import deep_gemm as dg

pytestmark = pytest.mark.kernels

GROUPED = {
    "kind": st.sampled_from(["fp8", "bf16"]),
    "layout": st.sampled_from(["nt", "nn"]),
    "alignment": st.sampled_from([128, 64, 24]),
}


@given(runs=st.lists(st.tuples(st.integers(-1, 3), st.floats(0.01, 1)), max_size=6), cut=st.integers(0, 20), **GROUPED)
def test_contiguous_runs_in_any_order(device, runs, cut, kind, layout, alignment):
    dg.set_mk_alignment_for_contiguous_layout(alignment)
    groups = [group if row < share * alignment else -1 for group, share in runs for row in range(alignment)]
    groups = torch.tensor(groups[: max(len(groups) - cut, 0)], dtype=torch.int32, device=device)
    a, b = operands(kind, len(groups), 72, 128, device, (), (4,))
    for is_zeroed in True, False:
        zero_rows(a, groups < 0) if is_zeroed else poison_rows(a, groups < 0)
        d = blank((len(groups), 72), BF16, device)
        getattr(dg, f"m_grouped_{kind}_gemm_{layout}_contiguous")(*as_passed(a, b, layout), d, groups)
        for g in range(4):
            rows = (groups == g).nonzero()[:, 0]
            assert_right(d[rows], fg.ops.moe.rows_of(a, rows), b[g])
        assert not is_zeroed or (d[groups < 0] == 0).all()


def assert_padding_becomes_zero(
    device, use_psum_layout, kind, sizes, alignment, layout, num_sms, columns, spare_rows=0
):
    dg.set_mk_alignment_for_contiguous_layout(alignment)
    labels, ends = padded_groups(sizes, alignment)
    labels = torch.tensor(labels + [-1] * spare_rows * (not use_psum_layout), dtype=torch.int32, device=device)
    a, b = operands(kind, len(labels), columns, 128, device, (), (len(sizes),))
    zero_rows(a, labels < 0)
    d = blank((len(labels), columns), BF16, device, layout)
    function = getattr(dg, f"m_grouped_{kind}_gemm_nt_contiguous")
    groups = labels.new_tensor(ends) if use_psum_layout else labels
    with fg.settings(num_sms=num_sms):
        function(*as_passed(a, b), d, groups, use_psum_layout=use_psum_layout)
    for g, (size, end) in enumerate(zip(sizes, ends, strict=True)):
        assert_right(d[end - size : end], a[end - size : end], b[g])
    assert (d[labels < 0] == 0).all()
    assert_surroundings_untouched(d)


@pytest.mark.memcheck
@pytest.mark.parametrize("use_psum_layout", [False, True])
@pytest.mark.parametrize(
    ("kind", "sizes", "alignment", "layout", "num_sms"),
    [
        ("fp8", [1, 0, 128, 65, 17, 200], 128, "padded rows", 0),
        ("fp8", [1, 0, 128, 65, 17, 200], 128, "odd start", 1),
        ("fp8", [300, 129, 260], 128, "padded rows", 2),
        *(("fp8", [1, 140, 65, 17], 128, "padded rows", num_sms) for num_sms in (2, 8, 12, 14)),
        ("bf16", [300, 129, 260], 128, "padded rows", 0),
        ("bf16", [5, 390], 384, "padded rows", 0),
    ],
)
def test_padding_rows_become_zero(device, use_psum_layout, kind, sizes, alignment, layout, num_sms):
    """A NaN that stayed there would reach a later weight gradient."""
    assert_padding_becomes_zero(device, use_psum_layout, kind, sizes, alignment, layout, num_sms, 520, spare_rows=150)


@pytest.mark.parametrize("columns", [520, 1024, 1160])
@pytest.mark.parametrize("use_psum_layout", [False, True])
def test_every_tail_clears_its_padding(hopper, use_psum_layout, columns):
    """Also with so few columns of tiles that the scheduler has more lanes than a swizzle group has tiles."""
    sizes = [1, 140, 65, 17, 128, 100]
    for num_sms in range(2, 48, 2):
        assert_padding_becomes_zero(hopper, use_psum_layout, "fp8", sizes, 128, "padded rows", num_sms, columns)


@given(sizes=st.lists(st.integers(0, 150), min_size=1, max_size=5), **GROUPED)
def test_prefix_sums(device, sizes, kind, layout, alignment):
    dg.set_mk_alignment_for_contiguous_layout(alignment)
    starts = [sum(dg.align(size, alignment) for size in sizes[:g]) for g in range(len(sizes) + 1)]
    ends = [start + size for start, size in zip(starts, sizes, strict=False)]
    a, b = operands(kind, starts[-1] + 9, 72, 128, device, (), (len(sizes),))
    for end, following in zip(ends, starts[1:], strict=True):
        zero_rows(a, slice(end, following))
    d, function = blank((a.shape[0], 72), BF16, device), getattr(dg, f"m_grouped_{kind}_gemm_{layout}_contiguous")
    function(*as_passed(a, b, layout), d, torch.tensor(ends, dtype=torch.int32, device=device), use_psum_layout=True)
    for g in range(len(sizes)):
        assert_right(d[starts[g] : ends[g]], a[starts[g] : ends[g]], b[g])
        assert (d[ends[g] : starts[g + 1]] == 0).all()
    assert d[starts[-1] :].isnan().all()


@pytest.mark.memcheck
@pytest.mark.parametrize(("alignment", "dtype"), [(128, torch.int32), (16, torch.int64)], ids=str)
def test_many_runs_that_change_under_a_graph(device, alignment, dtype):
    """More runs than a warp has lanes, long and short stretches of one group, and labels of no group."""
    dg.set_mk_alignment_for_contiguous_layout(alignment)
    chance, rows = random.Random(0), (12 if is_interpreted(device) else 150) * alignment - 5
    (a, b), d = operands("fp8", rows, 264, 128, device, (), (4,)), blank((rows, 264), BF16, device)
    labels = torch.zeros(rows, dtype=dtype, device=device)
    run = replayed(lambda: dg.m_grouped_fp8_gemm_nt_contiguous(*as_passed(a, b), d, labels), device)
    for lengths in (1, 2, 3), (1, 31, 32, 33, 70):
        values = []
        while len(values) < rows:
            size = chance.choice(lengths) * alignment - chance.randrange(alignment)
            values += [chance.choice([0, 1, 2, 3, -1, 4, -7, 2**30])] * size + [-1] * (-size % alignment)
        labels.copy_(torch.tensor(values[:rows]))
        d.fill_(torch.nan)
        run()
        for g in range(4):
            own = (labels == g).nonzero()[:, 0]
            assert_right(d[own], fg.ops.moe.rows_of(a, own), b[g])
        first = labels[::alignment].repeat_interleave(alignment)[:rows]
        assert (d[(first < 0) | (first > 3)] == 0).all()
        assert not d.isnan().any()
        assert_surroundings_untouched(d)


@pytest.mark.parametrize(
    "name",
    [
        "m_grouped_fp8_gemm_nt_masked",
        "m_grouped_fp8_fp4_gemm_nt_masked",
        "fp8_m_grouped_gemm_nt_masked",
        "m_grouped_bf16_gemm_nt_masked",
        "bf16_m_grouped_gemm_nt_masked",
    ],
)
def test_masked(device, name):
    a, b = operands("fp8" if "fp8" in name else "bf16", 33, 72, 128, device, (3,), (3,))
    d, counts = blank((3, 33, 72), BF16, device), [33, 0, 5]
    getattr(dg, name)(*as_passed(a, b), d, masked_m=torch.tensor(counts, device=device).int(), expected_m=9999)
    for g, count in enumerate(counts):
        assert_right(d[g, :count], a[g, :count], b[g])
        assert d[g, count:].isnan().all()


def k_groups(name, sizes, m, n, device):
    """Each group's operands, and all of them as that function takes them."""
    pairs = [operands("wgrad" if "fp8" in name else "bf16", m, n, size, device) for size in sizes]

    def joined(parts):
        if "bf16" in name:
            return torch.cat(parts, 1).mT.contiguous()
        data, scales = [x.data.view(torch.uint8) for x in parts], torch.cat([x.scales for x in parts], 1)
        if name.endswith("nt"):
            return torch.cat([x.flatten() for x in data]).view(FP8), scales
        return torch.cat(data, 1).mT.contiguous().view(FP8), scales.mT.contiguous()

    return pairs, joined([a for a, _ in pairs]), joined([b.mT for _, b in pairs])


K_GROUPED = pytest.mark.parametrize("name", ["fp8_gemm_nt", "fp8_gemm_tn", "bf16_gemm_tn"])


@K_GROUPED
@pytest.mark.parametrize("c_is", ["none", "d", "other"])
@pytest.mark.parametrize("sizes", [[256, 0, 128], [0, 0, 0]], ids=str)
def test_k_grouped(device, name, c_is, sizes):
    pairs, a, b = k_groups(name, sizes, 72, 136, device)
    old = torch.randn(3, 72, 136, device=device)
    d = old.clone() if c_is == "d" else blank(old.shape, FP32, device)
    c, on_device = {"none": None, "d": d, "other": old}[c_is], torch.tensor(sizes, device=device).int()
    named = {"ks": sizes, "ks_tensor": on_device} if c_is == "d" else {"ks_cpu": sizes, "grouped_layout": on_device}
    getattr(dg, f"k_grouped_{name}_contiguous")(a, b, d, c=c, **named)
    for g, pair in enumerate(pairs):
        assert_right(d[g], *pair, None if c is None else old[g])


@K_GROUPED
@pytest.mark.memcheck
@pytest.mark.parametrize(("m", "n", "num_sms"), [(300, 264, 0), (8, 136, 2), (128, 64, 1)])
def test_k_groups_follow_the_sizes_on_the_device(device, name, m, n, num_sms):
    """A block meets more groups than it has room for maps, and every replay has other sizes."""
    sizes, function = [128, 0, 384, 128, 256] * 8, getattr(dg, f"k_grouped_{name}_contiguous")
    _, a, b = k_groups(name, sizes, m, n, device)
    d, on_device = blank((40, m, n), FP32, device), torch.tensor(sizes, device=device).int()
    with fg.settings(num_sms=num_sms):
        run = replayed(lambda: function(a, b, d, sizes, on_device), device)
    for seed in range(2):
        shuffled = random.Random(seed).sample(sizes, 40)
        pairs, *joined = k_groups(name, shuffled, m, n, device)
        for old, new in zip((a, b), joined, strict=True):
            old.copy_(new) if "bf16" in name else [x.copy_(y) for x, y in zip(old, new, strict=True)]
        on_device.copy_(torch.tensor(shuffled))
        run()
        for g, pair in enumerate(pairs):
            assert_right(d[g], *pair)
    on_device.copy_(torch.tensor([5, -9, 2**31 - 1, 2**31 - 1] * 10))
    run()
    assert (d[3:] == 0).all()
    assert_surroundings_untouched(d)


def test_grouped_refusals(device):
    a, b = as_passed(*operands("fp8", 128, 8, 128, device, (), (2,)))
    d, two = torch.ones(128, 8, dtype=BF16, device=device), torch.ones(2, dtype=torch.int32, device=device)
    rows, contiguous = two.repeat(64), dg.m_grouped_fp8_gemm_nt_contiguous
    for call, message in (
        (lambda: contiguous(a, b, d, two), "one for each row"),
        (lambda: contiguous(a, b, d, rows, use_psum_layout=True), "one for each group"),
        (lambda: contiguous(a, b, d, rows, expected_m_for_psum_layout=5), "use_psum_layout is False"),
        (lambda: contiguous(a, b, d[:, :4], rows), "out has shape"),
        (lambda: contiguous(a, b, d, rows, m_indices=rows), "exactly one"),
        (lambda: dg.fp8_m_grouped_gemm_nt_masked(a, b, d, two, 1, enable_overlap=True, signal=two), "enable_overlap"),
        (lambda: dg.k_grouped_fp8_gemm_nt_contiguous(a, b, d.view(2, 64, 8), [100, 28], two), "multiples of 128"),
        (lambda: dg.einsum("ab,bc->ac", d, d, d), "expr is"),
        (lambda: dg.fp8_fp4_mega_moe(), "finegemm.moe"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
    assert (d == 1).all()
