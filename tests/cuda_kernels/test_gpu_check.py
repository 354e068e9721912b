"""gpu-check finds its test files, and excuses only those that lack an optional package."""

import subprocess

import gpu_check
import pytest

MARKED = "import pytest\n@pytest.mark.gpu\ndef test(): pass\n"


@pytest.mark.parametrize("module", ["matplotlib", "no_such_module"])
def test_collection(tmp_path, monkeypatch, module):
    files = {
        "pytest.ini": "[pytest]\naddopts = -q\nmarkers = gpu",
        gpu_check.SANITIZED: MARKED,
        "tests/test_new.py": MARKED,
        "tests/test_unmarked.py": "def test(): pass",
        "tests/test_needy.py": f'raise ModuleNotFoundError("No module named {module!r}")',
    }
    (tmp_path / gpu_check.SANITIZED).parent.mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    stage = gpu_check.collection(rehearse=False)
    done = subprocess.run(stage.command, cwd=tmp_path, capture_output=True, text=True)
    assert gpu_check.collected(done.stdout) == [gpu_check.SANITIZED, "tests/test_new.py"]
    assert gpu_check.uncollected(done.stdout) == {"tests/test_needy.py": module}
    assert stage.judge(done.returncode, done.stdout) == (module == "matplotlib")
