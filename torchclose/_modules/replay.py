"""The port's run: measures each module's own error, and finds where it came from."""

import math
import weakref
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._core.dtypes import both_integer, is_integer
from .error import epsilon, in_units, is_same, measure
from .finding import Finding, diagnosis, shape_line
from .names import shown
from .recording import Record, Recording
from .sensitivity import Noise
from .substitution import Substitution, shares_memory
from .tracer import Call, Key, own_weights
from .tree import Leaf, paired

MAX_DIAGNOSED = 10
# A rounding is this share of what rounding does to the reference, if epsilon is too little.
_NOISE_SHARE = 0.4
# However coarse the dtype or sensitive the layer, 8 roundings are an error of at most a half.
_MAX_UNIT = 1 / 16


@dataclass
class Rules:
    max_roundings: float
    noise: Noise = field(default_factory=dict)
    ignored: set[int] = field(default_factory=set)  # groups whose calls cannot be paired

    def noise_unit(self, key: Key, path: str) -> float:
        return min(_NOISE_SHARE * self.noise.get((key, path), 0.0), _MAX_UNIT)

    def allows(self, key: Key, path: str, size: float) -> bool:
        """Whether rounding explains an error of that size."""
        return in_units(size, self.noise_unit(key, path)) <= self.max_roundings


def _aligned(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """In actual's shape, if that only merges or splits leading dimensions, as in batch x token."""
    mine, theirs = ([n for n in x.shape if n != 1] for x in (actual, expected))
    is_regrouped = mine[-1:] == theirs[-1:] and len(mine) != len(theirs)
    if actual.numel() == expected.numel() and (mine == theirs or is_regrouped):
        return expected.reshape(actual.shape)
    return expected


class Replay(Substitution):
    def __init__(self, model: torch.nn.Module, recording: Recording, rules: Rules) -> None:
        super().__init__(model, recording)
        self.rules = rules
        self.findings: dict[Key, Finding] = {}
        self.wrong: list[Finding] = []
        self.paired: set[Key] = set()
        self.suspects: set[Key] = set()  # the calls that seemed wrong, and those around them
        self.dtypes: dict[tuple[Key, str, str], torch.dtype] = {}
        self.amplifying: list[str] = []  # right, but only by the noise
        self.uncompared: dict[str, list[str]] = defaultdict(list)  # names, by the reason
        self._sizes: dict[tuple[Key, str], float] = {}  # of the wrong outputs' errors
        self._inherited: dict[Key, Finding] = {}
        self._blamed: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def is_outdated(self) -> bool:
        """Whether the rules now allow an error that was wrong in this run."""
        return any(self.rules.allows(*output, size) for output, size in self._sizes.items())

    def _record(self, call: Call) -> Record | None:
        if call.site.is_matched and call.site.group not in self.rules.ignored:
            return self.recording.records.get(call.key)
        return None

    def on_return(self, call: Call, output: Any, leaves: list[Leaf]) -> Any:
        if (record := self._record(call)) is None:
            return output
        self.paired.add(call.key)
        pairs = self._pairs(call, record, leaves)
        # Caches and Python's numbers gather the errors that were already found further in.
        has_extras = any(not mine.is_held or mine.tensor.dim() == 0 for mine, _ in pairs)
        is_tainted = has_extras and call.key in self.suspects
        findings, changes = [], []
        for mine, theirs in pairs:
            self.dtypes[call.key, "output", theirs.path] = mine.tensor.dtype
            is_wrong = is_known = id(mine.tensor) in self._blamed or (mine.is_held and is_tainted)
            if not is_known:
                findings.append(self._judge(call, record, mine, theirs))
                is_wrong = findings[-1].roundings > self.rules.max_roundings
            if mine.tensor.shape == theirs.tensor.shape:
                changes.append((mine, theirs.tensor, is_wrong))
            if (
                is_wrong
                and not mine.is_held
                and all(x.tensor is not mine.tensor for x in call.inputs)
            ):
                self._blamed[id(mine.tensor)] = mine.tensor  # a hook may have kept it
        output = self.substituted(call, output, changes)
        self._conclude(call, record, findings)
        return output

    def _pairs(self, call: Call, record: Record, leaves: list[Leaf]) -> list[tuple[Leaf, Leaf]]:
        """Those that can be judged. The others are listed."""
        name, found, pairs = call.site.name, paired(leaves, record.outputs), []
        for side, all_leaves in enumerate((leaves, record.outputs)):
            paths = {pair[side].path for pair in found}
            for leaf in all_leaves:
                if leaf.path not in paths:
                    self.uncompared["on one side only or not dense"].append(
                        f"{shown(name)} output{leaf.path}"
                    )
        for mine, theirs in found:
            actual = mine.tensor
            expected = _aligned(theirs.tensor, actual) if self.stack else theirs.tensor
            if self.stack and actual.shape != expected.shape and actual.numel() == expected.numel():
                self.uncompared["in another layout"].append(f"{shown(name)} output{mine.path}")
            else:
                pairs.append((mine, theirs._replace(tensor=expected)))
        if not leaves and not record.outputs:
            self.uncompared["with no tensor to return"].append(name)
        return pairs

    def _judge(self, call: Call, record: Record, mine: Leaf, theirs: Leaf) -> Finding:
        actual, expected, limit = mine.tensor, theirs.tensor, self.rules.max_roundings
        finding = Finding(call.site.name, call.key, call.number, math.inf, None, mine.path)
        if actual.shape != expected.shape:
            return replace(finding, lines=[f"What: {shape_line(actual, expected)}."])
        unit = min(self._epsilon(call, record, actual, expected), _MAX_UNIT)
        error = measure(actual, expected, limit * unit)
        if in_units(error.size, unit) > limit:
            if self.rules.allows(call.key, theirs.path, error.size):
                unit = self.rules.noise_unit(call.key, theirs.path)
                error = measure(actual, expected, limit * unit)
                self.amplifying.append(call.site.name)
            else:
                self._sizes[call.key, theirs.path] = error.size
                if len(self.wrong) < MAX_DIAGNOSED and not error.comparison:
                    count = f"{error.comparison.mismatches} of {actual.numel()} elements mismatch."
                    finding.lines = diagnosis(actual, expected, error).pattern or [count]
        return replace(finding, roundings=in_units(error.size, unit), comparison=error.comparison)

    def _epsilon(self, call: Call, record: Record, a: torch.Tensor, b: torch.Tensor) -> float:
        if both_integer(a, b):
            return 0.0
        return max(call.epsilon, record.epsilon, epsilon(a.dtype), epsilon(b.dtype))

    def _conclude(self, call: Call, record: Record, findings: list[Finding]) -> None:
        worst = max(findings, key=lambda finding: finding.roundings, default=None)
        if worst and worst.roundings > self.rules.max_roundings:
            self.suspects.update(x.key for x in (*self.stack, call))
            if heir := self._trace_input(call, worst):
                self._hand_over(worst, heir)
                worst = None
        if call.key in self.suspects:
            self._note_dtypes(call, record)
        inherited = self._inherited.pop(call.key, None)
        if inherited and (worst is None or worst.roundings <= self.rules.max_roundings):
            worst = inherited
        if worst:
            self.findings[call.key] = worst
            if worst.roundings > self.rules.max_roundings:
                self.wrong.append(worst)

    def _note_dtypes(self, call: Call, record: Record) -> None:
        for mine, theirs in paired(call.inputs, record.inputs):
            self.dtypes[call.key, "input", theirs.path] = mine.tensor.dtype
        for name, weight in own_weights(call.site.module).items():
            self.dtypes[call.key, "weight", name] = weight.dtype

    def _input_errors(self, call: Call) -> list[tuple[float, Leaf, torch.Tensor]]:
        """Roundings, the input as it came, and the reference's."""
        errors, record = [], self._record(call)
        for mine, theirs in paired(call.originals, record.inputs) if record else []:
            actual, expected = mine.tensor, _aligned(theirs.tensor, mine.tensor)
            is_alike = is_integer(actual.dtype) == is_integer(expected.dtype)
            if record and actual.shape == expected.shape and is_alike:
                step = self._epsilon(call, record, actual, expected)
                errors.append((in_units(measure(actual, expected).size, step), mine, expected))
        return errors

    def _was_right(self, tensor: torch.Tensor, call: Call, limit: float) -> bool:
        """Whether `call` took it as an input, and it was right as that."""
        paths = {leaf.path for leaf in call.inputs if shares_memory(tensor, [leaf])}
        errors = self._input_errors(call) if paths else []
        return any(roundings <= limit for roundings, x, _ in errors if x.path in paths)

    def _trace_input(self, call: Call, finding: Finding) -> Call | None:
        """Notes whether a wrong call's input was wrong. Returns a call that must answer for it."""
        if not self.stack or not (errors := self._input_errors(call)):
            return None
        finding.input_roundings, original, expected = max(errors, key=lambda error: error[0])
        limit = min(self.rules.max_roundings, finding.roundings / 2)
        if finding.input_roundings <= limit:
            return None
        tensor = next(leaf.tensor for leaf in call.inputs if leaf.path == original.path)
        # Go out to the caller that computed it, or that passed on a right tensor in a wrong place.
        callers, receiver = list(self.stack), call
        while not (is_misplaced := self._was_right(tensor, callers[-1], limit)):
            if len(callers) == 1 or not shares_memory(tensor, callers[-1].inputs):
                break
            receiver = callers.pop()
        finding.arose_in = callers[-1].site.name
        if self._follows_unmatched(callers[-1], receiver):
            return next(x for x in reversed(callers) if self._record(x))
        if not is_misplaced and not call.children and is_same(tensor, original.tensor):
            self.overwriter.write(tensor, expected)  # others may read it, as a residual sum does
        return None

    def _follows_unmatched(self, caller: Call, call: Call) -> bool:
        record = self._record(call)
        earlier = caller.children + (record.siblings[: record.position] if record else [])
        return self._record(caller) is None or not self.paired.issuperset(earlier)

    def _hand_over(self, finding: Finding, heir: Call) -> None:
        """The error of a module with no counterpart is that of the module around it."""
        self.uncompared["given a wrong input"].append(finding.name)
        seen = f"It shows first at {finding.name}, after modules with no counterpart."
        own = Finding(heir.site.name, heir.key, heir.number, finding.roundings, finding.comparison)
        self._inherited.setdefault(heir.key, replace(own, lines=[seen, *finding.lines]))
