"""Finds the tensors outside the arguments that a function writes or differentiates, and pairs the
kernel's with the reference's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from ..._core.judge import cannot_tell
from ..._core.memory import has_plain_memory, share_memory, strided
from ..._core.trees import Attribute, Path, path_name
from ..._running.subject import SubjectCall, has_same_values
from ..._running.watch import storage_of
from .calling import Callee, HeldPlace
from .terms import Fault, KernelRun, SlotKind, Tensors, TensorSlot, fault

__tracebackhide__ = True

Observer = Callable[[SubjectCall, Tensors], None]


class Touched(NamedTuple):
    """What a call did to the tensors that its function holds."""

    leaves: list[HeldPlace]  # that get a gradient
    changed: list[HeldPlace]
    remembered: list[HeldPlace]  # of those: new tensors that do not depend on the arguments
    read: list[HeldPlace]  # by an operator, and not changed
    returned: dict[TensorSlot, HeldPlace]  # outputs that lie in one of the unchanged


def _observe_once(side: Callee, run: Callable[[Observer], KernelRun]) -> tuple[KernelRun, Touched]:
    touched = Touched([], [], [], [], {})
    after: list[tuple[Path, torch.Tensor, torch.Tensor, bool, bool]] = []
    returned: list[tuple[TensorSlot, torch.Tensor]] = []

    def observe(call: SubjectCall, outputs: Tensors) -> None:
        watch, paths = side.subject.watch, dict[int, Path]()
        roots = [*outputs.values(), *call.arguments_now().values()]
        held = [(path, x) for path, x in side.subject.named_now().items() if not x.is_meta]
        for path, tensor in [*held, *(((), x) for x in watch.outside)]:
            is_new_here = bool(path) and side.subject.named.get(path) is not tensor
            if paths.setdefault(id(tensor), path) == path or is_new_here:
                roots.extend([tensor] * is_new_here * (tensor.grad_fn is not None))
                facts = watch.has_used(tensor), watch.depends_on_arguments(tensor)
                after.append((path, tensor, strided(tensor.detach()).clone(), *facts))
                returned.extend(
                    (at, tensor) for at, x in outputs.items() if share_memory(x, tensor)
                )
        leaves = call.other_leaves([x for x in roots if isinstance(x, torch.Tensor)])
        touched.leaves.extend(HeldPlace(paths.get(id(x), ()), x) for x in leaves)

    result, named = run(observe), side.subject.named_now()
    for path, tensor, values, is_used, is_derived in after:
        start = named.get(path) if path else tensor
        place = HeldPlace(path, start)
        if start is None or not has_same_values(start, values):
            touched.changed.append(place)
            is_new = start is None or start.shape != tensor.shape or tensor.grad_fn is not None
            touched.remembered.extend([place] * (is_new and not is_derived))
        else:
            touched.read.extend([place] * is_used)
            touched.returned.update((slot, place) for slot, x in returned if x is start)
    return result, touched


def observed(side: Callee, run: Callable[[Observer], KernelRun]) -> tuple[KernelRun, Touched]:
    """Runs a function, and returns the run with what it did to the tensors that it holds.

    A tensor with no name counts only if two calls touch it. Otherwise it was made in the call, by
    code that no handler sees.
    """
    result, first = _observe_once(side, run)
    if all(x.path for x in (*first.leaves, *first.changed, *first.returned.values())):
        return result, first
    _, second = _observe_once(side, run)
    leaves = {id(x.tensor) for x in second.leaves}
    storages = {storage_of(x.tensor) for x in second.changed + second.read if x.tensor is not None}

    def is_lasting(place: HeldPlace) -> bool:
        return bool(place.path) or (
            place.tensor is not None and storage_of(place.tensor) in storages
        )

    return result, first._replace(
        leaves=[x for x in first.leaves if id(x.tensor) in leaves],
        changed=list(filter(is_lasting, first.changed)),
        returned={slot: x for slot, x in first.returned.items() if is_lasting(x)},
    )


def name_of(place: HeldPlace) -> str:
    """Returns the name of a held tensor in a message, such as `parameter 'layer.weight'`."""
    kind = "parameter" if isinstance(place.tensor, torch.nn.Parameter) else "tensor"
    if not place.path:
        shape = [] if place.tensor is None else list(place.tensor.shape)
        return f"a {kind} of shape {shape} outside the arguments"
    first, *rest = place.path
    return f"{kind} '{path_name((Attribute(first), *rest))[1:]}'"


def _transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT


def _reshaped(shape: torch.Size, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(shape) if tensor.numel() == shape.numel() else tensor


def _by_values(ours: HeldPlace, theirs: HeldPlace) -> HeldPlace | None:
    """Returns the kernel's tensor aligned to the reference's, if they start with equal values."""
    a, b = ours.tensor, theirs.tensor
    if a is None or b is None or a.numel() != b.numel() or not has_plain_memory(a):
        return None
    ways: list[Callable[[torch.Tensor], torch.Tensor]] = [partial(_reshaped, b.shape)]
    ways += [_transposed] if a.dim() > 1 else []
    for way in ways:
        if has_same_values(way(a.detach()).to(b.device, b.dtype), b):
            return ours._replace(aligned=way)
    return None


def _likeness(ours: HeldPlace, theirs: HeldPlace) -> tuple[bool, int, bool]:
    """Whether they are one tensor, how many last steps of their names agree, and their values."""
    a, b = ours.tensor, theirs.tensor
    steps = zip(reversed(ours.path), reversed(theirs.path), strict=False)
    agreeing = next((n for n, (x, y) in enumerate([*steps, (0, 1)]) if x != y))
    has_same_start = _by_values(ours, theirs) is not None
    if a is not None and b is not None and a.shape != b.shape and not has_same_start:
        agreeing = 0
    return a is not None and a is b, agreeing, has_same_start


def _pairs(ours: Sequence[HeldPlace], theirs: Sequence[HeldPlace]) -> dict[int, int]:
    """Maps positions in `theirs` to those in `ours`, where each is the other's best match."""
    likeness = {
        (i, j): found
        for i, other in enumerate(theirs)
        for j, own in enumerate(ours)
        if any(found := _likeness(own, other))
    }
    pairs: dict[int, int] = {}
    for (i, j), found in sorted(likeness.items(), key=lambda item: item[1], reverse=True):
        rivals = [(i, k) for k in range(len(ours)) if k not in pairs.values()]
        rivals += [(k, j) for k in range(len(theirs)) if k not in pairs]
        is_free = i not in pairs and j not in pairs.values()
        if is_free and all(likeness.get(x) != found for x in rivals if x != (i, j)):
            pairs[i] = j
    return pairs


class HeldPairs(NamedTuple):
    """The held tensors that have a counterpart, by one slot on both sides, and the rest."""

    kernel: dict[TensorSlot, HeldPlace]
    reference: dict[TensorSlot, HeldPlace]
    kernel_only: list[HeldPlace]
    reference_only: list[HeldPlace]


def _paired(ours: list[HeldPlace], theirs: list[HeldPlace], purpose: str) -> HeldPairs:
    pairs = _pairs(ours, theirs)
    found = HeldPairs(
        {},
        {},
        [x for j, x in enumerate(ours) if j not in pairs.values()],
        [x for i, x in enumerate(theirs) if i not in pairs],
    )
    for i, j in sorted(pairs.items()):
        path = purpose, *(theirs[i].path or [id(theirs[i].tensor)])
        slot = TensorSlot(SlotKind.HELD, path, name_of(ours[j] if ours[j].path else theirs[i]))
        found.kernel[slot] = _by_values(ours[j], theirs[i]) or ours[j]
        found.reference[slot] = theirs[i]
    return found


def pair_leaves(kernel: Touched, reference: Touched) -> tuple[HeldPairs, list[Fault]]:
    """Pairs what both functions differentiate. A gradient that only one has is a fault."""

    def with_detached(own: Touched, other: Touched) -> list[HeldPlace]:
        """A tensor that both read, and one detaches, has a gradient of zero there."""
        missing = {id(x.tensor) for x in other.leaves} - {id(x.tensor) for x in own.leaves}
        return own.leaves + [x for x in own.read if id(x.tensor) in missing]

    pairs = _paired(with_detached(kernel, reference), with_detached(reference, kernel), "leaf")
    sides = [
        ("reference", "kernel", pairs.reference_only),
        ("kernel", "reference", pairs.kernel_only),
    ]
    faults = [
        Fault(
            cannot_tell(
                f"the {one} gives a gradient to {_listed(places)}, and the {other} to nothing with "
                "that name or those values. Let both use the same tensors, or freeze them in both"
            )
        )
        for one, other, places in sides
        if places
    ]
    return pairs, faults


def pair_changes(kernel: Touched, reference: Touched) -> tuple[HeldPairs, list[Fault]]:
    """Pairs the held tensors that both change. A change by the reference alone is a fault.

    What only the kernel changes is its workspace, and a table that the reference computes once and
    keeps is no result.
    """
    pairs = _paired(kernel.changed, reference.changed, "state")
    kept = {id(x) for x in reference.remembered}
    if not (lost := [x for x in pairs.reference_only if id(x) not in kept]):
        return pairs, []
    text = (
        f"the reference writes to {_listed(lost)}, and the kernel to nothing with that name or "
        "those values"
    )
    return pairs, [Fault(cannot_tell(text))]


def damage_to_held(kernel: Touched, reference: Touched, pairs: HeldPairs) -> Iterator[Fault]:
    """Yields a fault for each held tensor that only the kernel changes, or returns a view of."""
    for place in pairs.kernel_only:
        if any(any(_likeness(place, other)[:2]) for other in reference.read):
            yield fault(f"the kernel changed {name_of(place)}, which the reference only reads")
    for slot, place in kernel.returned.items():
        if slot not in reference.returned:
            text = f"{slot} shares memory with {name_of(place)}, and the reference's does not"
            yield fault(text, "aliasing", slot)


def require_apart(touched: Touched, given: Tensors, changed: Sequence[TensorSlot]) -> None:
    """An argument is copied, and a held tensor is not, so a write could not reach both."""
    for slot, argument in given.items():
        for place in touched.changed + (touched.read if slot in changed else []):
            if place.tensor is not None and share_memory(argument, place.tensor):
                raise ValueError(
                    f"torchclose: expected {slot} not to overlap {name_of(place)}, since one of "
                    "them is written to. Pass both as arguments"
                )


def _listed(places: Sequence[HeldPlace], most: int = 3) -> str:
    more = f" and {len(places) - most} more" if len(places) > most else ""
    return ", ".join(map(name_of, places[:most])) + more
