"""Holds a Llama's queries and keys to the order of rows that their names stand for.

Meta's `wq` has RoPE's pairs side by side, and Hugging Face's `q_proj` has them half a head apart.
"""

import re
from collections.abc import Iterator

import torch

from ...._core.devices import HOST
from ...._weights.keys import Key
from ...._weights.layouts import Rotary
from ...read.configs import Config, head_size, is_llama
from ..interleaving import META_QUERY_OR_KEY
from ..result import Anomaly, KeyedPair

# Relatives that have these, such as Qwen, take Meta's names without its order.
_NOT_IN_LLAMA = re.compile(r"\b(q_proj\.bias|q_norm)\b")


def _is_interleaved(key: Key) -> bool | None:
    """Tells by the name whether RoPE's pairs are side by side. None means that it does not say."""
    names = set(key.name.split("."))
    return False if names & {"q_proj", "k_proj"} else bool(names & {"wq", "wk", "wqkv"}) or None


def _finding(found: Rotary | None, interleaves: bool, head: int | None) -> str | None:
    """Words what is wrong with the permutation that was `found`, or returns None if it is right."""
    if found is None:
        return "is not permuted for RoPE, but Llama's wq and q_proj lay out a head differently"
    due = Rotary(head or found.head, head or found.head, interleaves)
    rows = torch.arange(max(due.head, found.head), device=HOST)
    return None if found.sources(rows).equal(due.sources(rows)) else f"must, in A, have {due}"


def find_wrong_rows(
    links: list[KeyedPair], configs: tuple[Config, Config]
) -> Iterator[tuple[Anomaly, bool]]:
    """Finds the queries and keys whose rows are not in the order that their names stand for.

    With each comes whether the model is surely a Llama, which makes the finding a difference.
    """
    known = [config for config in configs if "model_type" in config]
    llamas = [config for config in known if is_llama(config)]
    head = head_size(llamas[0]) if llamas else None
    may_be_llama = not known and not any(_NOT_IN_LLAMA.search(f"{x} {y}") for x, y, _ in links)
    for x, y, pair in links:
        in_a, in_b = _is_interleaved(x), _is_interleaved(y)
        if not pair.close or len(pair.shapes[1]) != 2 or in_a is None or in_b is None:
            continue
        if in_a != in_b:
            has_metas_name = bool(META_QUERY_OR_KEY.fullmatch((x if in_a else y).name))
            if finding := _finding(pair.layout.rotary, in_a, head):
                yield Anomaly(str(y), finding), bool(llamas) or (may_be_llama and has_metas_name)
        elif pair.layout.rotary and len(llamas) == 2:
            finding = "is permuted for RoPE, but both sides are read as one Llama"
            yield Anomaly(str(y), finding), True
