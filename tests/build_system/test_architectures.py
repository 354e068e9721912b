"""The GPUs that setup.py builds for."""

import shutil
import subprocess

import pytest
import torch
from architectures import choose
from torch.utils import cpp_extension


def names(kind, *numbers):
    return "\n".join(f"{kind}_{number}" for number in numbers)


CUDA_12_6 = names("compute", 50, 60, 61, 70, 75, 80, 86, 87, 89, 90)
CUDA_13 = names("compute", 75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121)
TORCH = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
OLDER_TORCH = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90a"
USUAL = "7.5;8.0;8.6;8.9;9.0;10.0;12.0+PTX"


@pytest.mark.parametrize(
    ("nvcc", "of_torch", "cards", "expected"),
    [
        (CUDA_13, TORCH, [], USUAL),
        (CUDA_13, "", [], USUAL),
        (CUDA_13, "sm_90 sm_110", [], "9.0;11.0+PTX"),
        (CUDA_12_6, TORCH, [], "7.5;8.0;8.6;8.9;9.0+PTX"),
        (CUDA_12_6, OLDER_TORCH, [], "7.5;8.0;8.6;8.9;9.0+PTX"),
        (CUDA_13, TORCH, [(9, 0), (7, 5), (9, 0)], "7.5;9.0+PTX"),
        (CUDA_13, TORCH, [(8, 9)], "8.9+PTX"),
        (CUDA_13, TORCH, [(10, 3)], "10.0+PTX"),
        (CUDA_13, TORCH, [(11, 0), (12, 0)], "10.0+PTX;12.0+PTX"),
        (CUDA_12_6, OLDER_TORCH, [(7, 0)], "7.0+PTX"),
        (CUDA_12_6, TORCH, [(12, 0)], "9.0+PTX"),
        (CUDA_13, TORCH, [(7, 0)], USUAL),
        (CUDA_13, TORCH, [(6, 1), (8, 0)], "8.0+PTX"),
    ],
)
def test_the_choice(nvcc, of_torch, cards, expected):
    assert choose({}, nvcc, of_torch, lambda: cards) == expected


def test_a_request_is_met_without_asking_the_gpu():
    assert choose({"TORCH_CUDA_ARCH_LIST": "Ada"}, CUDA_13, TORCH, pytest.fail) == "Ada"


def test_the_short_list_of_make_yields_to_a_card():
    environment = {"TORCHCLOSE_ARCH_LIST_WITHOUT_GPU": "9.0", "TORCH_CUDA_ARCH_LIST": "native"}
    assert choose(environment, CUDA_13, TORCH, list) == "9.0"
    assert choose(environment, CUDA_13, TORCH, lambda: [(8, 6)]) == "8.6+PTX"


def test_a_driver_that_fails_is_no_gpu():
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    assert choose({}, CUDA_13, TORCH, fail) == USUAL


@pytest.mark.skipif(not (shutil.which("nvcc") and torch.version.cuda), reason="no CUDA toolkit")
def test_this_torch_and_this_nvcc_take_every_choice(monkeypatch):
    of_nvcc = subprocess.check_output(["nvcc", "--list-gpu-arch"], text=True)
    for cards in [[], *([divmod(number, 10)] for number in range(30, 150))]:
        chosen = choose({}, of_nvcc, torch._C._cuda_getArchFlags(), cards.copy)
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", chosen)
        flags = cpp_extension._get_cuda_arch_flags()
        assert {flag.split("=")[2].removesuffix(",code") for flag in flags} <= set(of_nvcc.split())
        assert any("code=compute" in flag for flag in flags)
