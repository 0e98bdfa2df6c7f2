"""What this CPU computes natively."""

import torch

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def cpu_has_bf16() -> bool:
    """Whether torch multiplies bf16 matrices by AVX-512 BF16, or by AMX, which comes with it."""
    onednn = torch.backends.mkldnn
    return bool(onednn.is_available() and onednn.enabled and torch.cpu._is_avx512_bf16_supported())
