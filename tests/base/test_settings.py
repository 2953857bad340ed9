from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import finegemm as fg
from finegemm.base import options
from finegemm.base.options import Settings


@pytest.fixture
def environment(monkeypatch):
    options._from_environment.cache_clear()
    yield monkeypatch.setenv
    options._from_environment.cache_clear()


def kernel(**settings):
    x = torch.ones(2, 2, dtype=torch.bfloat16)
    with fg.monitor() as report:
        fg.matmul(x, x, **settings)
    return report.rows[0].kernel


def test_an_argument_beats_a_context_which_beats_the_environment(environment):
    environment("FINEGEMM_BATCH_INVARIANT", "True")
    environment("FINEGEMM_NUM_SMS", " 12 ")
    assert kernel() == "bmm_in_order"
    with fg.settings(batch_invariant=False):
        assert kernel() == kernel(batch_invariant=None) in ("bmm", "torch.mm")
        assert kernel(batch_invariant=True) == "bmm_in_order"
        with fg.settings(overlap=False) as inner:
            assert inner == Settings("auto", False, 12, False)
    assert kernel() == "bmm_in_order"


def test_a_context_belongs_to_its_thread_and_ends_with_an_exception():
    with pytest.raises(ZeroDivisionError), fg.settings(num_sms=3), ThreadPoolExecutor(1) as pool:
        _ = 1 / pool.submit(options.current).result().num_sms
    assert options.current() == Settings()


@pytest.mark.parametrize(
    ("name", "text"), [("BACKEND", "cuda"), ("OVERLAP", "maybe"), ("NUM_SMS", "-2"), ("NUM_SMS", "all")]
)
def test_a_bad_variable_is_named(environment, name, text):
    environment(f"FINEGEMM_{name}", text)
    with pytest.raises(ValueError, match=f"FINEGEMM_{name} is '{text}'; expected"):
        kernel()


@pytest.mark.parametrize("changes", [{"overlap": "0"}, {"num_sms": 2.5}, {"num_sms": True}, {"speed": 11}])
def test_a_bad_setting_is_named(changes):
    with pytest.raises(TypeError, match=next(iter(changes))), fg.settings(**changes):
        pass
