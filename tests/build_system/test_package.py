"""The package imports little at first, and still shows all of its names."""

import pytest
from support.process import run_python

import torchclose


def test_every_public_name_is_there():
    names = {}
    exec("from torchclose import *", names)
    assert set(torchclose.__all__) == names.keys() - {"__builtins__"}
    # pytest adds names such as "@pytest_ar" to the modules of an installed plugin.
    assert {name for name in dir(torchclose) if name[0].isalpha()} == set(torchclose.__all__)
    assert not hasattr(torchclose, "allclos")


@pytest.mark.slow
def test_the_import_leaves_the_features_for_their_first_use():
    code = """
        import sys, torch, torchclose
        print(*sorted({name.split(".")[1] for name in sys.modules if "torchclose." in name}))
        print(set(torchclose.__all__) <= set(dir(torchclose)), torchclose.testing.__name__)
        """
    loaded, later = run_python(code).splitlines()
    assert (loaded, later) == ("_build _core _native _startup _torch", "True torchclose.testing")
