"""record: runs a reference, and writes all that a later comparison needs of it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._core.disk import Destination
from .._running.state import State, restoring
from .arguments import check_model, checked_inputs, checked_path
from .check.output import check_output
from .reference.live import run_reference
from .reference.recording import is_recording, write_recording
from .trace.inputs import Inputs
from .trace.progress import shown_progress
from .trace.runner import Runner


def _record(state: State, model: nn.Module, path: Path, inputs: Inputs) -> None:
    # First, so that a bad path costs no run.
    destination = Destination(path, "a recording", is_recording)
    runner = Runner(state, model, inputs, shown_progress(state, "record"))
    reference = run_reference(runner, runner.alone("running the reference"))
    check_output("model", reference.returned)
    write_recording(destination, reference, inputs)


def record(
    model: nn.Module,
    path: str | os.PathLike[str],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Writes a reference's run to a file, which `compare_modules` takes in place of the model.

    The port can then be checked in another process or environment, without the reference's code or
    weights. The file is in the safetensors format, and appears whole or not at all. The model, the
    inputs and the random state are left as they were.

    Args:
        model: The reference.
        path: The file to write. Only an earlier recording or an empty file is replaced.
        args: The model's positional arguments, or one tensor. The comparison needs the same ones.
        kwargs: Its keyword arguments.

    Returns:
        None.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The model has no weights yet, or returns no tensor.
        OSError: The file cannot be written, or is of another kind.

    Example:
        >>> import copy, tempfile, torch, torchclose
        >>> reference, x = torch.nn.Sequential(torch.nn.Linear(16, 4)), torch.randn(8, 16)
        >>> port = copy.deepcopy(reference).bfloat16()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     torchclose.record(reference, f"{folder}/reference.safetensors", x)
        ...     bool(torchclose.compare_modules(port, f"{folder}/reference.safetensors", x))
        True
    """
    check_model("model", model)
    restoring(_record, model, checked_path(path), checked_inputs(args, kwargs))
