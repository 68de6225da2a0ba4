"""Where CUDA's kernels have other dtypes than the CPU's. A test holds this to OpInfo's `dtypesIfCUDA`.

Operators are named without their overloads and in-place forms. The dtype is that of the first argument.
"""

import torch

_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_HALVES = {torch.float16, torch.bfloat16}
_PRODUCTS = "mm bmm addmm addbmm baddbmm mv addmv dot vdot _addmm_activation"
_CONVOLUTIONS = "convolution _convolution"


def _by_operator(*rows: tuple[set[torch.dtype], str]) -> dict[str, set[torch.dtype]]:
    table: dict[str, set[torch.dtype]] = {}
    for dtypes, names in rows:
        for name in names.split():
            table[name] = table.get(name, set()) | dtypes
    return table


REFUSED = _by_operator(
    (_INTEGERS, f"{_PRODUCTS} {_CONVOLUTIONS} avg_pool2d avg_pool3d"),
    (_INTEGERS, "max_pool2d_with_indices max_pool3d_with_indices"),
    ({torch.uint8}, "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"),
    ({*_INTEGERS, torch.bool}, "native_dropout_backward"),
    (_HALVES, "igamma igammac angle histc"),
    ({torch.float32, torch.float64}, "histogram _histogramdd_bin_edges _histogramdd_from_bin_cts"),
)

# These are computed in a wider dtype and rounded once.
WIDENED = _by_operator(
    # Without the instructions for them, the CPU's kernels are some fifty times slower than in float32.
    (_HALVES, f"{_PRODUCTS} {_CONVOLUTIONS} convolution_backward"),
    # The CPU has no kernel for the rest.
    (_HALVES, "avg_pool3d avg_pool3d_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward"),
    (_HALVES, "_upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward multi_margin_loss"),
    (_HALVES, "multi_margin_loss_backward multilabel_margin_loss_forward multilabel_margin_loss_backward"),
    ({torch.float16}, "rrelu_with_noise round polygamma _fft_r2c"),
    ({torch.complex32}, "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp log sqrt rsqrt"),
    ({torch.complex32}, "div pow lerp angle logaddexp sigmoid trace prod sum _fft_c2c _fft_c2r"),
    ({torch.bool}, "abs trace"),
    (_INTEGERS, "histc"),
)
