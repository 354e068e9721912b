"""The report of torchclose diff, its flags, and torchclose info."""

import errno
import json
import math
import os
from unittest import mock
from unittest.mock import ANY

import pytest
import torch
from matplotlib.figure import Figure
from support.checkpoints import assert_trouble, diff_fixture, suggested, weights  # noqa: F401

import torchclose
from torchclose._cli.main import main


def damaged_weights():
    a = weights()
    a["a.w"] *= 2
    a["a.b"][0, 0] = math.nan
    a["c.w"] = a["c.w"].T.contiguous()
    a["d"] = (a["d"] + 0.5).half()
    return {**a, "extra": torch.ones(1)}


def test_every_difference_is_shown_worst_first(diff):
    status, out, _ = diff(damaged_weights(), weights())
    lines = out.splitlines()
    assert status == 1
    rows = [at for at, line in enumerate(lines) if line and not line.startswith(" ")]
    assert [lines[at].split()[0] for at in rows[1:4]] == ["a.b", "a.w", "d"]
    assert all(lines[at + 1].startswith("  Wh") for at in rows[1:5])  # each has its diagnosis
    assert [lines[at] for at in rows[4:]] == [
        "shape: c.w is (64, 48) in A and (48, 64) in B",
        "dtype: float16 in A and float32 in B for d",
        "only in A: extra",
        "different: 4 of 4 tensors, 1 only in A",
    ]


def test_json_is_strict(diff):
    out = diff(
        {"w": torch.tensor([1.0, 2.0])},
        {"w": torch.tensor([1.0, 0.0]), "x": torch.ones(1)},
        "--json",
        "--atol=0.5",
        "--rtol=0",
    )[1]
    assert json.loads(out, parse_constant=pytest.fail) == {
        "format_version": 2,
        "close": False,
        "different": True,
        "tensors": [
            {
                "key": "w",
                "close": False,
                "shapes": [[2], [2]],
                "dtypes": ["float32", "float32"],
                "rtol": 0,
                "atol": 0.5,
                "comparison": {
                    **{"close": False, "numel": 2, "mismatches": 1, "nonfinite_mismatches": 0},
                    **{"max_abs_error": 2, "max_rel_error": "inf", "tolerance_used": 4},
                    **{"worst_index": [1], "required_atol": 2, "max_ulp": 2**30},
                    **{"relative_l2": 2, "cosine": pytest.approx(5**-0.5)},
                },
                "diagnosis": ANY,
                "by_bytes": False,
                "dequantized": False,
                "layout": None,
            }
        ],
        "only_in_a": [],
        "only_in_b": ["x"],
        "not_compared": [],
        "identical_files": [],
        "passed_over": [],
        "values": [],
        "different_values": [],
        "ignored": [],
        "deinterleaved": [],
        "not_interleaved": [],
        "out_of_order": [],
        "doubts": [],
        "suggested_tolerances": [],
        "suggested_prefixes": [],
        "suggested_renames": [],
        "counterparts": [],
        "relations": [],
    }


@pytest.mark.parametrize(
    ("a", "b", "flags"),
    [
        ([10.0], [8.0], ["--rtol=0.22", "--symmetric"]),
        ([math.nan], [math.nan], ["--device=cpu", "--equal-nan"]),
        ([1.0], [1.5], ["--atol=0.5"]),
    ],
)
def test_the_last_flag_makes_it_pass(diff, a, b, flags):
    pair = {"w": torch.tensor(a)}, {"w": torch.tensor(b)}
    assert (diff(*pair, *flags[:-1])[0], diff(*pair, *flags)[0]) == (1, 0)


def test_a_change_of_dtype_fails_only_when_asked(diff):
    halved = {key: value.bfloat16() for key, value in weights().items()}
    status, out, _ = diff(halved, weights())
    assert status == 0 and "dtype: bfloat16 in A and float32 in B for 4 tensors" in out
    assert diff(halved, weights(), "--check-dtype")[0] == 1


@pytest.mark.parametrize(
    "prefixes", [("module.", ""), ("", "module._orig_mod."), ("model.", "net.")]
)
def test_the_suggested_flag_matches_up_prefixed_keys(diff, prefixes):
    a, b = ({prefix + key: value for key, value in weights().items()} for prefix in prefixes)
    status, out, _ = diff(a, b)
    assert status == 1
    assert diff(a, b, *suggested(out))[0] == 0
    assert ("--strip-prefix" in out) == ("" in prefixes)


def test_names_stay_text(diff, tmp_path):
    name = "\x1b[2J$\\oops$\n\u202e"
    _, out, err = diff(
        {name: torch.ones(2), name + "2": torch.ones(1)},
        {name: torch.zeros(2)},
        "--plot",
        tmp_path / "p.png",
    )
    assert out.count(r"\x1b[2J$\oops$\n\u202e") == 2 and "\x1b" not in out
    assert err == "" and (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("other", "status"), [(1.0, 2), (5.0, 1)])
def test_an_entry_without_a_verdict_neither_passes_nor_ends_the_report(diff, other, status):
    a = {"empty": torch.ones(2, device="meta"), "w": torch.tensor([other])}
    b = {"empty": torch.ones(2), "w": torch.ones(1)}
    found, out, err = diff(a, b, "--json", saver=torch.save)
    report = json.loads(out)
    assert (found, report["close"], report["different"]) == (status, False, status == 1)
    assert [tensor["key"] for tensor in report["tensors"]] == ["w"]
    assert [(x["key"], "meta device" in x["cause"]) for x in report["not_compared"]] == [
        ("empty", True)
    ]
    assert err.count("\n") == (status == 2)


def test_a_picture_that_cannot_be_saved(diff, tmp_path):
    pair = {"w": torch.ones(2)}, {"w": torch.zeros(2)}
    assert_trouble(diff(*pair, "--plot", tmp_path / "no/p.png"), "no/p.png", "No such file")
    assert_trouble(diff(*pair, "--plot", tmp_path / "p.docx"), "p.docx", ".png")
    (tmp_path / "device.png").symlink_to(os.devnull)
    assert_trouble(diff(*pair, "--plot", tmp_path / "device.png"), "device.png", "regular file")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        status, out, err = diff(*pair, "--plot", tmp_path / "full.png")
    assert status == 2 and out.endswith("different: 1 of 1 tensor\n")
    assert err.endswith("full.png: cannot save the picture: No space left on device\n")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["png", "PDF", "svg", "svgz", "eps", "jpg", "tiff", "webp"])
def test_a_picture_replaces_only_one_of_ours(diff, tmp_path, suffix):
    pair, path = ({"w": torch.ones(2)}, {"w": torch.zeros(2)}), tmp_path / f"p.{suffix}"
    assert [diff(*pair, "--plot", path)[::2] for _ in range(2)] == [(1, "")] * 2
    Figure(figsize=(1, 1)).savefig(path)
    theirs = path.read_bytes()
    assert_trouble(diff(*pair, "--plot", path), path.name, "not replaced")
    assert path.read_bytes() == theirs


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"torchclose {torchclose.__version__}\n"


def test_info(capsys):
    assert main(["info"]) == 0
    facts = {
        k: v.strip()
        for k, v in (line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    }
    assert facts["torch"].startswith(torch.__version__)
    assert facts["threads"] == str(torch.get_num_threads())
    assert "portable" in facts["instruction set"] and facts["CUDA architectures"]
