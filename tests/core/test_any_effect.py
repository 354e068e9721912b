"""A random effect in a random place: no check passes a wrong one, and each undoes it."""

import random
from types import SimpleNamespace

import pytest
import torch
from support.gradients import scaled
from torch import nn

from torchclose import compare_modules
from torchclose.testing import check_kernel, check_numeric_gradient

# Each takes the owner of a tensor called `state`, the layer's output, and 1 if it is to be right.
EFFECTS = {
    "adds in place": lambda owner, y, k: owner.state.add_(k * y.detach()),
    "writes a row": lambda owner, y, k: owner.state[1].copy_(k * y.detach()[0]),
    "writes through data": lambda owner, y, k: owner.state.data.mul_(k / 2),
    "writes by out=": lambda owner, y, k: torch.mul(y.detach(), k, out=owner.state),
    "replaces": lambda owner, y, k: setattr(
        owner, "state", torch.cat([owner.state, k * y.detach()])
    ),
}
PLACES = ("a buffer", "an attribute", "a closure", "a list in a closure", "an argument")


def built(seed, error):
    """A model, its arguments, the owner of its state, and whether its gradient has the error."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    place, is_of_gradient = PLACES[seed % len(PLACES)], seed % 3 == 0
    effect = EFFECTS[rng.choice(list(EFFECTS))]
    activation = rng.choice([torch.tanh, torch.sin, torch.sigmoid])
    x, state, gain = torch.randn(3, 3, 4, generator=generator, dtype=torch.float64).unbind()
    owner = SimpleNamespace()
    owners = [None, owner]
    if place in PLACES[:2]:
        owner = nn.Module()
    if place == "a buffer":
        owner.register_buffer("state", None)
    owner.state, owner.gain = state.clone(), nn.Parameter(gain.clone())

    class Layer(nn.Module):
        def forward(self, x, given):
            if place in PLACES[:2]:
                found = self.inner
            else:
                found = owner if place == "a closure" else owners[1] if given is None else given
            y = activation(x * scaled(found.gain, error if is_of_gradient else 1))
            effect(found, y, 1 if is_of_gradient else error)
            return y

    model = Layer()
    model.inner = owner if place in PLACES[:2] else None
    return model, (x.clone(), owner if place == "an argument" else None), owner, is_of_gradient


def passes_check_kernel(actual, expected, args):
    try:
        check_kernel(actual, expected, args, mutates=(1,), skip=("layouts", "range"))
    except AssertionError:
        return False
    return True


def passes_compare_modules(actual, expected, args):
    return bool(compare_modules(actual, expected, args, backward=True))


def passes_the_gradient_check(actual, expected, args):
    try:
        check_numeric_gradient(actual, args)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize(
    "passes", [passes_check_kernel, passes_compare_modules, passes_the_gradient_check]
)
def test_no_wrong_effect_passes_and_all_comes_back(passes, seed):
    for error in 1, 1.5:
        actual, args, ours, is_of_gradient = built(seed, error)
        expected, _, theirs, _ = built(seed, 1)
        before = [(x.state, x.state.clone(), x.gain.detach().clone()) for x in (ours, theirs)]
        # The gradient check has no reference that an effect could differ from.
        can_tell = is_of_gradient or passes is not passes_the_gradient_check
        assert passes(actual, expected, args) == (error == 1 or not can_tell)
        for owner, (state, values, gain) in zip((ours, theirs), before, strict=True):
            assert owner.state is state and torch.equal(state, values)
            assert torch.equal(owner.gain, gain) and owner.gain.grad is None
