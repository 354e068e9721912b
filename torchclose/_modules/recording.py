"""A reference in a file. docs/porting.md describes the format, which every release must read."""

import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from .._core.disk import Destination
from .._core.precision import precision_of
from .._core.text import printable
from .._running.state import State
from .._weights.sketches import Outline
from .error import Error
from .inputs import Inputs
from .recorded_inputs import Described, check_inputs, described
from .runs import Module, Noise, OwnWeight, Record, ReferenceRun, Run, Slot
from .tensor_file import MAX_HEADER, TensorFile, Unusable, checksum, write_tensors

FORMAT = "torchclose.recording"
FORMAT_VERSION = 1
_PRECISIONS = torch.bfloat16, torch.float16, torch.float32, torch.float64

Json = dict[str, Any]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _precisions(run: Run) -> list[torch.dtype]:
    """Those in which a comparison with any port can count roundings."""
    finest = min(precision_of(record.precision).eps or 1.0 for record in run.records)
    if finest == 1.0:  # only integers
        return []
    return [dtype for dtype in _PRECISIONS if precision_of(dtype).eps >= finest]


class _RecordingWriter:
    def __init__(self, reference: ReferenceRun) -> None:
        self._reference, self._run = reference, reference.run
        self._indices = {record.key: record.index for record in self._run.records}
        self.tensors: dict[str, torch.Tensor] = {}

    def _stored(self, kind: str, tensor: torch.Tensor) -> Json:
        self.tensors[name := f"{kind}.{len(self.tensors)}"] = tensor
        return {"tensor": name, "dtype": _name(tensor.dtype), "shape": list(tensor.shape)}

    def _value(self, value: Slot) -> Json:
        name = None
        if value.tensor is not None:
            self.tensors[name := f"value.{value.tensor}"] = self._run.read(value.tensor)
        form = {"tensor": name, "dtype": _name(value.dtype), "shape": value.shape}
        return {"path": value.path, "kind": value.kind, **form}

    def _weight(self, weight: OwnWeight) -> Json:
        return {
            "dtype": _name(weight.dtype),
            "shape": weight.shape,
            "is_parameter": weight.is_parameter,
            "lines": [self._stored("lines", lines) for lines in weight.outline.lines],
        }

    def _module(self, module: Module, names: list[str]) -> Json:
        return {
            "names": names,
            "class": module.kind,
            "training": module.training,
            "is_idle": module.is_idle,
            "weights": {name: self._weight(weight) for name, weight in module.weights.items()},
        }

    def _call(self, record: Record) -> Json:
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
        names: dict[Module, list[str]] = {}
        for name, module in self._run.modules.items():
            names.setdefault(module, []).append(name)
        manifest = {
            "inputs": [
                {"path": path, **({"text": x} if isinstance(x, str) else self._stored("input", x))}
                for path, x in inputs.items()
            ],
            "modules": [self._module(*item) for item in names.items()],
            "calls": [self._call(record) for record in self._run.records],
            "output": [self._value(value) for value in self._reference.own_output],
            "written": [self._value(value) for value in self._reference.written],
            "noise": self._noise(self._reference.noise),
            "drift": self._noise(self._reference.drift),
        }
        return {**manifest, "crc32": {name: checksum(x) for name, x in self.tensors.items()}}


def is_recording(file: BinaryIO) -> bool:
    """Also one that is damaged or of another version, since the cure is to record it again."""
    length = int.from_bytes(file.read(8), "little")
    header = file.read(length) if length <= MAX_HEADER else b""
    return re.search(rf'"format": ?"{re.escape(FORMAT)}"'.encode(), header) is not None


def write_recording(destination: Destination, reference: ReferenceRun, inputs: Inputs) -> None:
    writer = _RecordingWriter(reference)
    manifest = json.dumps(
        writer.manifest(described(inputs)), separators=(",", ":"), allow_nan=False
    )
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "manifest": manifest,
        "manifest_crc32": str(zlib.crc32(manifest.encode())),
    }
    destination.write(lambda draft: write_tensors(draft, writer.tensors, metadata))


def _manifest(file: TensorFile) -> str:
    metadata = file.metadata
    if metadata.get("format") != FORMAT:
        raise Unusable(file.path, "is another kind of safetensors file, such as a checkpoint")
    if (version := str(metadata.get("format_version"))) != str(FORMAT_VERSION):
        raise Unusable(
            file.path,
            f"has format_version {printable(version):.20}, and this torchclose reads only "
            f"{FORMAT_VERSION}. Update torchclose, or record it again with this release.",
        )
    text = str(metadata.get("manifest"))
    if str(zlib.crc32(text.encode(errors="replace"))) != metadata.get("manifest_crc32"):
        raise file.damaged("its manifest does not match its checksum")
    return text


class _RecordingReader:
    def __init__(self, file: TensorFile) -> None:
        self._file = file
        self._numbers: dict[tuple[str, torch.dtype], int] = {}
        self._tensors: list[tuple[str, torch.dtype]] = []

    def _dtype(self, name: str) -> torch.dtype:
        if not isinstance(dtype := vars(torch).get(name), torch.dtype):
            raise Unusable(self._file.path, f"has the dtype {name!r:.40}, which this torch lacks")
        return dtype

    def _read(self, number: int) -> torch.Tensor:
        return self._file.read(*self._tensors[number])

    def _value(self, entry: Json) -> Slot:
        shape, dtype, number = tuple(entry["shape"]), self._dtype(entry["dtype"]), None
        if (name := entry["tensor"]) is not None:
            self._file.check_size(name, shape, dtype)
            number = self._numbers.setdefault((name, dtype), len(self._tensors))
            self._tensors[number : number + 1] = [(name, dtype)]
        return Slot(tuple(entry.get("path", ())), entry.get("kind", "item"), shape, dtype, number)

    def _tensor(self, value: Slot) -> torch.Tensor:
        assert value.tensor is not None
        return self._read(value.tensor).view(value.shape)

    def _weight(self, entry: Json) -> OwnWeight:
        shape, lines = tuple(entry["shape"]), [self._value(x) for x in entry["lines"]]

        def outline() -> Outline:
            return Outline(shape, tuple(map(self._tensor, lines)))

        dtype = self._dtype(entry["dtype"])
        return OwnWeight(shape, dtype, entry["is_parameter"], outline if lines else None)

    def _run(self, manifest: Json) -> Run:
        run, numbers = Run({}, [], self._read), dict[str, int]()
        for entry in manifest["modules"]:
            weights = {name: self._weight(x) for name, x in entry["weights"].items()}
            facts = entry["class"], weights, entry["training"], entry["is_idle"]
            run.modules.update(dict.fromkeys(entry["names"], Module(entry["names"][0], *facts)))
        for index, entry in enumerate(manifest["calls"]):
            module = run.modules[entry["module"]]
            number = numbers[module.name] = numbers.get(module.name, -1) + 1
            parent = run.records[entry["caller"]] if index else None
            inputs, outputs = ([*map(self._value, entry[x])] for x in ("inputs", "outputs"))
            precision = self._dtype(entry["precision"])
            run.records.append(Record(module, number, index, parent, precision, inputs, outputs))
            if parent:
                parent.children.append(run.records[-1])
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
        for name, expected in manifest["crc32"].items():
            self._file.verify(name, expected)
        run = self._run(manifest)
        inputs: Described = {
            tuple(x["path"]): str(x["text"]) if "text" in x else self._tensor(self._value(x))
            for x in manifest["inputs"]
        }
        noise, drift = (self._noise(run, manifest[kind]) for kind in ("noise", "drift"))
        returned, written = manifest["output"], manifest.get("written", ())
        slots = [*map(self._value, returned)], [*map(self._value, written)]
        return ReferenceRun(run, slots[0], noise, drift, slots[1]), inputs


def open_recording(state: State, path: Path, inputs: Inputs) -> ReferenceRun:
    """It can be read until `state` is restored."""
    file = TensorFile(state, path)
    text = _manifest(file)
    try:
        reference, recorded = _RecordingReader(file).reference(json.loads(text))
        if reference.run.records[0].key != ("", 0):
            raise ValueError("the first call is not the model's")
    except Unusable:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise file.damaged("its header does not describe a run") from error
    check_inputs(inputs, recorded, str(path))
    return reference
