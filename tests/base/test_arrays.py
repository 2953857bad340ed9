"""`arrays.call` for functions with several results, and the way of NumPy arrays to a GPU."""

from collections import namedtuple

import numpy as np
import pytest
import torch

import finegemm as fg
from finegemm.base import arrays

Pair = namedtuple("Pair", ["first", "second"])
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("library", ["numpy", "jax.numpy"])
def test_named_tuples_keep_their_names(library):
    x = pytest.importorskip(library).asarray(RANDOM.normal(size=(5, 3)).astype("complex64") * 1j)
    factors = arrays.call(torch.linalg.qr, {"A": x})
    assert type(factors.Q) is type(factors.R) is type(x)
    assert np.allclose(np.asarray(factors.Q) @ np.asarray(factors.R), x, atol=1e-5)  # JAX would multiply in TF32
    pair = arrays.call(lambda x: Pair(x.mH, x[::2, :2].conj().imag), {"A": x})
    assert np.array_equal(pair.first, x.conj().T)
    assert np.array_equal(pair.second, -x.imag[::2, :2])


def test_results_are_copied_to_outs_only_if_all_fit():
    x, (q, r) = RANDOM.normal(size=(5, 3)), (np.zeros((5, 3), ">f8"), np.zeros((3, 3))[::-1])
    for bad in (q, r[1:]), (q, r.astype("f4")), (q,), q:
        with pytest.raises(ValueError, match="out has the shapes and dtypes"):
            arrays.call(torch.linalg.qr, {"A": x}, bad)
        assert not q.any()
    factors = arrays.call(torch.linalg.qr, {"A": x}, (q, r))
    assert (factors.Q is q, factors.R is r) == (True, True)
    assert np.allclose(q @ r, x)


@pytest.fixture
def moved(monkeypatch):
    """Poses as a GPU beside 16 cores, and lists what is moved to it."""
    shapes = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda x: shapes.append(x.shape) or x.clone())
    return shapes


def large(*tensors):
    return 1e12, 0


@pytest.mark.parametrize(
    ("sides", "settings", "pays"),
    [
        ((4096, 4096, 4096), {}, True),
        ((4096, 4096, 4096), {"backend": "cpu"}, False),
        ((1024, 1024, 1024), {}, False),
        ((16384, 16384, 64), {}, False),
        ((64, 16384, 16384), {}, False),
    ],
)
def test_the_gpu_is_for_work_that_outweighs_its_transfers(moved, sides, settings, pays):
    m, n, k = sides
    tensors = [torch.empty(shape, dtype=torch.float64, device="meta") for shape in ((m, k), (k, n))]
    assert arrays._gpu_pays(tensors, lambda *_: (m * n * k, m * n), settings) == pays


def test_each_matrix_is_moved_once_and_out_comes_back(moved):
    a, out = RANDOM.normal(size=(4, 6)), np.ones((4, 4))

    def accumulate(a, b, out, absent):
        assert (a.data_ptr(), absent) == (b.data_ptr(), None)
        return out.addmm_(a, b)

    assert arrays.call(accumulate, {"a": a, "b": a.T, "out": out, "absent": None}, out, large) is out
    assert moved == [(4, 6), (4, 4)]
    assert np.allclose(out, 1 + a @ a.T)


def test_without_memory_on_the_gpu_the_cpu_does_it(moved, monkeypatch):
    def double(x):
        if x.data_ptr() != a.ctypes.data:
            raise torch.OutOfMemoryError
        return 2 * x

    a = RANDOM.normal(size=5)
    monkeypatch.setattr("finegemm.base.notices._given", set())
    with pytest.warns(fg.SlowPathWarning, match="stays on the CPU"):
        assert np.array_equal(arrays.call(double, {"a": a}, work=large), 2 * a)
    with pytest.raises(torch.OutOfMemoryError):
        arrays.call(double, {"a": a}, work=large, settings={"backend": "triton"})
