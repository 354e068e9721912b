"""gpu-check finds its test files, and excuses only those that lack an optional package."""

import sys

import gpu_check
import pytest

pytestmark = pytest.mark.slow

MARKED = "import pytest\n@pytest.mark.gpu\ndef test(): pass\n"


@pytest.fixture
def suite(tmp_path, monkeypatch):
    files = {
        "pytest.ini": "[pytest]\naddopts = -q\nmarkers = gpu",
        gpu_check.SANITIZED: MARKED,
        "tests/test_new.py": MARKED,
        "tests/test_unmarked.py": "def test(): pass",
        "tests/test_optional.py": "raise ModuleNotFoundError(\"No module named 'gguf'\")",
        "tests/test_broken.py": "import no_such_module",
        "tests/test_failing.py": MARKED.replace("pass", "assert False"),
    }
    (tmp_path / gpu_check.SANITIZED).parent.mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "LOGS", tmp_path)
    return tmp_path


def test_a_stage_finds_the_project_and_the_packages_on_the_users_path(suite, monkeypatch):
    (elsewhere := suite / "elsewhere").mkdir()
    (elsewhere / "supplied.py").touch()
    (suite / "own.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(elsewhere))
    script = suite / "tests/script.py"
    script.write_text("import supplied, own")
    assert gpu_check.run(gpu_check.Stage("path", [sys.executable, str(script)], "tests"), 60).passed


@pytest.mark.parametrize("is_slow", [False, True])
def test_every_file_with_a_gpu_test_is_run_and_judged(suite, is_slow):
    if is_slow:
        (suite / "conftest.py").write_text("import time; time.sleep(60)")
    collection = gpu_check.run(gpu_check.collection(rehearse=False), 1 if is_slow else 60)
    (suite / "conftest.py").unlink(missing_ok=True)
    stages = gpu_check.checks(False, gpu_check.files_to_run(collection.output))
    outcomes = [gpu_check.run(stage, 60) for stage in stages if stage.name.startswith("test_")]
    assert {outcome.name: outcome.passed for outcome in outcomes} == {
        "test_gpu_sanitized": True,
        "test_new": True,
        "test_broken": False,
        "test_failing": False,
        **({"test_unmarked": True, "test_optional": True} if is_slow else {}),
    }
    summary = gpu_check.summary([collection, *outcomes], rehearse=False)
    assert "Not run, for want of gguf: test_optional" in summary
