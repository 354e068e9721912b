"""The GPUs that setup.py builds for."""

import pytest
from architectures import choose, nvcc_flags, visible_cards


def names(kind, *numbers):
    return "\n".join(f"{kind}_{number}" for number in numbers)


CUDA_12_6 = names("compute", 50, 60, 61, 70, 75, 80, 86, 87, 89, 90)
CUDA_13 = names("compute", 75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121)
USUAL = "7.5;8.0;9.0;10.0;12.0+PTX"


@pytest.mark.parametrize(
    ("nvcc", "cards", "expected"),
    [
        (CUDA_13, [], USUAL),
        (CUDA_12_6, [], "7.5;8.0;9.0+PTX"),
        (CUDA_13, [(9, 0), (7, 5), (9, 0)], "7.5;9.0+PTX"),
        (CUDA_13, [(8, 9)], "8.9+PTX"),
        (CUDA_13, [(10, 7)], "10.3+PTX"),
        (CUDA_12_6, [(7, 0)], "7.0+PTX"),
        (CUDA_12_6, [(8, 0), (12, 0)], "8.0;9.0+PTX"),
        (CUDA_13, [(7, 0)], USUAL),
        (CUDA_13, [(6, 1), (8, 0)], "8.0+PTX"),
    ],
)
def test_the_choice(nvcc, cards, expected):
    assert choose({}, nvcc, lambda: cards) == expected


def test_a_request_is_met_without_asking_the_gpu():
    assert choose({"TORCH_CUDA_ARCH_LIST": "Ada"}, CUDA_13, pytest.fail) == "Ada"


def test_the_short_list_of_make_yields_to_a_card():
    environment = {"TORCHCLOSE_ARCH_LIST_WITHOUT_GPU": "9.0", "TORCH_CUDA_ARCH_LIST": "native"}
    assert choose(environment, CUDA_13, list) == "9.0"
    assert choose(environment, CUDA_13, lambda: [(8, 6)]) == "8.6+PTX"


@pytest.mark.parametrize(
    ("script", "cards"),
    [("echo 9.0; echo 12.0", [(9, 0), (12, 0)]), ("echo NVML library version 580.1; exit 18", [])],
)
def test_the_driver_names_the_cards(script, cards, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert visible_cards() == []
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert visible_cards() == cards


@pytest.mark.parametrize("request_", [USUAL, "8.0 9.0a", "Ampere;Ada", "Turing;Hopper;7.5"])
def test_a_list_means_what_it_means_to_pytorch(request_, monkeypatch):
    from torch.utils import cpp_extension

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", request_)
    assert sorted(nvcc_flags(request_)) == sorted(cpp_extension._get_cuda_arch_flags())


def test_a_misspelled_list_is_refused():
    with pytest.raises(ValueError, match="but got 'sm_90'"):
        nvcc_flags("8.0;sm_90")
