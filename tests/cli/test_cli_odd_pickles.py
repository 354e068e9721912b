"""Rare ways to write a torch.save file, and pickles that were made to do harm."""

import io
import pickle
import random
import struct
import tarfile
import types

import numpy as np
import pytest
import torch
from support.checkpoints import (
    SAVERS,
    assert_trouble,
    diff_fixture,  # noqa: F401
    save_zipped_again,
)
from torch import nn


class Net(nn.Module):
    def __init__(self, table=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.normed = nn.LSTM(2, 2), nn.utils.weight_norm(nn.Linear(2, 2))
        self.normed.weight = self.normed.weight.detach()
        self.again = self.lstm
        self.register_buffer("table", torch.full((2,), table), persistent=False)
        self.plain, self.unregistered = torch.ones(1), [nn.Linear(1, 1)]


@pytest.mark.filterwarnings("ignore")
def test_what_a_module_holds_outside_its_state_dict_counts_only_against_a_module(diff, tmp_path):
    for name, content in ("a", Net()), ("b", Net(2.0)), ("state", Net().state_dict()):
        torch.save(content, tmp_path / name)
    status, out, _ = diff(tmp_path / "a", tmp_path / "state")
    assert status == 0 and out.endswith(f"close: all {len(Net().state_dict())} tensors\n")
    status, out, _ = diff(tmp_path / "a", tmp_path / "b")
    assert status == 1 and out.splitlines()[1].startswith("table")


@pytest.mark.parametrize("order", [1, -1], ids=["AB", "BA"])
def test_a_tensor_that_only_one_of_two_modules_has(diff, tmp_path, order):
    bare, full = nn.Linear(2, 2), nn.Linear(2, 2)
    full.load_state_dict(bare.state_dict())
    full.register_buffer("angles", torch.ones(2), persistent=False)
    for other, status in (bare, 1), (bare.state_dict(), 0), (full, 0):
        torch.save({"model": full, "ema": bare}, tmp_path / "a")
        torch.save({"model": other, "ema": bare.eval()}, tmp_path / "b")
        assert diff(*(tmp_path / "a", tmp_path / "b")[::order])[0] == status


def saved_with(pickler, content, path):
    torch.save(content, path, pickle_module=types.SimpleNamespace(__name__="", Pickler=pickler))
    return path


@pytest.mark.filterwarnings("ignore")
def test_a_class_that_was_saved_by_value(diff, tmp_path):
    class ByValue(pickle.Pickler):
        def reducer_override(self, value):
            return (type, ("Net", (nn.Module,), {})) if value is Net else NotImplemented

    torch.save(Net().state_dict(), tmp_path / "state")
    assert diff(saved_with(ByValue, Net(), tmp_path / "a"), tmp_path / "state")[0] == 0


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_that_only_a_saved_class_holds(diff, tmp_path):
    def saved(table, name):
        class ByValue(pickle.Pickler):
            def reducer_override(self, value):
                made = type, ("Net", (nn.Module,), {"table": torch.tensor(table)})
                return made if value is Net else NotImplemented

        return saved_with(ByValue, Net(), tmp_path / name)

    assert [diff(saved(x, "a"), saved(1.0, "b"))[0] for x in (1.0, 2.0)] == [0, 1]


class WithSetter:
    def __init__(self, x):
        self.x = x

    def __reduce__(self):
        return object, (), {"x": torch.tensor(self.x)}, None, None, setattr


class Batch(dict):
    pass


def in_a_file(x):
    file = io.BytesIO()
    torch.save(torch.tensor(x), file)
    return file


HIDDEN = {
    "a masked array": (lambda x: np.ma.masked_invalid([x, np.nan]), 1),
    "a mask": (lambda x: np.ma.array([0, 0], mask=[x == 1, x == 2]), 1),
    "permuted axes": (lambda x: np.arange(x, x + 24.0).reshape(2, 3, 4).transpose(1, 0, 2), 1),
    "a subclass": (lambda x: np.full((2, 2), x).view(np.recarray), 1),
    "a dict's subclass": (lambda x: Batch(x=torch.tensor(x)), 1),
    "a state setter": (WithSetter, 1),
    "a pickle": (lambda x: pickle.dumps(np.array(x)), 2),
    "a file": (lambda x: in_a_file(x).getvalue(), 2),
}


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
@pytest.mark.parametrize("kind", HIDDEN)
def test_no_array_is_passed_over(diff, tmp_path, kind, protocol):
    make, status = HIDDEN[kind]
    old = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": False}
    for name, x, options in ("a", 1, old), ("same", 1, {}), ("other", 2, {}):
        torch.save({"w": torch.ones(1), "x": make(x)}, tmp_path / name, **options)
    assert diff(tmp_path / "a", tmp_path / "same")[0] == 0
    assert diff(tmp_path / "a", tmp_path / "other")[0] == status


def test_protocol_0_is_refused_by_name(diff, tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "a", pickle_protocol=0)
    assert_trouble(diff(tmp_path / "a", tmp_path / "a"), "a", "protocol 0")


def save_tar(tensors, path):
    """One storage, of which the tensor takes a view."""
    [(key, weight)], main = tensors.items(), io.BytesIO()

    class ById(pickle.Pickler):
        def persistent_id(self, value):
            return "3" if value is weight else None

    class OldParameter:
        def __reduce__(self):
            return nn.Parameter, (weight,)

    def pickled(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    ById(main, 2).dump({key: OldParameter()})
    storage = struct.pack("<qf", weight.numel() + 1, 9) + weight.numpy().tobytes()
    layout = struct.pack("<6q", 2, *weight.shape, *weight.stride(), 0)
    members = {
        "sys_info": pickled({"protocol_version": 1000, "little_endian": True}),
        "pickle": main.getvalue(),
        "tensors": pickled(1, (3, 2, torch.FloatTensor)) + layout,
        "storages": pickled(1, (1, "cpu", torch.FloatStorage))
        + storage
        + pickled([(2, 1, 1, weight.numel())]),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


@pytest.mark.filterwarnings("ignore")
def test_the_tar_format(diff, tmp_path):
    tensors = {"w": torch.arange(6.0).view(2, 3)}
    save_tar(tensors, tmp_path / "old")
    assert torch.load(tmp_path / "old", weights_only=False)["w"].equal(tensors["w"])
    assert diff(tmp_path / "old", tensors)[:2] == (0, "close: all 1 tensor\n")
    assert diff(tmp_path / "old", {"w": -tensors["w"]})[0] == 1


DOUBLED = b")" + b"2\x86" * 60
# Each is a key and a value, added to the dict that the pickle returns.
HARMFUL = {
    "a deep key": (b")" + b"\x85" * 500_000 + b"N", "100 deep"),
    "deep marks": (b"(" * 500_000, "100 deep"),
    "a doubled key": (DOUBLED + b"N", "repeat"),
    "a doubled set": (b"N\x8f(" + DOUBLED + b"\x90", "repeat"),
    "a doubled storage": (b"N" + DOUBLED + b"Q", "10,000 items"),
    "a long key, often": (b"X\0\0\1\0" + b"k" * 2**16 + b"](" + b"}" * 2000 + b"e", "repeat"),
    "endless bytes": (b"N\x96" + struct.pack("<Q", 2**40), "damaged"),
    "no text": (b"NX\0\0\1\0" + b"\xff" * 2**16, "damaged"),
}


@pytest.mark.parametrize("case", HARMFUL)
def test_a_harmful_pickle_gets_one_short_line(diff, tmp_path, case):
    added, cause = HARMFUL[case]

    def edit(name, data):
        return data[:-1] + added + b"s." if name == "data.pkl" else data

    save_zipped_again({"w": torch.ones(1)}, tmp_path / "a", edit=edit)
    result = diff(tmp_path / "a", tmp_path / "a")
    assert_trouble(result, "a", cause)
    assert len(result[2]) < 500


def save_npy(tensors, path):
    with path.open("wb") as file:
        np.save(file, tensors["w"].numpy())


def damaged(data, chance):
    at, length = chance.randrange(len(data)), chance.choice([1, 1, 2, 4, 8])
    other = chance.randrange(len(data))
    new = chance.choice([chance.randbytes(length), b"\xff" * length, data[other : other + length]])
    return data[:at] if chance.random() < 0.1 else data[:at] + new + data[at + len(new) :]


FUZZED = {
    **{name: SAVERS[name] for name in ("torch", "legacy torch", "distributed", "gguf", "npz")},
    "tar": save_tar,
    "npy": save_npy,
    "objects": lambda tensors, path: SAVERS["legacy torch"](
        {**tensors, "m": nn.Linear(1, 1), "a": np.ma.array([1]), "s": np.float32(1)}, path
    ),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("format", FUZZED)
def test_damage_anywhere_gets_a_report_or_one_short_line(diff, tmp_path, format):
    tensors, path, chance = {"w": torch.ones(2, 3)}, tmp_path / "saved", random.Random(0)
    FUZZED[format](tensors, path)
    FUZZED[format](tensors, tmp_path / "sound")
    files = {x: x.read_bytes() for x in (sorted(path.iterdir()) if path.is_dir() else [path])}
    statuses = set()
    for _ in range(60):
        file, data = chance.choice(list(files.items()))
        file.write_bytes(damaged(data, chance))
        status, _, err = diff(path, tmp_path / "sound")
        assert err.count("\n") == (status == 2) and len(err) < 800, err
        assert status != 2 or str(path) in err, err
        statuses.add(status)
        file.write_bytes(data)
    assert 2 in statuses
