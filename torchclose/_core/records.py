"""Where the fields of the C++ structs lie, in the rows of tensors that the operators return."""

import torch

from . import library  # noqa: F401 - defines the operator

_column = torch.ops.torchclose._column

# Of a Record in csrc/core/record.h.
WORST_INDEX: int = _column("Record.worst_index")
MISMATCHES: int = _column("Record.mismatches")
NONFINITE_MISMATCHES: int = _column("Record.nonfinite_mismatches")
TOLERANCE_USED: int = _column("Record.tolerance_used")

# Of a Totals in csrc/core/accuracy.h.
SUMS = slice(_column("Totals.maxima"))
MAXIMA = slice(SUMS.stop, None)
