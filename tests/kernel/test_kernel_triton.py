"""check_kernel names each kind of fault in a Triton kernel, and no other."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

# For each kernel and fault: all the checks that fail, and what the first of them says.
CASES = {
    ("softmax", ""): ([], ""),
    ("softmax", "pads with zeros"): (["accuracy"], "output 0 is wrong"),
    ("softmax", "wrong dtype"): (["accuracy"], "output 0 is float32 .* reference's is float16"),
    ("softmax", "short grid"): (
        ["memory", "accuracy"],
        r"never written in 20 of 60 elements, from index \(2, 0\) to \(2, 19\)",
    ),
    ("softmax", "unmasked maximum"): (["memory"], "read out of bounds of argument 'x'"),
    ("softmax", "unmasked store"): (["memory"], "12 elements past the end of a new tensor"),
    ("softmax", "scratches its input"): (["memory"], r"changed argument 'x'.*mutates=\(0,\)"),
    ("softmax", "ignores the row stride"): (["layouts"], "argument 'x' has padded rows"),
    ("softmax", "ignores the inner stride"): (["layouts"], "argument 'x' is transposed"),
    ("softmax", "ignores the offset"): (["layouts"], "argument 'x' starts at an odd offset"),
    ("softmax", "mishandles expansion"): (["layouts"], "argument 'x' is expanded"),
    ("softmax", "keeps the maximum"): (["range"], "argument 'x' multiplied by .* NaN or infinite"),
    ("column sums", ""): ([], ""),
    ("column sums", "adds to fresh memory"): (["memory"], "depends on uninitialized memory"),
    ("column sums", "order varies"): (["deterministic"], "output 0 differs from run to run"),
    ("scale", ""): ([], ""),
    ("scale", "drops a row"): (["gradients"], "^- the gradient of argument 'w' is wrong"),
    ("scale", "ignores the incoming gradient"): (
        ["gradients"],
        "gradient of argument 'x' is wrong",
    ),
    ("scale", "reuses the incoming gradient"): (["memory"], "changed the incoming gradient"),
    ("scale", "assumes a dense incoming gradient"): (
        ["layouts"],
        "(?s)when the incoming gradient of output 0 has padded rows.*'expanded'",
    ),
}


def test_planted_faults():
    here = Path(__file__).parent
    path = os.pathsep.join([str(here.parent), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, here / "triton_faults.py", json.dumps(list(CASES))]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = dict(zip(CASES, json.loads(done.stdout), strict=True))
    wrong = {
        case: found[case]
        for case, (checks, text) in CASES.items()
        if set(found[case]) != set(checks)
        or (checks and not re.search(text, found[case][checks[0]]))
    }
    assert not wrong, "\n".join(f"{case}: {outcome}" for case, outcome in wrong.items())
