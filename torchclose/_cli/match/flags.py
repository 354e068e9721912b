"""What the command line says of how to compare."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Flags:
    """The options that decide a pair's verdict. A tolerance of None means the pair's default."""

    rtol: float | None
    atol: float | None
    equal_nan: bool
    symmetric: bool
    check_dtype: bool
    dequantize: bool
    by_content: bool
    device: torch.device
    rows: int | None = None  # how many tensors the report shows, if not all
    diagnoses: bool = True  # which takes far longer than the comparison
