"""What goes into a user's function and what comes out: trees, and copies of their tensors."""

import gc
import io
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .._core.memory import addresses, has_plain_memory, share_memory
from .._core.trees import Attribute, Leaf, Path, Walk, path_name, replaced

__tracebackhide__ = True


def _may_hide_a_tensor(value: Any) -> bool:
    """Whether an object that cannot be entered refers to a tensor, as no lock or stream does."""
    inside = Walk([] if isinstance(value, io.IOBase) else gc.get_referents(value))
    return bool(inside.tensors() or inside.closed)


def whole_walk(tree: Any, name: str) -> Walk:
    """Walks a tree, and raises TypeError if a tensor in it could go unchecked."""
    walk = Walk(tree, name)
    for closed in walk.closed:
        if _may_hide_a_tensor(closed.value):
            raise TypeError(
                f"torchclose: expected {name} in containers that can be read, such as lists, "
                f"dicts and dataclasses, but got {closed.describe()}"
            )
    leaves = walk.tensors()
    known = {id(leaf.value) for leaf in leaves}
    hidden = [("the key of a dict", x) for x in walk.met.values()]
    for path, tensor, _ in (leaf for leaf in leaves if has_plain_memory(leaf.value)):
        hidden += [
            (f"an attribute of a tensor: {path_name((*path, Attribute(key)))}", x)
            for key, x in vars(tensor).items()
        ]
    for place, value in hidden:
        if isinstance(value, torch.Tensor) and value.requires_grad and id(value) not in known:
            raise TypeError(
                f"torchclose: expected each tensor that requires grad in {name} to be an item, "
                f"but got one as {place}"
            )
    return walk


def is_several(result: Any) -> bool:
    """Whether a result is a tuple or a list, with nothing beside its items."""
    return isinstance(result, tuple | list) and not getattr(result, "__dict__", None)


def outputs_of(result: Any, function: str) -> Walk:
    """Walks what `function` returned. A result that is no tuple or list counts as output 0."""
    results = list(result) if is_several(result) else [result]
    return whole_walk(results, f"the outputs of `{function}`")


def leaf_name(kind: str, path: Path) -> str:
    """Returns a name for messages, such as `output 0['loss']`."""
    return f"{kind} {path[0]!r}{path_name(path[1:])}"


class Alias(torch.autograd.Function):
    """Lets a function work in place on a leaf, and without moving its version counter."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, make: Callable[[torch.Tensor], Any]) -> Any:
        ctx.set_materialize_grads(False)
        return make(tensor.data)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class Overlap:
    """Tensors that share elements, as views of one flat tensor, `whole`."""

    def __init__(self, members: dict[Path, torch.Tensor], name: str) -> None:
        self.members = members
        first = min(members.values(), key=torch.Tensor.data_ptr)
        self._start = first.data_ptr()
        stop = max(addresses(x).stop for x in members.values())
        storage = first.untyped_storage()
        is_uniform = all(
            x.dtype == first.dtype and not (x.is_conj() or x.is_neg()) for x in members.values()
        )
        if not is_uniform or stop > storage.data_ptr() + storage.nbytes():
            raise ValueError(
                f"torchclose: expected the tensors in {name} that overlap to be plain views of "
                f"one tensor, in its dtype, but got {' and '.join(map(path_name, members))}"
            )
        self.whole = first.data.as_strided(((stop - self._start) // first.itemsize,), (1,))

    def views_of(self, whole: torch.Tensor) -> dict[Path, torch.Tensor]:
        """Returns the members as they lie in a contiguous copy of `whole`, of any dtype."""
        return {
            path: whole.as_strided(
                x.shape,
                x.stride(),
                int(whole.storage_offset()) + (x.data_ptr() - self._start) // x.itemsize,
            )
            for path, x in self.members.items()
        }


def overlaps_among(tensors: dict[Path, torch.Tensor], name: str) -> list[Overlap]:
    """The groups of tensors that share elements, directly or through another of the group."""
    plain = [path for path, x in tensors.items() if has_plain_memory(x) and x.numel()]
    groups: list[list[Path]] = []
    nearby: list[Path] = []
    for path in sorted(plain, key=lambda path: tensors[path].data_ptr()):
        nearby = [x for x in nearby if addresses(tensors[x]).stop > tensors[path].data_ptr()]
        if met := {x for x in nearby if share_memory(tensors[x], tensors[path])}:
            met.update(*(group for group in groups if met.intersection(group)))
            groups = [group for group in groups if not met.intersection(group)]
            groups.append([x for x in plain if x == path or x in met])
        nearby.append(path)
    return [Overlap({path: tensors[path] for path in group}, name) for group in groups]


def with_plain_paths(leaves: list[Leaf], known: Iterable[Any]) -> list[Leaf]:
    """Replaces each tensor in the paths, as of an optimizer's state, by its number in `known`."""
    distinct = dict.fromkeys(id(x) for x in known if isinstance(x, torch.Tensor))
    numbers = {key: number for number, key in enumerate(distinct)}

    def plain(step: Any) -> Any:
        return (
            numbers.setdefault(id(step), len(numbers)) if isinstance(step, torch.Tensor) else step
        )

    return [leaf._replace(path=tuple(map(plain, leaf.path))) for leaf in leaves]


class CallArguments:
    """The arguments of a user's function, by position and by keyword.

    `tensors` has each tensor among them once, under the first path that leads to it.
    """

    def __init__(self, tree: dict[int | str, Any], name: str = "`args` and `kwargs`") -> None:
        self.tree, self.name = tree, name
        leaves = whole_walk(tree, name).leaves
        self.leaves = with_plain_paths(leaves, [x.value for x in leaves])
        paths: dict[int, Path] = {}
        self.tensors: dict[Path, torch.Tensor] = {}
        for path, value, _ in self.leaves:
            if isinstance(value, torch.Tensor):
                self.tensors[paths.setdefault(id(value), path)] = value
        self.overlaps = overlaps_among(self.tensors, name)

    def copies(
        self, make: Callable[[Path, torch.Tensor], torch.Tensor]
    ) -> dict[Path, torch.Tensor]:
        """Returns `make(path, data)` for each tensor, or for the whole of those that overlap."""
        copies: dict[Path, torch.Tensor] = {}
        for overlap in self.overlaps:
            copies |= overlap.views_of(make(next(iter(overlap.members)), overlap.whole))
        return {
            path: copies[path] if path in copies else make(path, x.detach())
            for path, x in self.tensors.items()
        }

    def with_tensors(self, tensors: Mapping[Path, torch.Tensor]) -> dict[int | str, Any]:
        """Returns the tree with these tensors for its own. Containers above them are copied."""
        new = {id(self.tensors[path]): x for path, x in tensors.items()}
        if any(len(x.path) > 1 and id(x.value) in new for x in self.leaves):
            return replaced(self.tree, new, self.name)  # type: ignore[no-any-return]
        return {key: new.get(id(x), x) for key, x in self.tree.items()}
