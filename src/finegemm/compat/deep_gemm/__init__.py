"""DeepGEMM's interface, as its versions 2.1 to 2.8 have it on Hopper, over finegemm's operations.

`finegemm run` and `finegemm.compat.install()` give this module the name `deep_gemm`.
"""

# ruff: noqa: F401, F403
from finegemm.base import version as _version
from finegemm.compat.deep_gemm import mega, testing, utils
from finegemm.compat.deep_gemm._dense import (
    bf16_gemm_nn,
    bf16_gemm_nt,
    bf16_gemm_tn,
    bf16_gemm_tt,
    cublaslt_gemm_nn,
    cublaslt_gemm_nt,
    cublaslt_gemm_tn,
    cublaslt_gemm_tt,
    fp8_gemm_nn,
    fp8_gemm_nt,
    fp8_gemm_nt_skip_head_mid,
    fp8_gemm_tn,
    fp8_gemm_tt,
)
from finegemm.compat.deep_gemm._einsum import einsum, fp8_einsum, tf32_hc_prenorm_gemm
from finegemm.compat.deep_gemm._grouped import (
    m_grouped_bf16_gemm_nn_contiguous,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked,
    m_grouped_fp8_gemm_nn_contiguous,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
)
from finegemm.compat.deep_gemm._k_grouped import (
    k_grouped_bf16_gemm_tn_contiguous,
    k_grouped_fp8_gemm_nt_contiguous,
    k_grouped_fp8_gemm_tn_contiguous,
)
from finegemm.compat.deep_gemm._knobs import (
    get_deterministic_algorithms,
    get_num_sms,
    get_pdl,
    get_tc_util,
    set_block_size_multiple_of,
    set_ignore_compile_dims,
    set_num_sms,
    set_pdl,
    set_tc_util,
    use_deterministic_algorithms,
)
from finegemm.compat.deep_gemm._logits import (
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_mqa_logits_metadata,
    get_paged_mqa_logits_metadata,
)
from finegemm.compat.deep_gemm._transform import transform_sf_into_required_layout
from finegemm.compat.deep_gemm.mega import (
    SymmBuffer,
    bf16_mega_moe,
    fp8_fp4_mega_moe,
    get_symm_buffer_for_mega_moe,
    transform_weights_for_mega_moe,
)
from finegemm.compat.deep_gemm.utils.dist import *
from finegemm.compat.deep_gemm.utils.layout import *
from finegemm.compat.deep_gemm.utils.math import *

__version__ = f"2.8.1+finegemm.{_version.__version__}"  # the newest interface that it has

fp8_fp4_gemm_nt, fp8_fp4_gemm_nn, fp8_fp4_gemm_tn, fp8_fp4_gemm_tt = fp8_gemm_nt, fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked
fp8_fp4_mqa_logits, fp8_fp4_paged_mqa_logits = fp8_mqa_logits, fp8_paged_mqa_logits
