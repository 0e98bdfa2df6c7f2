"""What this CPU computes natively."""

import torch
from llvmlite import binding

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
IS_BOUND_BY_LOADS = HAS_AVX512 and not binding.get_host_cpu_features().get("sse4a")
"""Intel's cores multiply two such vectors a cycle, but load about one. Only AMD's have SSE4a."""


def cpu_has_bf16() -> bool:
    """Whether torch multiplies bf16 matrices by AVX-512 BF16, or by AMX, which comes with it."""
    onednn = torch.backends.mkldnn
    return bool(onednn.is_available() and onednn.enabled and torch.cpu._is_avx512_bf16_supported())
