"""A reference in a file. Every release must read the format of docs/dev/formats.md."""

import ctypes
import json
import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ..._core.devices import HOST
from ..._core.disk import Destination
from ..._core.judge.layers import Error
from ..._core.precision import precision_of
from ..._core.text import printable
from ..._running.state import State
from ..._weights.sketches import SampledLines
from ..trace.inputs import Inputs
from ..trace.run import CallRecord, LeafRecord, ModuleRecord, Run, WeightRecord
from .live import Noise, ReferenceRun
from .recorded_inputs import Described, check_inputs, described

FORMAT = "torchclose.recording"
FORMAT_VERSION = 1
_PRECISIONS = torch.bfloat16, torch.float16, torch.float32, torch.float64
# The others are stored as their bytes, since not every reader of the format knows them.
_STORED = {*_PRECISIONS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
_LONGEST_HEADER = 100_000_000  # the format's own limit

Json = dict[str, Any]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().to(HOST).resolve_conj().resolve_neg().contiguous()
    return tensor if tensor.dtype in _STORED else tensor.reshape(-1).view(torch.uint8)


def _checksum(stored: torch.Tensor) -> int:
    return zlib.crc32((ctypes.c_ubyte * stored.nbytes).from_address(stored.data_ptr()))


def _precisions(run: Run) -> list[torch.dtype]:
    """Lists the dtypes in which a comparison with any port can count roundings."""
    finest = min(precision_of(record.precision).eps or 1.0 for record in run.records)
    if finest == 1.0:  # only integers
        return []
    return [dtype for dtype in _PRECISIONS if precision_of(dtype).eps >= finest]


class _RecordingWriter:
    """Turns a reference into the manifest, and gathers in `tensors` what the manifest names."""

    def __init__(self, reference: ReferenceRun) -> None:
        self._reference, self._run = reference, reference.run
        self._indices = {record.key: record.index for record in self._run.records}
        self.tensors: dict[str, torch.Tensor] = {}

    def _stored(self, kind: str, tensor: torch.Tensor) -> Json:
        self.tensors[name := f"{kind}.{len(self.tensors)}"] = tensor.clone()
        return {"tensor": name, "dtype": _name(tensor.dtype), "shape": list(tensor.shape)}

    def _value(self, value: LeafRecord) -> Json:
        name = None
        if value.tensor is not None:
            self.tensors[name := f"value.{value.tensor}"] = self._run.read(value.tensor)
        form = {"tensor": name, "dtype": _name(value.dtype), "shape": value.shape}
        return {"path": value.path, "kind": value.kind, **form}

    def _weight(self, weight: WeightRecord) -> Json:
        return {
            "dtype": _name(weight.dtype),
            "shape": weight.shape,
            "is_parameter": weight.is_parameter,
            "is_used": weight.is_used,
            "lines": [self._stored("lines", lines) for lines in weight.sampled_lines.lines],
        }

    def _module(self, module: ModuleRecord, names: list[str]) -> Json:
        return {
            "names": names,
            "class": module.kind,
            "training": module.training,
            "is_idle": module.is_idle,
            "settings": module.settings,
            "weights": {name: self._weight(weight) for name, weight in module.weights.items()},
        }

    def _call(self, record: CallRecord) -> Json:
        return {
            "module": record.module.name,
            "caller": record.parent.index if record.parent else None,
            "precision": _name(record.precision),
            "inputs": [self._value(value) for value in record.inputs],
            "outputs": [self._value(value) for value in record.outputs],
        }

    def _noise(self, measure: Callable[[torch.dtype], Noise]) -> Json:
        return {
            _name(dtype): [
                [self._indices[key], path, error.whole, error.part]
                for (key, path), error in measure(dtype).items()
            ]
            for dtype in _precisions(self._run)
        }

    def manifest(self, inputs: Described) -> Json:
        """Describes the whole run as JSON data. Measuring its noise runs the model again."""
        names: dict[ModuleRecord, list[str]] = {}
        for name, module in self._run.modules.items():
            names.setdefault(module, []).append(name)
        return {
            "inputs": [
                {"path": path, **({"text": x} if isinstance(x, str) else self._stored("input", x))}
                for path, x in inputs.items()
            ],
            "modules": [self._module(*item) for item in names.items()],
            "calls": [self._call(record) for record in self._run.records],
            "output": [self._value(value) for value in self._reference.returned],
            "written": [self._value(value) for value in self._reference.written],
            "noise": self._noise(self._reference.noise),
            "drift": self._noise(self._reference.drift),
        }


def is_recording(file: BinaryIO) -> bool:
    """Tells whether the file is a recording, and so may be replaced.

    One that is damaged or of another version counts too, since the cure is to record it again.
    """
    length = int.from_bytes(file.read(8), "little")
    header = file.read(length) if length <= _LONGEST_HEADER else b""
    return re.search(rf'"format": ?"{re.escape(FORMAT)}"'.encode(), header) is not None


def write_recording(destination: Destination, reference: ReferenceRun, inputs: Inputs) -> None:
    """Measures the reference's noise, and writes the whole file or raises OSError."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    writer = _RecordingWriter(reference)
    manifest = writer.manifest(described(inputs))
    tensors = {name: _storable(x) for name, x in writer.tensors.items()}
    manifest["crc32"] = {name: _checksum(x) for name, x in tensors.items()}
    text = json.dumps(manifest, separators=(",", ":"), allow_nan=False)
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "manifest": text}
    metadata["manifest_crc32"] = str(zlib.crc32(text.encode()))
    try:
        destination.write(lambda draft: save_file(tensors, draft, metadata))
    except SafetensorError as error:  # a full disk, or a run whose description is too long
        raise OSError(
            f"torchclose: could not write {printable(str(destination.path))}: {error}"
        ) from None


class Unusable(ValueError):
    """The file is no recording, or is one that this release cannot read."""

    def __init__(self, path: Path, got: str) -> None:
        super().__init__(
            "torchclose: expected `expected` to be a recording that torchclose.record wrote, but "
            f"{printable(str(path))} {got}"
        )


class _RecordingReader:
    """An open recording, whose tensors are read when they are needed.

    It stays open until `state` is restored, so a newer file of the same name changes nothing.
    """

    def __init__(self, state: State, path: Path) -> None:
        from safetensors import SafetensorError, safe_open

        if path.exists() and not path.is_file():
            raise Unusable(path, "is no regular file")
        try:
            # The library takes only names that are UTF-8. A mapped file would crash the process
            # if it were cut short meanwhile.
            with path.open("rb") as opened:
                self._file = safe_open(f"/dev/fd/{opened.fileno()}", "pt", backend="pread")
        except SafetensorError:
            raise Unusable(path, "is no safetensors file, or is damaged") from None
        state.on_restore(self._file.__exit__, None, None, None)
        self._path, self._library_error = path, SafetensorError
        self._sizes: dict[str, int] = {}  # in bytes, of the tensors whose checksums are right
        self._numbers: dict[tuple[str, torch.dtype], int] = {}
        self._tensors: list[tuple[str, torch.dtype]] = []

    def damaged(self, how: str) -> Unusable:
        return Unusable(self._path, f"is damaged: {how}. Record it again.")

    def manifest(self) -> str:
        """Returns the text of the manifest, once its format, version and checksum are checked."""
        metadata = self._file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise Unusable(self._path, "is another kind of safetensors file, such as a checkpoint")
        if (version := str(metadata.get("format_version"))) != str(FORMAT_VERSION):
            raise Unusable(
                self._path,
                f"has format_version {printable(version):.20}, and this torchclose reads only "
                f"{FORMAT_VERSION}. Update torchclose, or record it again with this release.",
            )
        text = str(metadata.get("manifest"))
        if str(zlib.crc32(text.encode(errors="replace"))) != metadata.get("manifest_crc32"):
            raise self.damaged("its manifest does not match its checksum")
        return text

    def _dtype(self, name: str) -> torch.dtype:
        if not isinstance(dtype := vars(torch).get(name), torch.dtype):
            raise Unusable(self._path, f"has the dtype {name!r:.40}, which this torch lacks")
        return dtype

    def _stored(self, name: str) -> torch.Tensor:
        try:
            return self._file.get_tensor(name).reshape(-1)  # type: ignore[no-any-return]
        except self._library_error:
            raise self.damaged(f"the tensor {name!r} cannot be read") from None

    def _read(self, number: int) -> torch.Tensor:
        name, dtype = self._tensors[number]
        stored = self._stored(name)
        return stored.view(dtype) if len(stored) else stored.to(dtype)

    def _value(self, entry: Json) -> LeafRecord:
        shape, dtype, number = tuple(entry["shape"]), self._dtype(entry["dtype"]), None
        if (name := entry["tensor"]) is not None:
            if self._sizes[name] != math.prod(shape) * dtype.itemsize or min(shape, default=0) < 0:
                raise self.damaged(f"the tensor {name!r} has the wrong size")
            number = self._numbers.setdefault((name, dtype), len(self._tensors))
            self._tensors[number : number + 1] = [(name, dtype)]
        path, kind = tuple(entry.get("path", ())), entry.get("kind", "item")
        return LeafRecord(path, kind, shape, dtype, number)

    def _tensor(self, value: LeafRecord) -> torch.Tensor:
        assert value.tensor is not None
        return self._read(value.tensor).view(value.shape)

    def _weight(self, entry: Json) -> WeightRecord:
        shape, lines = tuple(entry["shape"]), [self._value(x) for x in entry["lines"]]

        def sampled_lines() -> SampledLines:
            return SampledLines(shape, tuple(map(self._tensor, lines)))

        facts = entry["is_parameter"], sampled_lines if lines else None, entry.get("is_used", False)
        return WeightRecord(shape, self._dtype(entry["dtype"]), *facts)

    def _run(self, manifest: Json) -> Run:
        run, numbers = Run({}, [], self._read), dict[str, int]()
        for entry in manifest["modules"]:
            weights = {name: self._weight(x) for name, x in entry["weights"].items()}
            facts = entry["class"], weights, entry["training"], entry["is_idle"]
            module = ModuleRecord(entry["names"][0], *facts, dict(entry.get("settings", {})))
            run.modules.update(dict.fromkeys(entry["names"], module))
        for index, entry in enumerate(manifest["calls"]):
            module = run.modules[entry["module"]]
            number = numbers[module.name] = numbers.get(module.name, -1) + 1
            parent = run.records[entry["caller"]] if index else None
            inputs, outputs = ([*map(self._value, entry[x])] for x in ("inputs", "outputs"))
            precision = self._dtype(entry["precision"])
            record = CallRecord(module, number, index, parent, precision, inputs, outputs)
            run.records.append(record)
            if parent:
                parent.children.append(record)
        return run

    def _noise(self, run: Run, tables: Json) -> Callable[[torch.dtype], Noise]:
        found = {
            self._dtype(name): {
                (run.records[index].key, tuple(path)): Error(float(whole), float(part))
                for index, path, whole, part in rows
            }
            for name, rows in tables.items()
        }
        return lambda dtype: found.get(dtype, {})

    def reference(self, manifest: Json) -> tuple[ReferenceRun, Described]:
        """Checks the checksum of every tensor, and returns the run with its recorded inputs."""
        for name, expected in manifest["crc32"].items():
            if _checksum(stored := self._stored(name)) != expected:
                raise self.damaged(f"the tensor {name!r} does not match its checksum")
            self._sizes[name] = stored.nbytes
        run = self._run(manifest)
        inputs: Described = {
            tuple(x["path"]): str(x["text"]) if "text" in x else self._tensor(self._value(x))
            for x in manifest["inputs"]
        }
        noise, drift = (self._noise(run, manifest[kind]) for kind in ("noise", "drift"))
        returned, written = (
            [*map(self._value, x)] for x in (manifest["output"], manifest.get("written", ()))
        )
        return ReferenceRun(run, returned, written, noise, drift), inputs


def open_recording(state: State, path: Path, inputs: Inputs) -> ReferenceRun:
    """Opens a recording, which can be read until `state` is restored.

    It raises ValueError if the file is unusable, or was recorded with other inputs.
    """
    file = _RecordingReader(state, path)
    text = file.manifest()
    try:
        reference, recorded = file.reference(json.loads(text))
        if reference.run.records[0].key != ("", 0):
            raise ValueError("the first call is not the model's")
    except Unusable:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise file.damaged("its header does not describe a run") from error
    check_inputs(inputs, recorded, str(path))
    return reference
