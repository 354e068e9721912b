"""Which module of the port stands for which of the reference."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch import nn

Rename = Callable[[str], str | None]

_MAX_LISTED = 8


class Site(NamedTuple):
    """A module. The calls of one group's modules are paired in the order in which they start."""

    name: str
    module: nn.Module
    group: int
    is_matched: bool


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Under every name that they have, and without the wrappers of torch.compile."""
    return {
        ".".join(part for part in name.split(".") if part != "_orig_mod"): module
        for name, module in model.named_modules(remove_duplicate=False)
    }


def _from_mapping(mapping: Mapping[str, str | None], names: Mapping[str, object]) -> Rename:
    if not all(isinstance(k, str) and isinstance(v, str | None) for k, v in mapping.items()):
        raise TypeError(f"torchclose: expected `rename` to map names to names, but got {mapping}")
    rules = {old.strip("."): new and new.strip(".") for old, new in mapping.items()}
    for old in rules:
        if old not in names and not any(f".{old}." in f".{name}." for name in names):
            raise ValueError(
                "torchclose: expected the keys of `rename` to name modules of `actual`, "
                f"and its values those of `expected`, but `actual` has no {old!r}"
            )

    def rename(name: str) -> str | None:
        parts, result, start = name.split("."), [rules.get("")], 0
        while start < len(parts):
            new: str | None = parts[start]
            length = 1
            for stop in range(start + 1, len(parts) + 1):
                old = ".".join(parts[start:stop])
                # A module's full name stands for that module alone, not for namesakes further in.
                if old in rules and (start == 0 or old not in names):
                    new, length = rules[old], stop - start
            if new is None:
                return None
            result.append(new)
            start += length
        return ".".join(filter(None, result))

    return rename


def renamer(rename: Mapping[str, str | None] | Rename | None, port: nn.Module) -> Rename:
    if rename is None or isinstance(rename, Mapping):
        return _from_mapping(rename or {}, named_modules(port))
    if not callable(rename):
        raise TypeError(
            "torchclose: expected `rename` to be a mapping or a function, "
            f"but got {type(rename).__name__}"
        )

    def checked(name: str) -> str | None:
        if not isinstance(new := rename(name), str | None):
            raise TypeError(
                f"torchclose: expected `rename` to return a name or None, but got {new!r} "
                f"for {name!r}"
            )
        return new

    return checked


def match(port: nn.Module, reference: nn.Module, rename: Rename) -> tuple[list[Site], list[Site]]:
    """The modules of each, the model itself first.

    One model may share a module between places where the other has several. These form one group.
    """
    sides = named_modules(port), named_modules(reference)
    leaders: dict[tuple[int, int], tuple[int, int]] = {}

    def leader(side: int, module: nn.Module) -> tuple[int, int]:
        node = side, id(module)
        while leaders.get(node, node) != node:
            node = leaders[node]
        return node

    for name, module in sides[0].items():
        other = rename(name) if name else ""
        if other is not None and other in sides[1] and bool(other) == bool(name):
            theirs = leader(1, sides[1][other])
            leaders[theirs] = leaders[leader(0, module)] = theirs

    groups: dict[tuple[int, int], int] = {}
    sites: tuple[dict[int, Site], dict[int, Site]] = {}, {}
    for side, modules in enumerate(sides):
        for name, module in modules.items():
            node = leader(side, module)
            site = Site(name, module, groups.setdefault(node, len(groups)), node in leaders)
            sites[side].setdefault(id(module), site)
    return list(sites[0].values()), list(sites[1].values())


def shown(name: str) -> str:
    return name or "(the model)"


def listed(names: Iterable[str]) -> str:
    """A few, where those that differ only in their numbers count as one, with a star for each."""
    families: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        families.setdefault(re.sub(r"(?<![^.])\d+\b", "*", name), []).append(shown(name))
    texts = [
        text
        for pattern, family in families.items()
        for text in (family if len(family) < 3 else [f"{pattern} ({len(family)})"])
    ]
    more = len(texts) - _MAX_LISTED
    return ", ".join(texts[:_MAX_LISTED]) + f" and {more} more" * (more > 0)
