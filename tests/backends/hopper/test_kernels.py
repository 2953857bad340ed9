"""Every kernel of the Hopper back end: compiled anywhere, and run on a small case where there is a GPU."""

import re

import pytest
import torch
from launching import assert_right_in_every_kind_of_launch, configs_of, launcher_of
from support import (
    BF16,
    assert_right,
    laid_out,
    operands,
    product_of,
)

from finegemm.backends.hopper import catalogue
from finegemm.backends.hopper.gemm import variants
from finegemm.backends.hopper.gemm.planning import families
from finegemm.jit import compiler

WIDENING = families.widening_variants()


def faults(compiled):
    found = re.findall(r"C75\d\d|\b[1-9]\d* bytes (?:spill|stack)|warning", compiled.log)
    # A read-only load may move above the wait for the previous kernel, and atomic sums of floats have no fixed order.
    return found + re.findall(r"ld\.global\.nc|\b(?:atom|red)\.\S*f(?:16|32|64)", compiled.ptx)


def assert_compiles_well(program):
    compiled = compiler.compile_program(program)
    assert "0 bytes spill stores" in compiled.log
    assert not faults(compiled), compiled.log


@pytest.mark.slow
@pytest.mark.parametrize("program", catalogue.every_program(formats=()), ids=lambda program: program.name)
def test_compiles_without_a_spill_or_a_serialised_wgmma(program):
    assert_compiles_well(program)


@pytest.mark.slow
@pytest.mark.rotating(every=5)
@pytest.mark.parametrize("variant", [*WIDENING, *families.with_prologues(WIDENING)], ids=lambda variant: variant.name)
def test_a_widening_variant_compiles_likewise(variant):
    assert_compiles_well(variants.program(variant))


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("wgmma_wait<0>();", "", "C75"),
        ("CTAS_PER_SM) void", "2) void", "spill|C75"),
        ("epilogue.close(total);", "if (__ldg((int*)p.out.bias.data)) epilogue.close(total);", r"ld\.global\.nc"),
        ("epilogue.close(total);", "atomicAdd((float*)p.out.bias.data, total[0]);", "atom|red"),
    ],
)
def test_a_faulty_kernel_is_noticed(old, new, fault):
    program = next(program for program in catalogue.every_program() if program.name == "gemm_fp8_64x128_to_bf16x2")
    headers = tuple((name, text.replace(old, new)) for name, text in program.headers)
    broken = program._replace(source=program.source.replace(old, new), headers=headers)
    assert re.search(fault, " ".join(faults(compiler.compile_program(broken))))


def case_for(variant, gpu):
    """Ragged on every side, with an odd count of tiles."""
    rows, columns = 2 * variant.block_m + 21, variant.block_n - 3 if variant.swapped else 2 * variant.block_n + 24
    m, n = (columns, rows + 3) if variant.swapped else (rows, columns)
    kind = "wgrad" if variant.column_scales and not variant.swapped else variant.format.name
    a, b = operands(kind, m, n, 2100, gpu)
    a_k_major, b_k_major = (
        (variant.b_k_major, variant.a_k_major) if variant.swapped else (variant.a_k_major, variant.b_k_major)
    )
    a, b = (
        laid_out(a, "padded rows" if a_k_major else "padded columns"),
        laid_out(b, "padded columns" if b_k_major else "padded rows"),
    )
    if variant.scaled:  # as quantize lays them out
        a = type(a)(a.data, laid_out(a.scales, "padded columns"), a.block)
    return a, b, torch.randn(n, device=gpu), variant.tma_dtype or torch.float32


@pytest.mark.parametrize("variant", families.dense_variants(), ids=lambda variant: variant.name)
@pytest.mark.memcheck
def test_runs_in_every_kind_of_launch(hopper, variant):
    a, b, bias, dtype = case_for(variant, hopper)
    assert_right_in_every_kind_of_launch(variant, a, b, bias, dtype, accumulate=dtype == torch.float32)


@pytest.mark.parametrize(
    "name", ["128x112_sums", "128x128_sums", "64x64_sums", "128x128_to_bf16x2", "128x256_to_bf16x2"]
)
def test_stages_are_not_refilled_too_early_under_heavy_stores(hopper, name):
    """While one warpgroup's stores clog the way to shared memory, the other's loads of the scales can lag."""
    variant = next(variant for variant in families.dense_variants() if variant.name == f"gemm_fp8_{name}")
    a, b = operands("fp8", 1822, 16000, 2944, hopper)
    a = type(a)(a.data, laid_out(a.scales, "padded columns"), a.block)
    out = torch.empty(1822, 16000, dtype=BF16, device=hopper)
    for run in map(launcher_of, configs_of(variant, product_of(a, b, out))):
        run(a, b, out)
        assert_right(out, a, b)
        first, differences = out.clone(), 0
        for _ in range(200):
            run(a, b, out)
            differences += (out != first).any()
        assert differences == 0
