"""Trees with DTensors, on real gloo processes over loopback."""

import os
import subprocess
import sys

import pytest
from support.process import ROOT

pytestmark = pytest.mark.slow


def test_ranks_never_hang_or_disagree(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "tests/support/assertion_ranks.py", tmp_path / "store"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.stdout.endswith("[0, 0, 0, 0]\n"), done.stderr
