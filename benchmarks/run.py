"""Prints the CPU tables of the docs. Arguments choose among them."""

import sys

import accuracy
import diagnosis
import gradient
import helpers
import kernel
import operators
import programs
import variants

from torchclose._cli.info import info_lines

TABLES = {
    table.__name__: table
    for table in (
        *(operators.large, operators.sizes, operators.corners, operators.scaling),
        *(variants.masks, variants.fills, variants.extremes),
        *(helpers.compare, helpers.assert_close, accuracy.baseline),
        *(diagnosis.small_failures, diagnosis.large_failures, diagnosis.score),
        gradient.gradient,
        *(programs.suite, programs.audit, programs.diff, programs.diff_top),
        kernel.kernel,
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - TABLES.keys():
        sys.exit(f"expected tables among {', '.join(TABLES)}, but got {', '.join(unknown)}")
    print("\n".join(info_lines()))
    for name in sys.argv[1:] or TABLES:
        TABLES[name]()
