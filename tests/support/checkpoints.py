"""Checkpoints in every format, and a fixture that runs `torchclose diff` on them."""

import json
import shlex
import warnings
import zipfile

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from torchclose._cli.main import main


def weights():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(48, 64, generator=generator) for name in ("a.w", "a.b", "c.w", "d")}


def model(layers=12):
    """As just initialized: the gains of its norms are all alike."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"attn.q": 32, "attn.k": 32, "attn.v": 32, "mlp.up": 64, "mlp.down": 64}
    tensors = {
        "embed.weight": torch.randn(50, 32, generator=generator),
        "ln.weight": torch.ones(32),
    }
    for layer in range(layers):
        for name, rows in shapes.items():
            tensors[f"layers.{layer}.{name}.weight"] = torch.randn(rows, 32, generator=generator)
        tensors.update({f"layers.{layer}.ln_{at}.weight": torch.ones(32) for at in (1, 2)})
    return tensors


def suggested(report):
    """The flags that it prints, as a shell would read them."""
    flags = report.split("To match them, add")[1].split("\n\n")[0]
    return shlex.split(flags.replace("\\\n", ""))


def save_gguf(tensors, path, kind=gguf.GGMLQuantizationType.F32, values=None, architecture="llama"):
    writer = gguf.GGUFWriter(path, architecture)
    adders = {int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in (values or {}).items():
        adders[type(value)](key, value)
    for key, tensor in tensors.items():
        if isinstance(tensor, np.ndarray):
            writer.add_tensor(key, tensor, raw_dtype=kind)
        elif tensor.dim() == 1 or key.endswith(".bias"):
            writer.add_tensor(key, tensor.numpy())
        else:
            writer.add_tensor(key, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_distributed(tensors, folder):
    from torch.distributed.checkpoint import save

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is only one process
        save(tensors, checkpoint_id=folder, no_dist=True)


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


def save_zipped_again(tensors, path, compression=zipfile.ZIP_STORED, edit=lambda name, data: data):
    torch.save(tensors, path)
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, edit(name.split("/", 1)[1], data))


def _big_endian(name, data):
    if name.startswith("data/"):
        return np.frombuffer(data, "<f4").astype(">f4").tobytes()
    return b"big" if name == "byteorder" else data


SAVERS = {
    "safetensors": save_file,
    "shards": save_shards,
    "torch": torch.save,
    "nested": save_nested,
    "unaligned torch": save_zipped_again,
    "deflated torch": lambda *args: save_zipped_again(*args, zipfile.ZIP_DEFLATED),
    "big-endian torch": lambda *args: save_zipped_again(*args, edit=_big_endian),
    "legacy torch": lambda *args: torch.save(*args, _use_new_zipfile_serialization=False),
    "distributed": save_distributed,
    "gguf": save_gguf,
    "npz": save_npz,
    "odd npz": lambda *args: save_npz(
        *args, np.savez_compressed, lambda x: np.asfortranarray(x.astype(">f4"))
    ),
}


@pytest.fixture(name="diff")
def diff_fixture(tmp_path, capsys):
    def run(a, b, *flags, saver=save_file):
        paths = []
        for name, content, save in (("A", a, saver), ("B", b, save_file)):
            paths.append(tmp_path / name if isinstance(content, dict) else content)
            if isinstance(content, dict):
                save(content, paths[-1])
        status = main(["diff", *map(str, paths), *map(str, flags)])
        return status, *capsys.readouterr()

    return run


def assert_trouble(result, path, cause):
    status, out, err = result
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert str(path) in err and cause in err, err
