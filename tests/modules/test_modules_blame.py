"""Blame as a function of measurements, with no model."""

import math

import pytest
import torch

from torchclose import compare
from torchclose._core.judge.layers import Error, grade
from torchclose._modules.check.blame import blame, doubtful_scopes, own_findings, wrongly_blamed
from torchclose._modules.check.measured import CheckContext, Gap, MeasuredCall, Origin
from torchclose._modules.pairing.plan import Link, Plan
from torchclose._modules.trace.run import CallRecord, LeafRecord, ModuleRecord, Run

NAMES = "", "block", "block.first", "block.second"
EPS = 2.0**-23
COMPARED = compare(torch.ones(1), torch.ones(1))


def key(name):
    return name, 0


def context(unpaired=(), noise=None):
    records = {}
    for name in NAMES:
        module = ModuleRecord(name, "Layer", {}, None, False, {})
        parent = records[name.rpartition(".")[0]] if name else None
        output = LeafRecord((), "item", (4,), torch.float32, 0)
        records[name] = CallRecord(module, 0, len(records), parent, torch.float32, [], [output])
        if parent:
            parent.children.append(records[name])
    run = Run({x: record.module for x, record in records.items()}, [*records.values()], None)
    links = {key(x): Link((records[x],), "name") for x in NAMES if x not in unpaired}
    table = {(key(name), ()): Error(size, size) for name, size in (noise or {}).items()}
    return CheckContext(Plan(run, run, links), 8, lambda _: table)


def calls(first=0, second=0, block=0, origin=None, dtype=torch.float32):
    """Each argument is a relative error, or None for a call that was not compared."""
    found = {}
    for name, error in ("block.first", first), ("block.second", second), ("block", block), ("", 0):
        gaps = () if error is None else (Gap(Error(error), dtype, dtype, comparison=COMPARED),)
        caller = key(name.rpartition(".")[0]) if name else None
        found[key(name)] = MeasuredCall(
            key(name), caller, gaps, origin if "second" in name else None
        )
    return found


def blamed(measured, under):
    findings = blame(measured, own_findings(measured, under), under.plan)
    return [name for (name, _), finding in findings.items() if finding.is_wrong]


def test_noise_excuses_only_the_layer_that_has_it():
    measured = calls(first=20 * EPS, second=20 * EPS)
    assert blamed(measured, context()) == ["block.first", "block.second"]
    assert blamed(measured, context(noise={"block.first": 7 * EPS})) == ["block.second"]
    assert blamed(calls(first=24 * EPS), context(noise={"block.first": 7 * EPS})) == ["block.first"]


def test_wrong_input_counts_where_it_can_have_arisen():
    origin = Origin(1e6, key("block"), key("block.second"))
    assert blamed(calls(second=1, origin=origin), context()) == ["block.second"]
    unpaired = context(unpaired=["block.first"])
    assert blamed(calls(None, 1, origin=origin), unpaired) == ["block"]
    made = origin._replace(maker=key("block.first"))
    assert blamed(calls(None, 1, origin=made), unpaired) == ["block.first"]


def excuses(replaced, kept):
    under = context()
    before, after = own_findings(replaced, under), own_findings(kept, under)
    scopes = doubtful_scopes(replaced, before, under.plan, ())
    return [name for name, _ in wrongly_blamed(replaced, before, after, scopes, under.plan)]


def test_output_is_excused_only_if_keeping_it_mends_a_later_one():
    assert excuses(calls(1, 1), calls(1, 0)) == ["block.first"]
    assert excuses(calls(1, 1), calls(1, 1, 1)) == []
    assert excuses(calls(1), calls(1)) == []
    # A coarser measure is no mending.
    assert excuses(calls(1, 1e-3), calls(1, 1e-3, dtype=torch.bfloat16)) == []


@pytest.mark.parametrize(("block", "names"), [(0.001, ["block.second"]), (0.04, [])])
def test_residual_sum_in_16_bits_excuses_no_wrong_branch(block, names):
    origin, dtype = Origin(50, key("block"), key("block.second")), torch.bfloat16
    assert excuses(calls(0, 0.4, 0, origin, dtype), calls(0, 0.4, block, origin, dtype)) == names


def test_16_bit_layer_is_held_to_its_noise():
    def passes(roundings, noise):
        allowance = Error(noise * 2**-7)
        found = grade(Error(roundings * 2**-7), torch.bfloat16, 8, [lambda: allowance], True)
        assert (found.roundings <= 8) == bool(found.verdict)
        return bool(found.verdict)

    assert [passes(x, 0) for x in (1.9, 2.1, math.inf)] == [True, False, False]
    assert [passes(x, 2) for x in (15, 17)] == [True, False]
