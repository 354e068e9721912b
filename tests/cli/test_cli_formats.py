"""The files that torchclose diff reads, and those that it refuses."""

import ctypes
import gzip
import json
import os
import pickle
import types

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import (
    SAVERS,
    assert_trouble,
    diff_fixture,  # noqa: F401
    save_shards,
    save_zipped_again,
    weights,
)
from support.process import ROOT, run_python
from timing import MIB


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", SAVERS)
@pytest.mark.parametrize("damaged", [False, True])
def test_every_format(diff, format, damaged):
    a = weights()
    a["c.w"][3, 5] += damaged
    status, out, err = diff(a, weights(), saver=SAVERS[format])
    summary = "different: 1 of 4 tensors" if damaged else "close: all 4 tensors"
    assert (status, out.splitlines()[-1], err) == (int(damaged), summary, "")


def sparse(size, entries):
    indices, values = torch.tensor(list(entries)).T, torch.tensor(list(entries.values()))
    return torch.sparse_coo_tensor(indices, values, (size, size), check_invariants=True)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_that_could_not_be_made_dense(diff, tmp_path):
    size, entries = 10**6, {(5, 999_999): 1.0, (70_000, 3): 2.0, (0, 0): 3.0}
    torch.save({"g": sparse(size, entries)}, tmp_path / "b")
    halves = sparse(size, {key: value / 2 for key, value in entries.items()})
    copies = halves + halves, sparse(size, {**entries, (1, 1): 0.0}).to_sparse_csr()
    for copy in *copies, sparse(size, entries).to_sparse_bsr((2, 2)).half():
        assert diff({"g": copy}, tmp_path / "b", saver=torch.save)[0] == 0
        assert diff({"h": copy}, tmp_path / "b", "--by-content", saver=torch.save)[0] == 0
    for place in (70_000, 3), (3, 70_000):
        a = {"g": sparse(size, {**entries, place: 9.0})}
        [found] = json.loads(diff(a, tmp_path / "b", "--json", saver=torch.save)[1])["tensors"]
        figures = [found["comparison"][name] for name in ("mismatches", "numel", "worst_index")]
        assert figures == [1, size**2, list(place)]
    assert diff({"g": sparse(size + 1, entries)}, tmp_path / "b", saver=torch.save)[0] == 1


def test_a_large_sparse_tensor_against_a_dense_one(diff):
    dense = torch.zeros(1000, 300, 2).index_fill(0, torch.tensor([4, 900]), 1.5)
    a = {"w": dense.to_sparse(1)}
    assert diff(a, {"w": dense}, saver=torch.save)[0] == 0
    dense[5, 7, 1] = 1
    assert "1 / 600000" in diff(a, {"w": dense}, saver=torch.save)[1]


def test_a_lone_array_meets_a_lone_tensor(diff, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(5.0))
    assert diff(tmp_path / "x.npy", {"logits": torch.arange(5.0)})[0] == 0
    assert diff(tmp_path / "x.npy", {"logits": torch.ones(5)})[0] == 1


@pytest.mark.parametrize("format", ["safetensors", "torch", "legacy torch", "gguf", "npz"])
@pytest.mark.parametrize("kept", [0.002, 0.5, 0.999])
def test_a_truncated_file(diff, tmp_path, format, kept):
    path = tmp_path / "cut"
    SAVERS[format](weights(), path)
    os.truncate(path, int(path.stat().st_size * kept))
    assert_trouble(diff(path, weights()), path, "truncated")


def test_other_trouble(diff, tmp_path):
    path = tmp_path / "file"
    assert_trouble(diff(path, weights()), path, "No such file")
    (tmp_path / "folder").mkdir()
    assert_trouble(diff(tmp_path / "folder", weights()), "folder", "no file of weights")
    contents = {
        b"": "empty",
        b"1,2,3\n": "not a safetensors",
        b"version https://git-lfs.github.com": "Git LFS",
        b"GGUF\x63\0\0\0": "version",
        b"<!DOCTYPE html>": "web page",
        gzip.compress(b"weights"): "unpack",
        pickle.dumps([1]): "plain pickle",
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
    save_zipped_again(
        weights(), path, edit=lambda name, data: data[:-4] if name == "data/1" else data
    )
    assert_trouble(diff(path, weights()), path, "damaged")
    os.mkfifo(tmp_path / "pipe")
    assert_trouble(diff(tmp_path / "pipe", weights()), "pipe", "a pipe")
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


def test_an_array_never_runs_code(diff, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(tmp_path / "a.npz", w=np.array([MakesAFolder()]))
    np.save(tmp_path / "a.npy", np.array([MakesAFolder()]))
    for name in ("a.npz", "a.npy"):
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "format",
    ["safetensors", "torch", "legacy torch", "distributed", "gguf", "npz", "odd npz", "odd npy"],
)
def test_memory_stays_within_a_pair_of_tensors(tmp_path, format):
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
    copies = 3 if format in ("legacy torch", "distributed") else 2  # these are not aligned
    assert int(memory) < (copies * max(sizes) + 6) * MIB


def test_a_c_library_other_than_glibc(diff, monkeypatch):
    posix = types.SimpleNamespace(madvise=ctypes.CDLL(None).madvise)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: posix)
    assert diff(weights(), weights(), saver=SAVERS["npz"])[0] == 0


def test_tied_weights_survive_the_dropping_of_pages(diff):
    shared = torch.randn(100_000)
    assert (
        diff({"x": shared, "y": shared}, {"x": shared, "y": shared.clone()}, saver=torch.save)[0]
        == 0
    )


def test_a_tensor_that_is_converted_on_loading_keeps_its_pages(diff):
    class SavedOnAnotherDevice:
        def __reduce__(self):
            rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
            return rebuild, (torch.ones(100_000), torch.float64, "cpu", False)

    tied = SavedOnAnotherDevice()
    b = {"x": torch.ones(100_000), "y": torch.ones(100_000)}
    assert diff({"x": tied, "y": tied}, b, saver=torch.save)[0] == 0


@pytest.mark.parametrize("name", ["w.safetensors", "w.json", "w.npy", os.fsdecode(b"\xff.pt")])
@pytest.mark.parametrize("format", ["safetensors", "torch", "npz"])
def test_the_name_does_not_matter(diff, tmp_path, format, name):
    SAVERS[format](weights(), tmp_path / "saved")
    assert diff((tmp_path / "saved").rename(tmp_path / name), weights())[0] == 0


def test_tensors_in_attributes_and_bare_storages_are_compared(diff, tmp_path):
    for name, value in (("a", 1), ("b", 2)):
        weight = torch.nn.Parameter(torch.ones(2))
        weight.scale = torch.tensor(value)
        storage = torch.full((3,), value, dtype=torch.uint8).untyped_storage()
        torch.save({"w": weight, "s": storage}, tmp_path / name)
    report = json.loads(diff(tmp_path / "a", tmp_path / "b", "--json")[1])
    assert {x["key"]: x["close"] for x in report["tensors"]} == {
        "w": True,
        "w.scale": False,
        "s": False,
    }


@pytest.mark.slow
def test_small_files_that_spell_huge_contents_are_refused(diff, tmp_path):
    path, deep, doubled = tmp_path / "small", [], [torch.ones(1)]
    for _ in range(60):
        deep, doubled = [[deep]], [doubled, doubled]
    for content, cause in (
        (deep, "100 deep"),
        (doubled, "300,000 items"),
        (torch.ones(1).expand(10**8, 10**8), "expands"),
    ):
        torch.save({"w": content}, path)
        assert_trouble(diff(path, path), path, cause)


@pytest.mark.parametrize(
    ("dtype", "save"), [("float4_e2m1fn_x2", save_file), ("bits16", torch.save)]
)
def test_a_dtype_that_the_operators_lack_is_compared_by_its_bytes(diff, tmp_path, dtype, save):
    raw = torch.arange(16, dtype=torch.uint8).view(2, 8)
    for name, data in (("a", raw), ("b", raw.where(raw < 13, 0))):
        save({"q": data.view(getattr(torch, dtype)), "w": torch.ones(1)}, tmp_path / name)
    a, b = tmp_path / "a", tmp_path / "b"
    assert diff(a, a)[:2] == (0, "the same byte for byte: q\n\nclose: all 2 tensors\n")
    assert diff(a, b)[:2] == (
        1,
        f"bytes: q ({dtype}): 3 of 16 bytes differ.\n\ndifferent: 1 of 2 tensors\n",
    )
    status, out, _ = diff(a, {"q": raw, "w": torch.ones(1)})
    assert status == 2 and out.endswith("incomplete: 1 tensor close, 1 not compared\n")


def test_a_dtype_that_torch_lacks_is_compared_by_its_bytes(diff, tmp_path):
    header = json.dumps({"q": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    for name in ("abc", "abd"):
        (tmp_path / name).write_bytes(len(header).to_bytes(8, "little") + header + name.encode())
    assert diff(tmp_path / "abc", tmp_path / "abc")[0] == 0
    assert "q (F6_E2M3): 1 of 3 bytes differ" in diff(tmp_path / "abc", tmp_path / "abd")[1]


def padded_record(filler):
    array = np.full(8, filler, "u1").view(np.dtype("u1,i4", align=True))
    array["f0"], array["f1"] = 1, 2
    return array


@pytest.mark.parametrize(
    ("a", "b", "status"),
    [
        (np.array([1], "m8[s]"), np.array([1], ">m8[s]"), 0),
        (np.array([1], "m8[s]"), np.array([2], "m8[s]"), 1),
        (np.array([1], "m8[s]"), np.array([1], "m8[ms]"), 2),
        (np.array(["cat"]), np.array(["cat"], ">U9"), 0),
        (np.array("cat"), np.array("horse"), 1),
        (np.array([["a", "b"], ["c", "d"]]).T, np.array([["a", "c"], ["b", "d"]]), 0),
        (np.array([], "S1"), np.array([], "S4"), 0),
        (np.array(["1"]), np.array([1]), 2),
        (padded_record(0), padded_record(9), 0),
        (np.array([(1, 2)], "i4,f4"), np.array([(1, 2)], ">i4,<f4"), 0),
        (np.array([(1, 2)], "i4,f4"), np.array([(1, 3)], "i4,f4"), 1),
        (np.array([{"lr": 1}]), np.array([{"lr": 1}]), 0),
        (np.array([{"lr": 1}]), np.array([{"lr": 2}]), 2),
    ],
)
@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_arrays_that_are_not_numbers(diff, tmp_path, suffix, a, b, status):
    paths = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    for path, array in zip(paths, (a, b), strict=True):
        (np.save if suffix == "npy" else np.savez)(path, array)
    assert diff(*paths)[0] == status
