"""Names that need Blackwell in DeepGEMM. They exist because callers look them up."""

from collections.abc import Callable
from typing import Any, NoReturn


def _missing(name: str) -> Callable[..., NoReturn]:
    def function(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} belongs to the mega MoE, which fuses communication with Blackwell's kernels; use finegemm.moe"
        )

    function.__name__ = name
    return function


SymmBuffer = _missing("SymmBuffer")
get_symm_buffer_for_mega_moe = _missing("get_symm_buffer_for_mega_moe")
transform_weights_for_mega_moe = _missing("transform_weights_for_mega_moe")
fp8_fp4_mega_moe = _missing("fp8_fp4_mega_moe")
bf16_mega_moe = _missing("bf16_mega_moe")
