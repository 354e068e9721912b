"""Runs the suites in tests/data/suite, which stand for those of the plugin's users."""

import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

from .process import ROOT

SUITE = ROOT / "tests/data/suite"


def run_suite(folder, *arguments):
    """What pytest printed, and for each test the report of its failure, or None."""
    shutil.copytree(SUITE, folder, dirs_exist_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "--junit-xml=junit.xml", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    reports = {
        case.get("name"): "".join(x.text for x in case if x.tag in ("failure", "error")) or None
        for case in ElementTree.parse(folder / "junit.xml").iter("testcase")
    }
    return done.stdout, reports


def names_in(file):
    return re.findall(r"def (test_\w+)", (SUITE / file).read_text())
