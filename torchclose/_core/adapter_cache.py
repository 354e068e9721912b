"""Compiles an adapter for a torch that the package has none for, once for all processes."""

import contextlib
import fcntl
import os
import shutil
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .compiler import BINDING, KERNELS, OPERATORS, Builder, Torch, digest

_CHECKSUM = "checksum"


def adapter_for(torch: Torch, built: Path, with_cuda: bool) -> Path:
    """Returns the folder of an adapter between `torch` and the kernel library in `built`.

    It compiles the adapter into the user's cache if none is there. It raises BuildError if that
    fails, and OSError if the cache cannot be written.
    """
    sources = sorted(path for path in (built / "csrc").rglob("*") if path.is_file())
    key = digest(torch, built, with_cuda, BINDING, *map(Path.read_bytes, sources))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    folder = cache / "torchclose" / "adapters" / f"torch{torch.version}-{key}"
    if _is_whole(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The system releases this kind of lock when its holder dies.
    with open(f"{folder}.lock", "a") as lock:
        with contextlib.suppress(OSError):  # without locks, each process builds for itself
            fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in folder.parent.glob(f"{folder.name}.partial-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            _build(torch, built, with_cuda, folder)
    return folder


def _checksum(folder: Path) -> bytes:
    return str([zlib.crc32((folder / x).read_bytes()) for x in (OPERATORS, BINDING)]).encode()


def _is_whole(folder: Path) -> bool:
    """Whether an adapter matches its checksum. Loading one that is cut short could crash."""
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    except OSError:
        return False


def _build(torch: Torch, built: Path, with_cuda: bool, folder: Path) -> None:
    with (
        tempfile.TemporaryDirectory(prefix=f"{folder.name}.partial-", dir=folder.parent) as scratch,
        ThreadPoolExecutor() as pool,
    ):
        builder = Builder(built / "csrc", Path(scratch))
        objects = builder.compile_adapter(pool, torch, with_cuda)
        print(
            f"torchclose: compiling an adapter for torch {torch.version} into {folder.parent}. "
            "This happens once, and takes about a minute.",
            file=sys.stderr,
            flush=True,
        )
        result, search = Path(scratch, "adapter"), [str(built), str(torch.folder / "lib")]
        builder.link_adapter([x.result() for x in objects], torch, built / KERNELS, result, search)
        (result / _CHECKSUM).write_bytes(_checksum(result))
        # In one step, so that no process ever sees half an adapter.
        try:
            result.rename(folder)
        except OSError:
            if not _is_whole(folder):
                raise
