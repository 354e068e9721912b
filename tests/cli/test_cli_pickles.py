"""What training leaves: torch.save files with more than tensors, and distributed checkpoints."""

import argparse
import collections
import dataclasses
import enum
import json
import os
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support.checkpoints import SAVERS, assert_trouble, diff_fixture, weights  # noqa: F401

WAYS = {
    "zip": {},
    "protocol 5": {"pickle_protocol": 5},
    "legacy": {"_use_new_zipfile_serialization": False},
}


class Stage(enum.Enum):
    FIT = 1
    TEST = 2


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__.update(items)


@dataclasses.dataclass(slots=True)
class Average:
    decay: float
    shadow: list


Moments = collections.namedtuple("Moments", "mean variance")


def training_state(x):
    config = types.SimpleNamespace(depth=x)
    config.child = types.SimpleNamespace(parent=config)
    return {
        "args": argparse.Namespace(
            lr=x / 10, out=Path(f"run{x}"), stage=Stage(x), dtype=torch.half
        ),
        "best": np.float32(x / 2),
        "config": config,
        "history": collections.deque([x], maxlen=3),
        "hyper": Attributes(prior=torch.full((2,), x)),
        "ema": Average(0.5, [torch.full((2,), x)]),
        "moments": Moments(torch.ones(2), torch.full((2,), x)),
        "state": collections.defaultdict(list, seen=torch.tensor(x)),
        "none": np.zeros((0, 2)),
        "counts": np.asfortranarray(np.array([[1, 2, 3], [4, x, 6]], ">i4")),
    }


@pytest.mark.parametrize("way", WAYS)
def test_tensors_and_values_are_found_within_objects(diff, tmp_path, way):
    for x in (1, 2):
        torch.save(training_state(x), tmp_path / str(x), **WAYS[way])
    report = json.loads(diff(tmp_path / "1", tmp_path / "2", "--json")[1])
    assert {value["key"]: value["b"] for value in report["values"]} == {
        "args.lr": "0.2",
        "args.out": f"{type(Path()).__module__}.PosixPath('run2')",
        "args.stage": "test_cli_pickles.Stage(2)",
        "best": "1.0",
        "config.depth": "2",
        "history.0": "2",
    }
    tensors = {
        "hyper.prior": torch.full((2,), 2),
        "ema.shadow.0": torch.full((2,), 2),
        "moments.0": torch.ones(2),
        "moments.1": torch.full((2,), 2),
        "state.seen": torch.tensor(2),
        "none": torch.zeros(0, 2),
        "counts": torch.tensor([[1, 2, 3], [4, 2, 6]]),
    }
    assert diff(tmp_path / "2", tensors)[0] == 0
    assert diff(tmp_path / "1", tensors)[1].endswith("different: 5 of 7 tensors\n")


@pytest.mark.parametrize("way", WAYS)
def test_a_pickled_module_has_the_keys_of_its_state_dict(diff, tmp_path, way):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    torch.save(model, tmp_path / "model", **WAYS[way])
    assert diff(tmp_path / "model", model.state_dict())[1].endswith("close: all 7 tensors\n")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS)
def test_every_kind_of_tensor_is_what_was_saved(diff, tmp_path, way):
    flat = torch.arange(24.0)
    kinds = {
        "view": flat[3:15].view(3, 4).T,
        "same storage": flat[::5],
        "empty": torch.empty(0, 3),
        "bool": flat > 7,
        "bfloat16": flat[:3].bfloat16(),
        "unaligned": flat.double(),
        "conjugate": torch.complex(flat, flat).conj(),
        "csr": flat.view(4, 6).to_sparse_csr(),
        "parameter": torch.nn.Parameter(flat + 1),
        "float8": flat.to(torch.float8_e4m3fn),
    }
    torch.save(kinds, tmp_path / "kinds", **WAYS[way])
    plain = {k: v.detach().to_dense().resolve_conj().contiguous().clone() for k, v in kinds.items()}
    assert diff(tmp_path / "kinds", plain, "--atol=0", "--rtol=0", "--check-dtype")[:2] == (
        0,
        "close: all 10 tensors\n",
    )


def test_a_file_without_checksums(diff):
    torch.serialization.set_crc32_options(False)
    try:
        assert diff(weights(), weights(), saver=torch.save)[0] == 0
    finally:
        torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize("way", WAYS)
def test_nothing_that_a_file_names_is_called_or_imported(diff, tmp_path, monkeypatch, way):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "mine.py").write_text("class Mine: pass")
    monkeypatch.syspath_prepend(tmp_path)
    content = {"w": torch.ones(1), "x": MakesAFolder(), "y": __import__("mine").Mine()}
    torch.save(content, tmp_path / "a", **WAYS[way])
    del sys.modules["mine"]
    assert diff(tmp_path / "a", {"w": torch.ones(1)})[0] == 0
    (tmp_path / "step").mkdir()
    (tmp_path / "step/.metadata").write_bytes(pickle.dumps(MakesAFolder()))
    assert_trouble(diff(tmp_path / "step", weights()), ".metadata", "damaged")
    assert not (tmp_path / "ran").exists() and "mine" not in sys.modules


def save_in_chunks(folder, whole, boxes):
    """As ranks do that each hold a box of the tensor."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import metadata, planner

    class Boxes(checkpoint.DefaultSavePlanner):
        def create_local_plan(self):
            properties = metadata.TensorProperties(whole.dtype)
            chunks = [metadata.ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
            self.plan = checkpoint.SavePlan(
                [
                    checkpoint.WriteItem(
                        metadata.MetadataIndex("w", chunk.offsets),
                        planner.WriteItemType.SHARD,
                        tensor_data=planner.TensorWriteData(chunk, properties, whole.shape),
                    )
                    for chunk in chunks
                ],
                planner_data={},
            )
            return self.plan

        def resolve_data(self, item):
            (row, column), (rows, columns) = dataclasses.astuple(item.tensor_data.chunk)
            return whole[row : row + rows, column : column + columns].clone()

    writer = checkpoint.FileSystemWriter(folder, thread_count=2)
    checkpoint.save({"w": whole}, storage_writer=writer, planner=Boxes(), no_dist=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_chunks_are_put_together(diff, tmp_path):
    whole, folder = weights()["d"], tmp_path / "step"
    save_in_chunks(folder, whole, [((20, 0), (28, 64)), ((0, 9), (20, 55)), ((0, 0), (20, 9))])
    assert diff(folder, {"w": whole})[:2] == (0, "close: all 1 tensor\n")
    assert diff(folder / ".metadata", {"w": whole.flip(0)})[0] == 1
    assert_trouble(diff(folder / "__0_1.distcp", {"w": whole}), "__0_1.distcp", ".metadata")

    index = pickle.loads((folder / ".metadata").read_bytes())
    index.storage_data = {k: v for k, v in index.storage_data.items() if k.offset != (0, 0)}
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    assert_trouble(diff(folder, {"w": whole}), ".metadata", "do not cover")
    os.truncate(folder / "__0_0.distcp", 100)
    assert_trouble(diff(folder, {"w": whole}), "__0_0.distcp", "truncated")
    (folder / ".metadata").unlink()
    assert_trouble(diff(folder, {"w": whole}), ".distcp", ".metadata")


def test_a_shard_may_have_chunks_of_one_size(diff, tmp_path):
    """A recent zipfile would find the first chunk's directory where it looks for the second's."""
    layers = {f"layer{i}": torch.full((8, 8), float(i)) for i in range(3)}
    SAVERS["distributed"](layers, tmp_path / "a")
    torch.save(layers, tmp_path / "b")
    assert diff(tmp_path / "a", tmp_path / "b")[:2] == (0, "close: all 3 tensors\n")


def test_a_distributed_checkpoint_has_values_and_may_have_stale_shards(diff, tmp_path):
    for name, step in (("a", 1), ("b", 2)):
        SAVERS["distributed"]({"model": weights(), "step": step}, tmp_path / name)
    assert diff(tmp_path / "a", tmp_path / "b")[:2] == (
        1,
        "value: step is 1 in A and 2 in B\n\ndifferent: 0 of 4 tensors, 1 value\n",
    )
    (tmp_path / "a/__7_0.distcp").write_bytes((tmp_path / "b/__0_0.distcp").read_bytes())
    status, out, _ = diff(tmp_path / "a", tmp_path / "b", "--ignore", "step")
    assert status == 2 and "not compared: __7_0.distcp" in out
