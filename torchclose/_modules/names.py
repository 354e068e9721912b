"""The names of modules, and `rename`."""

import re
from collections.abc import Callable, Container, Iterable, Mapping

from torch import nn

from .._torch.compiled import WRAPPED

Rename = Callable[[str], str | None]

NUMBER = re.compile(r"(?<![^.\[])\d+\b")  # of a layer or an expert: not the one in fc1
_MAX_LISTED = 8


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Lists the modules under every name that they have, without the wrappers of torch.compile."""
    return {
        ".".join(part for part in name.split(".") if part != WRAPPED): module
        for name, module in model.named_modules(remove_duplicate=False)
    }


def _from_mapping(mapping: Mapping[str, str | None], names: Mapping[str, object]) -> Rename:
    """Turns a mapping that was given as `rename` into a function. `names` are the port's modules.

    `{"attn": "self_attn"}` takes `h.0.attn.q` to `h.0.self_attn.q`. The longest key that fits wins.
    """
    if not all(isinstance(k, str) and isinstance(v, str | None) for k, v in mapping.items()):
        raise TypeError(f"torchclose: expected `rename` to map names to names, but got {mapping}")
    rules = {old.strip("."): new and new.strip(".") for old, new in mapping.items()}
    for old in rules:
        if old not in names and not any(f".{old}." in f".{name}." for name in names):
            raise ValueError(
                "torchclose: expected the keys of `rename` to name modules of `actual`, "
                f"and its values those of `expected`, but `actual` has no {old!r}"
            )

    # None unpairs the module alone, unless a dot after its name stands for all that it contains.
    alone = {old.strip(".") for old, new in mapping.items() if new is None and old[-1:] != "."}
    rules = {old: new for old, new in rules.items() if old not in alone}

    def rename(name: str) -> str | None:
        if any(name == old or (old not in names and name.endswith(f".{old}")) for old in alone):
            return None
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
    """Checks `rename`, and returns a function from the port's names to the reference's or None."""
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


def family(name: str) -> str:
    """`h.3.fc1` gives `h.*.fc1`, which is the same in every layer."""
    return NUMBER.sub("*", name)


def numbered_like(name: str, other: str) -> str:
    """Gives `name` the numbers of `other`: `h.0.fc` and `layers.3.up` give `h.3.fc`."""
    numbers = iter(NUMBER.findall(other))
    return NUMBER.sub(lambda _: next(numbers, ""), name)


def nearest_among(name: str, names: Container[str]) -> str:
    """Gives the innermost of `names` that is this module or holds it, or else "", the model."""
    while name and name not in names:
        name = name.rpartition(".")[0]
    return name


def shown(name: str) -> str:
    return name or "(the model)"


def listed(names: Iterable[str]) -> str:
    """Joins a few of the names. Three or more of one family count as one, as in `h.*.fc (12)`."""
    families: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        families.setdefault(family(name), []).append(shown(name))
    texts = [
        text
        for pattern, members in families.items()
        for text in (members if len(members) < 3 else [f"{pattern} ({len(members)})"])
    ]
    more = len(texts) - _MAX_LISTED
    return ", ".join(texts[:_MAX_LISTED]) + f" and {more} more" * (more > 0)
