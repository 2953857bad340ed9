"""One process makes many random calls with warm caches. `--random-calls 100000` takes minutes."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from caches import cold_caches
from calls import MAKERS, bytes_of, case_of, moved
from recording import recording
from support import BF16, assert_right, is_interpreted, operand

import finegemm as fg
from finegemm.base import options

pytestmark = pytest.mark.kernels

REPEATS = 4  # of each case, at other addresses
WEIGHTS = {
    "matmul": 8,
    "quantize": 2,
    "grouped_mm": 3,
    "moe": 2,
    "weights_matmul": 6,
    "weights_grouped_mm": 2,
    "moe_with_options": 2,
    "drop_in_dense": 2,
    "high_precision": 0.5,
    "linalg": 0.25,
}
SETTINGS = [{}] * 5 + [{"batch_invariant": True}, {"num_sms": 6}, {"overlap": False}]


class Subclass(torch.Tensor):
    """It has memory of its own, so it is as good as a plain one."""


def _disguised(x, chance):
    if chance.random() < 0.05:
        return x.as_subclass(Subclass)
    return torch.nn.Parameter(x, requires_grad=False) if chance.random() < 0.05 else x


def _placed(case, chance):
    """Its tensors at new addresses. Most keep their alignment, so that they find a plan of an earlier call."""
    shifts = chance.choice([[0], [0, 16, 256], [0, 0, 0, 1, 2, 4, 8]])
    return [_disguised(moved(x, chance.choice(shifts)), chance) for x in case.tensors]


def _cases(count, chance, device, names=tuple(MAKERS)):
    """Each operation at least once. The forms are so few that most come again."""
    for i in range(count):
        name = names[i] if i < len(names) else chance.choices(names, [WEIGHTS.get(name, 1) for name in names])[0]
        form = chance.randrange(1 + count * round(4 * WEIGHTS.get(name, 1)) // 1000)
        yield f"case {i}: {name}, form {form}", case_of(name, form, device), chance.choice(SETTINGS)


def _on_a_stream(call, stream):
    with torch.cuda.stream(stream):
        results = call()
    stream.synchronize()
    return results


def _from_a_graph(call, tensors, stream):
    """Captured while the tensors hold other values."""
    graph, values = torch.cuda.CUDAGraph(), [bytes_of(x).clone() for x in tensors]
    for x in tensors:
        bytes_of(x).zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        results = call()
        graph.capture_end()
    for x, own in zip(tensors, values, strict=True):
        bytes_of(x).copy_(own)
    graph.replay()
    return [result.clone() for result in results]


def test_random_calls(device, request):
    chance, base = random.Random(request.config.getoption("random_seed")), options.current()._asdict()
    torch.manual_seed(chance.getrandbits(32))
    streams = [torch.cuda.Stream() for _ in range(REPEATS)] if device.type == "cuda" else None
    count = request.config.getoption("random_calls") or (
        1200 if base["backend"] in ("hopper", "cpu") else REPEATS * len(MAKERS)
    )

    with ThreadPoolExecutor(REPEATS) as pool:
        for done, (title, case, settings) in enumerate(_cases(count // REPEATS, chance, device)):
            if done % 1000 == 0:  # with -s, this tells a long run from a hung one
                print(f"{done * REPEATS} of {count} calls were right", flush=True)
            places = [_placed(case, chance) for _ in range(REPEATS)]
            way = chance.choices(["plain", "inference", "threads", "streams", "graph"], [70, 10, 8, 9, 3])[0]

            def call(i, case=case, settings=settings, places=places, way=way):
                def once():
                    with fg.settings(**base | settings), torch.inference_mode(way == "inference" and not case.waits):
                        return case.on(*places[i])

                if streams and way in ("threads", "streams"):
                    return _on_a_stream(once, streams[i])
                is_graphed = streams and way == "graph" and not case.waits
                return _from_a_graph(once, places[i], streams[i]) if is_graphed else once()

            if streams:
                torch.cuda.synchronize()
            try:
                for results in list((pool.map if way == "threads" else map)(call, range(REPEATS))):
                    case.check([result.as_subclass(torch.Tensor) for result in results])
            except Exception as error:
                raise AssertionError(f"{title}, {way}, {settings}") from error
            for x in (x for tensors in places for x in tensors):  # a later call that still reads them gets NaN
                bytes_of(x).fill_(255)


def test_a_cached_call_launches_exactly_what_a_fresh_one_would(request):
    """On the Hopper back end, with a stand-in for the driver. It cannot follow autograd, or give the host values."""
    chance, cpu = random.Random(request.config.getoption("random_seed")), torch.device("cpu")
    names, launches = [name for name in MAKERS if name not in ("high_precision", "linalg", "training")], 0
    with cold_caches(), recording() as driver:
        for title, case, settings in _cases(
            (request.config.getoption("random_calls") or 1200) // REPEATS, chance, cpu, names
        ):
            for _ in range(REPEATS):
                tensors, driver.sms = _placed(case, chance), chance.choice([132, 132, 132, 16])
                with fg.settings(backend="hopper", **settings):
                    cached, fresh = driver.cached_and_fresh(lambda: case.on(*tensors))  # noqa: B023
                assert cached == fresh, title
                launches += len(cached)
    assert launches > 1000


def _two_slices(device):
    xq = fg.quantize(operand((2052, 1024), BF16, device))
    return [xq[:1025], xq[1025:2050]], operand((128 if is_interpreted(device) else 4096, 1024), (128, 128), device).mT


def test_two_slices_of_one_quantized(device):
    """Their plans' keys differ only in where the scales start."""
    slices, w = _two_slices(device)
    for rows in slices:
        assert_right(fg.matmul(rows, w)[-9:], rows[-9:], w)


@pytest.mark.parametrize("is_mended", [True, False])
def test_the_recording_notices_a_plan_that_serves_other_tensors(monkeypatch, is_mended):
    if not is_mended:
        monkeypatch.setattr("finegemm.base.torch_private.guard", lambda tensors: lambda *others: True)
    x = operand((256, 256), BF16, torch.device("cpu"))
    with cold_caches(), recording() as driver, fg.settings(backend="hopper"):
        fg.matmul(x, x)
        cached, fresh = driver.cached_and_fresh(lambda: fg.matmul(x, x.mT))
    assert (cached == fresh) == is_mended
