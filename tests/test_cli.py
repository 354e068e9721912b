"""torchclose diff and torchclose info."""

import json
import math
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.process import ROOT, run_python
from timing import MIB

from torchclose._cli.main import main


def weights():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(48, 64, generator=generator) for name in ("a.w", "a.b", "c.w", "d")}


def save_shards(tensors, folder):
    folder.mkdir()
    weight_map = {key: f"part-{i % 2}.safetensors" for i, key in enumerate(tensors)}
    for name in set(weight_map.values()):
        save_file({k: v for k, v in tensors.items() if weight_map[k] == name}, folder / name)
    index = json.dumps({"weight_map": weight_map})
    (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8-sig")


def save_nested(tensors, path):
    nested = {"a": {"w": tensors["a.w"], "b": torch.nn.Parameter(tensors["a.b"])}, "epoch": 3}
    torch.save({**nested, "c": {"w": tensors["c.w"].to_sparse()}, "d": tensors["d"]}, path)


def save_npz(tensors, path, save=np.savez, form=np.asarray):
    with path.open("wb") as file:
        save(file, **{key: form(tensor.numpy()) for key, tensor in tensors.items()})


SAVERS = {
    "safetensors": save_file,
    "shards": save_shards,
    "torch": torch.save,
    "nested": save_nested,
    "npz": save_npz,
    "odd npz": lambda *args: save_npz(
        *args, np.savez_compressed, lambda x: np.asfortranarray(x.astype(">f4"))
    ),
}


@pytest.fixture
def diff(tmp_path, capsys):
    def run(a, b, *flags, saver=save_file):
        paths = []
        for name, content, save in (("A", a, saver), ("B", b, save_file)):
            paths.append(tmp_path / name if isinstance(content, dict) else content)
            if isinstance(content, dict):
                save(content, paths[-1])
        status = main(["diff", *map(str, paths), *map(str, flags)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", SAVERS)
@pytest.mark.parametrize("damaged", [False, True])
def test_every_format(diff, format, damaged):
    a = weights()
    a["c.w"][3, 5] += damaged
    status, out, err = diff(a, weights(), saver=SAVERS[format])
    summary = "different: 1 of 4 tensors" if damaged else "close: all 4 tensors"
    assert (status, out.splitlines()[-1], err) == (int(damaged), summary, "")


def test_a_lone_array_meets_a_lone_tensor(diff, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(5.0))
    assert diff(tmp_path / "x.npy", {"logits": torch.arange(5.0)})[0] == 0
    assert diff(tmp_path / "x.npy", {"logits": torch.ones(5)})[0] == 1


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
    assert [line.split()[0] for line in lines[1:7:2]] == ["a.b", "a.w", "d"]
    assert lines[2:7:2] == [
        "  Where: every mismatch with a NaN or an infinity is in [0:1, 0:1].",
        "  What: A is 2 times B.",
        "  What: A is B plus 0.5.",
    ]
    assert [line for line in lines[7:] if line] == [
        "shape: c.w is (64, 48) in A and (48, 64) in B",
        "  What: A matches B with dimensions 0 and 1 swapped.",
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
        "format_version": 1,
        "close": False,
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
                "diagnosis": [],
            }
        ],
        "only_in_a": [],
        "only_in_b": ["x"],
        "not_numeric": [],
        "suggested_prefixes": [],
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
    assert diff(a, b, *out.split("To match them, add ")[1].splitlines()[0].split())[0] == 0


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


def assert_trouble(result, path, cause):
    status, out, err = result
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert str(path) in err and cause in err, err


@pytest.mark.parametrize("format", ["safetensors", "torch", "npz"])
@pytest.mark.parametrize("kept", [0.002, 0.5, 0.999])
def test_a_truncated_file(diff, tmp_path, format, kept):
    path = tmp_path / "cut"
    SAVERS[format](weights(), path)
    os.truncate(path, int(path.stat().st_size * kept))
    assert_trouble(diff(path, weights()), path, "truncated")


def test_other_trouble(diff, tmp_path):
    path = tmp_path / "file"
    assert_trouble(diff(path, weights()), path, "No such file")
    assert_trouble(diff(tmp_path, weights()), tmp_path, "no safetensors file")
    contents = {
        b"": "empty",
        b"1,2,3\n": "not a safetensors",
        b"version https://git-lfs.github.com": "Git LFS",
    }
    for content, cause in contents.items():
        path.write_bytes(content)
        assert_trouble(diff(path, weights()), path, cause)
    for content, cause in (
        ({"n": 1}, "no tensors"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "two tensors"),
    ):
        torch.save(content, path)
        assert_trouble(diff(path, weights()), path, cause)
    torch.save(weights(), path, _use_new_zipfile_serialization=False)
    assert_trouble(diff(path, weights()), path, "before PyTorch 1.6")
    array = tmp_path / "x.npy"
    np.save(array, np.ones(999))
    os.truncate(array, 500)
    assert_trouble(diff(array, array), array, "truncated")
    index = tmp_path / "INDEX.JSON"
    for content, cause in (("", "not JSON"), ("[]", "no weight_map")):
        index.write_text(content)
        assert_trouble(diff(index, weights()), index, cause)
    save_shards(weights(), tmp_path / "shards")
    (tmp_path / "shards/part-1.safetensors").unlink()
    assert_trouble(diff(tmp_path / "shards", weights()), "part-1.safetensors", "No such file")


def test_a_file_never_runs_code(diff, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": MakesAFolder()}, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", w=np.array([MakesAFolder()]))
    np.save(tmp_path / "a.npy", np.array([MakesAFolder()]))
    for name in ("a.pt", "a.npz", "a.npy"):
        assert_trouble(diff(tmp_path / name, {"w": torch.ones(1)}), name, "pickle")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", ["f2", "f8", "i4", "c8"])
@pytest.mark.parametrize("values", [3, [], [[1, 2, 3], [4, 5, 6]]], ids=str)
def test_a_big_endian_npy_holds_the_same_values(diff, tmp_path, dtype, values):
    path = tmp_path / "big.npy"
    np.save(path, np.array(values, f">{dtype}"))
    saved = path.read_bytes()
    native = {"w": torch.from_numpy(np.array(values, dtype))}
    assert diff(path, native, "--rtol=0", "--atol=0", "--check-dtype")[0] == 0
    assert path.read_bytes() == saved


def save_big_endian_npy(tensors, path):
    with path.open("wb") as file:
        np.save(file, max(tensors.values(), key=len).numpy().astype(">f4"))


@pytest.mark.parametrize("format", ["safetensors", "torch", "npz", "odd npz", "odd npy"])
def test_memory_stays_within_two_tensors(tmp_path, format):
    save = {**SAVERS, "odd npy": save_big_endian_npy}[format]
    # Uneven sizes, so that a tensor does not fit the gap that the one before it leaves.
    sizes = [14, 12, 7, 5, 9, 15, 13, 16]
    save({f"w{i}": torch.ones(size * MIB // 4) for i, size in enumerate(sizes)}, tmp_path / "large")
    save({"w": torch.ones(100_000)}, tmp_path / "small")
    # In a new process, as users run it: what malloc does depends on what it did before.
    code = """
        from timing import extra_memory
        from torchclose._cli.main import main

        main(["diff", "small", "small"])
        print(extra_memory(lambda: main(["diff", "large", "large"])))
    """
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "benchmarks")])}
    *summaries, memory = run_python(code, env=env, cwd=tmp_path).splitlines()
    assert [line.split(":")[0] for line in summaries] == ["close", "close"]
    assert int(memory) < (2 * max(sizes) + 6) * MIB


def test_tied_weights_survive_the_dropping_of_pages(diff):
    shared = torch.randn(100_000)
    assert (
        diff({"x": shared, "y": shared}, {"x": shared, "y": shared.clone()}, saver=torch.save)[0]
        == 0
    )


def test_progress_on_a_terminal(tmp_path):
    save_file(weights(), tmp_path / "w")
    screen, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "80", "rows", "24"], stdin=terminal, check=True)
    command = [sys.executable, "-m", "torchclose", "diff", tmp_path / "w", tmp_path / "w"]
    assert subprocess.check_output(command, stderr=terminal) == b"close: all 4 tensors\n"
    assert b"0/4" in os.read(screen, 4096)


def test_info(capsys):
    assert main(["info"]) == 0
    facts = {
        k: v.strip()
        for k, v in (line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    }
    assert facts["torch"].startswith(torch.__version__)
    assert facts["threads"] == str(torch.get_num_threads())
    assert "portable" in facts["instruction set"] and facts["CUDA architectures"]
