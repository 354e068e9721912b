"""Teaches the walk the containers that users have registered with PyTorch.

Without the registry, the walk enters them by their attributes.
"""

from typing import Any

from .._core import trees
from .private import optional


def _registered_items(node: Any) -> trees.Items | None:
    definition = (optional("torch.utils._pytree.SUPPORTED_NODES") or {}).get(type(node))
    return None if definition is None else list(enumerate(definition.flatten_fn(node)[0]))


trees.OTHER_CONTAINERS.append(_registered_items)
