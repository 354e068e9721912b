"""The check of range: values that the user did not choose."""

from collections.abc import Callable, Iterable, Iterator

import torch

from ..._core.dtypes import is_float8, is_integer
from ..._core.judge import noise, wrong
from ..._core.memory import same_bits
from ..._core.precision import precision_of
from .terms import Fault, SlotKind, Tensors, TensorSlot, Variation
from .trial import Trial
from .wording import elements

__tracebackhide__ = True

# Powers of two, which round nothing. Values near 1 overflow exp in float16 at the first, and exp in
# float32 or a square in float16 at the second. A square in float16 vanishes at the third.
_SCALES = (("large", "32", 2.0**5), ("large", "1024", 2.0**10), ("small", "2**-14", 2.0**-14))
# Times the usual size. The softmax of such a row is 1 in one place, even in float32.
_PEAK = 32
_FAR_BELOW = -3e4  # finite in float16 too


def _changed(tensors: Tensors, change: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
    """Applies `change` to each tensor, and leaves out one that would overflow, such as a mask.

    Zeros stay and equal values stay equal, since a kernel may rely on a triangle or a symmetry.
    """
    changed = {}
    for slot, tensor in tensors.items():
        wide = noise.for_arithmetic(tensor)
        new = change(wide)
        # An element that underflows would land on the kink that many functions have at zero.
        underflows = (new != 0) & (noise.for_arithmetic(new.to(tensor.dtype)) == 0)
        values = new.where(wide.isfinite() & (wide != 0) & ~underflows, wide).to(tensor.dtype)
        if torch.equal(noise.for_arithmetic(values).isfinite(), wide.isfinite()):
            changed[slot] = values
    return changed


def _scalings(name: str, tensors: Tensors) -> Iterator[Variation]:
    for kind, text, scale in (*_SCALES, ("zero", "0", 0.0)):
        values = _changed(tensors, lambda x, scale=scale: x * scale)  # type: ignore[misc]
        yield Variation(kind, f"with {name} multiplied by {text}", values)


def _has_both_signs(tensor: torch.Tensor) -> bool:
    values = noise.for_arithmetic(tensor)
    return not tensor.is_complex() and bool((values > 0).any() and (values < 0).any())


def _with_peaks(height: float, tensor: torch.Tensor) -> torch.Tensor:
    return tensor + height * (tensor == tensor.amax(-1, keepdim=True))


def _reshapings(slot: TensorSlot, tensor: torch.Tensor) -> Iterator[Variation]:
    """Yields shifted, peaked and masked values for an argument that has both signs.

    An argument with one sign may be a probability or a decay, which these would make invalid.
    """
    size = noise.usual_size(noise.finite_size(noise.for_arithmetic(tensor)))
    if is_float8(tensor.dtype) or not size:
        return
    # At this mean, a sum of squares keeps nothing of the variance, and the values half their bits.
    shift = float(f"{4 * size / precision_of(tensor.dtype).eps ** 0.5:.1g}")
    for offset in shift, -shift:
        values = _changed({slot: tensor}, lambda x, offset=offset: x + offset)  # type: ignore[misc]
        yield Variation("shifted", f"with {offset:g} added to {slot}", values)
    if tensor.dim() > 1:
        height = float(f"{_PEAK * size:.1g}")
        values = _changed({slot: tensor}, lambda x: _with_peaks(height, x))
        circumstance = f"with {height:g} added to the largest element in each row of {slot}"
        yield Variation("peaked", circumstance, values)
        masked = tensor.clone()
        masked[(0,) * (tensor.dim() - 1)][: tensor.shape[-1] * 3 // 4] = -torch.inf
        circumstance = f"with -inf in the first three quarters of the first row of {slot}"
        yield Variation("masked", circumstance, {slot: masked})


def _groups(trial: Trial) -> Iterator[Iterable[Variation]]:
    """Yields the variations in groups, of which each reports its first fault alone.

    A variation's values are made only when it is reached, since they are as large as the arguments.
    """
    variable = trial.inputs.variable().items()
    tensors = {k: x for k, x in variable if k.kind is SlotKind.ARGUMENT and not is_integer(x.dtype)}
    signed = {slot: x for slot, x in tensors.items() if _has_both_signs(x)}
    for slot, tensor in tensors.items():
        yield _scalings(str(slot), {slot: tensor})
        yield _reshapings(slot, tensor) if slot in signed else []
    if len(tensors) > 1:
        yield _scalings("every floating-point argument", tensors)
    # Finds a maximum that starts at zero.
    circumstance = "with -abs(x) / 2 for each argument x that has both signs"
    yield [Variation("negative", circumstance, _changed(signed, lambda x: x.abs() / -2))]


def _is_extreme(tensor: torch.Tensor) -> torch.Tensor:
    """Near the end of the range, one rounding decides whether a value overflows."""
    return ~(noise.for_arithmetic(tensor).abs() < torch.finfo(tensor.dtype).max / 2)


def _has_broken_down(trial: Trial, slot: TensorSlot, plain: torch.Tensor) -> bool:
    if is_integer(plain.dtype) or is_float8(plain.dtype):
        return not is_integer(plain.dtype) and bool(noise.for_arithmetic(plain).isnan().any())
    given = trial.model.results.get(slot, plain[None])
    extreme = _is_extreme(plain)
    return bool((extreme & ~_is_extreme(given) if given.shape == plain.shape else extreme).any())


def _fault_under(trial: Trial, variation: Variation) -> Fault | None:
    """Returns the first fault on a variation's values, unless either function refuses them."""
    run = trial.attempt(variation)
    if not (run and (expectation := trial.expect(variation, is_made_up=True))):
        return None
    plain, room = expectation.plain, noise.ROOM_FOR_MADE_UP_VALUES
    slots = [
        x
        for x in trial.compared
        if x in run.results and x in plain and not trial.is_plainly_wrong(x)
    ]
    slots = [x for x in slots if not same_bits(run.results[x], plain[x])]
    broken = [x for x in plain if _has_broken_down(trial, x, plain[x])] if slots else []
    # Where the reference breaks down, nobody is blamed.
    slots = [x for x in slots if all(k.is_gradient and not x.is_gradient for k in broken)]
    for slot in slots:
        actual = run.results[slot]
        if actual.shape == plain[slot].shape and not is_integer(actual.dtype) and actual.numel():
            lost = (
                ~noise.for_arithmetic(actual).isfinite()
                & noise.for_arithmetic(plain[slot]).isfinite()
            )
            if lost.any():
                if expectation.breaks_down(slot):
                    continue
                text = f"{slot.as_result()} is NaN or infinite where the reference's is finite"
                return Fault(wrong(text), variation, slot, elements(lost))
            if expectation.is_near_plain(slot, actual, room * trial.limit):
                continue
        # At zero, every kink and every tie has more than one right answer.
        if variation.name == "zero" and (slot.is_gradient or is_integer(actual.dtype)):
            continue
        if expectation.breaks_down(slot):
            continue
        if found := trial.first_fault(expectation, variation, run, [slot], room):
            return found
    return None


def _is_a_mask(trial: Trial, variation: Variation) -> bool:
    """Whether the reference leaves out what is -inf, as it does what is far below the rest."""
    finite = {slot: x.where(x != -torch.inf, _FAR_BELOW) for slot, x in variation.values.items()}
    masked, low = trial.expect(variation), trial.expect(variation._replace(values=finite))
    if not (masked and low):
        return False
    outputs = (slot for slot in masked.plain if not slot.is_gradient)
    return all(x in low.plain and same_bits(masked.plain[x], low.plain[x]) for x in outputs)


def check_range(trial: Trial) -> Iterator[Fault]:
    """Yields the faults that show on scaled, shifted, peaked, masked and negative values."""
    for group in _groups(trial):
        for variation in (x for x in group if x.values and x.name not in trial.skipped):
            if found := _fault_under(trial, variation):
                if variation.name == "masked" and not _is_a_mask(trial, variation):
                    continue
                yield found
                if not found.is_quiet:
                    break
