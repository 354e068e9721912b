"""A model in several files is one model, and several saves in one file are all compared."""

import gguf
import numpy as np
import pytest
import torch
from support.checkpoints import (
    SAVERS,
    assert_trouble,
    diff_fixture,  # noqa: F401
    weights,
)

KEY_HEADS = [2, 4, 1, 2]
RENAME = "--rename", r"blk\.(\d)\.attn_(.)", r"layers.\1.self_attn.\2_proj"


def original():
    generator = torch.Generator().manual_seed(0)
    return {
        f"layers.{layer}.self_attn.{name}_proj.weight": torch.randn(
            8 * heads, 32, generator=generator
        )
        for layer, key_heads in enumerate(KEY_HEADS)
        for name, heads in (("q", 4), ("k", key_heads), ("v", key_heads))
    }


def converted(folder, architecture="llama", forgotten=(), per_file=5):
    folder.mkdir()
    writer = gguf.GGUFWriter(folder / "m.gguf", architecture, split_max_tensors=per_file)
    writer.add_head_count(4)
    writer.add_head_count_kv(KEY_HEADS)
    for key, weight in original().items():
        layer, name = int(key[7]), key[19]
        if name != "v" and layer not in forgotten:
            heads = range(0, len(weight), 8)
            weight = weight[[head + row for head in heads for row in (0, 4, 1, 5, 2, 6, 3, 7)]]
        writer.add_tensor(f"blk.{layer}.attn_{name}.weight", weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.iterdir())


@pytest.mark.parametrize("architecture", ["llama", "deci", "arctic", "granitehybrid"])
def test_any_file_of_a_split_gguf_stands_for_the_model(diff, tmp_path, architecture):
    files = converted(tmp_path / "split", architecture)
    for path in files[0], files[2], tmp_path / "split":
        assert diff(path, original(), *RENAME)[1].endswith("close: all 12 tensors\n")
    [whole] = converted(tmp_path / "whole", architecture, per_file=0)
    assert diff(files[0], whole)[1] == "close: all 12 tensors\n"


def test_a_split_gguf_that_is_incomplete(diff, tmp_path):
    first, second, third = converted(tmp_path / "split")
    third.write_bytes(second.read_bytes())
    assert diff(first, original())[0] == 2
    third.unlink()
    assert_trouble(diff(first, original()), first, "of which the folder has 2")
    renamed = first.rename(tmp_path / "model.gguf")
    assert_trouble(diff(renamed, original()), renamed, "one of 3 files")


@pytest.mark.parametrize("forgotten", [(0, 1, 2, 3), (2, 3)])
def test_a_converter_that_forgot_to_interleave(diff, tmp_path, forgotten):
    path = converted(tmp_path / "split", forgotten=forgotten)[0]
    for pair, flags in ((path, original()), RENAME), ((original(), path), ["--by-content"]):
        status, out, _ = diff(*pair, *flags)
        assert status == 1 and f"has Hugging Face's order for {2 * len(forgotten)} tensors" in out


def test_interleaved_pieces_of_a_fused_weight(diff, tmp_path):
    pieces = list(original().values())
    fused = {f"layers.{at}.W_pack": torch.cat(pieces[3 * at : 3 * at + 3]) for at in range(4)}
    path = converted(tmp_path / "split", "baichuan")[0]
    assert diff(path, fused, "--by-content")[0] == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_ranks_that_each_wrote_their_own_metadata(diff, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def save(folder, copies):
        for rank, copy in enumerate(copies):
            torch.distributed.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
            try:
                piece = whole["w"].chunk(2)[rank].clone()
                sharded = DTensor.from_local(piece, init_device_mesh("cpu", (2,)), [Shard(0)])
                state = {"w": sharded, "gain": copy, "step": 3}
                checkpoint.save(state, checkpoint_id=folder, use_collectives=False)
            finally:
                torch.distributed.destroy_process_group()
        return folder

    whole = {"w": weights()["d"], "gain": torch.ones(4)}
    folder = save(tmp_path / "right", [torch.ones(4), torch.ones(4)])
    for path in folder, folder / "__1.metadata":
        assert diff(path, whole)[1].endswith("close: all 2 tensors\n")
    (folder / "__1.metadata").unlink()
    assert diff(folder, whole)[0] == 2
    status, out, _ = diff(save(tmp_path / "apart", [torch.ones(4), torch.zeros(4)]), whole)
    assert status == 1 and "only in A: __1_0.distcp/gain" in out


def saved_by_two_ranks(whole, dim, make_writer):
    """The plans and files of each rank in turn, as `save` would have them made at once."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import metadata, planner

    class Local(checkpoint.DefaultSavePlanner):
        def resolve_data(self, item):
            chunk = item.tensor_data.chunk
            return whole[item.index.fqn].narrow(dim, chunk.offsets[dim], chunk.sizes[dim]).clone()

    def item(key, tensor, rank):
        pieces = tensor.chunk(2, dim)
        corner = torch.Size(rank * pieces[0].shape[dim] * (at == dim) for at in range(2))
        chunk = metadata.ChunkStorageMetadata(corner, pieces[rank].shape)
        data = planner.TensorWriteData(chunk, metadata.TensorProperties(tensor.dtype), tensor.shape)
        index = metadata.MetadataIndex(key, corner)
        return checkpoint.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)

    writer, local = make_writer(checkpoint), Local(flatten_state_dict=False)
    plans = [checkpoint.SavePlan([item(*x, rank) for x in whole.items()]) for rank in range(2)]
    writer.set_up_storage_writer(True)
    plans, index = local.create_global_plan([writer.prepare_local_plan(x) for x in plans])
    written = [writer.write_data(x, local).wait() for x in writer.prepare_global_plan(plans)]
    writer.finish(index, written)


WRITERS = {
    "slices": lambda dcp, path: dcp.HuggingFaceStorageWriter(str(path), save_distributed=True),
    "in two files each": lambda dcp, path: dcp.HuggingFaceStorageWriter(
        str(path), {"a.w": 1, "a.b": 2, "c.w": 2, "d": 1}, save_distributed=True
    ),
    "consolidated too": lambda dcp, path: dcp.HuggingFaceStorageWriter(
        str(path), save_distributed=True, enable_consolidation=True
    ),
    "with an index": lambda dcp, path: dcp.FileSystemWriter(
        path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("writer", WRITERS)
def test_ranks_that_wrote_safetensors(diff, tmp_path, writer, dim):
    whole, folder = {**weights(), "d": weights()["d"][:7, :5].bfloat16()}, tmp_path / "step"
    saved_by_two_ranks(whole, dim, lambda dcp: WRITERS[writer](dcp, folder))
    status, out, _ = diff(folder, whole, "--check-dtype")
    assert status == 0, out
    whole["c.w"][-1, -1] += 1
    assert "1 / 3072" in diff(folder, whole)[1]
    whole["c.w"][-1, -1] = weights()["c.w"][-1, -1]
    for path in sorted(folder.rglob("shard-00001-*")) or [folder / "__0_0.distcp"]:
        path.unlink()
    assert diff(folder, whole)[0] == 2


APPEND = {
    "npy": lambda file, x: np.save(file, np.full(4, x)),
    "legacy": lambda file, x: SAVERS["legacy torch"]({"x": torch.full((4,), x)}, file),
    "zip": lambda file, x: torch.save({"x": torch.full((4,), x)}, file),
    "bytes": lambda file, x: file.write(np.full(4, x).tobytes()),
}


@pytest.mark.parametrize("first", ["npy", "legacy torch", "torch", "npz", "gguf", "safetensors"])
@pytest.mark.parametrize("second", APPEND)
def test_what_was_appended_is_not_passed_over(diff, tmp_path, first, second):
    def save_npy(tensors, path):
        with path.open("wb") as file:
            np.save(file, tensors["d"].numpy())

    for name, x in ("a", 1.0), ("b", 2.0):
        {**SAVERS, "npy": save_npy}[first](weights(), tmp_path / name)
        with (tmp_path / name).open("ab") as file:
            APPEND[second](file, x)
    status, out, _ = diff(tmp_path / "a", tmp_path / "b")
    is_read = first in ("npy", "legacy torch", "gguf")
    if is_read and second in ("npy", "legacy"):
        assert status == 1 and out.splitlines()[1].startswith("#2")
    else:
        assert status == 2
    assert diff(tmp_path / "a", tmp_path / "a")[0] == (0 if is_read else 2)
