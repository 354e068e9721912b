"""The values that a tensor stores, whether it is strided or sparse."""

import torch

from .private import required

COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def _uncoalesced(tensor: torch.Tensor, part: str) -> torch.Tensor:
    """Returns a COO tensor's "values" or "indices", even if the tensor is not coalesced."""
    found: torch.Tensor = required(f"torch.Tensor._{part}", "checking a sparse tensor")(tensor)
    return found


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the values that a tensor stores, in its memory but without its history or version."""
    if tensor.layout == torch.strided:
        return tensor.data
    return (_uncoalesced(tensor.data, "values") if tensor.is_sparse else tensor.data.values()).data


def with_values(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns a tensor with the layout and the indices of `tensor`, which stores `values`."""
    if tensor.layout == torch.strided:
        return values
    tensor = tensor.detach()
    if tensor.is_sparse:
        return torch.sparse_coo_tensor(
            _uncoalesced(tensor, "indices"),
            values,
            tensor.shape,
            is_coalesced=tensor.is_coalesced(),
            check_invariants=False,
        )
    by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    return torch.sparse_compressed_tensor(
        tensor.crow_indices() if by_rows else tensor.ccol_indices(),
        tensor.col_indices() if by_rows else tensor.row_indices(),
        values,
        tensor.shape,
        layout=tensor.layout,
        device=tensor.device,
        check_invariants=False,
    )


def values_at(source: torch.Tensor, pattern: torch.Tensor) -> torch.Tensor:
    """Returns the elements of `source` at which `pattern` stores values, in the pattern's order.

    Both tensors may have any layout.
    """
    if pattern.layout == torch.strided:
        return source.to_dense()
    stored = stored_values(pattern)
    numbers = torch.arange(stored.numel(), device=stored.device).view(stored.shape)
    numbered = with_values(pattern, numbers).to_sparse_coo()
    indices, depth = _uncoalesced(numbered, "indices"), numbered.sparse_dim()
    if source.layout == torch.strided:
        picked = source[tuple(indices)]
    else:
        # Looked up, because the dense form of a graph's adjacency matrix may not fit in memory.
        source = source.to_sparse_coo().coalesce()
        strides = indices.new_tensor(torch.empty(pattern.shape[:depth], device="meta").stride())
        present, wanted = ((i * strides[:, None]).sum(0) for i in (source.indices(), indices))
        slots = torch.searchsorted(present, wanted).where(torch.isin(wanted, present), -1)
        absent = source.values().new_zeros(1, *pattern.shape[depth:])
        picked = torch.cat([source.values(), absent])[slots]
    values = picked.new_empty(stored.numel())
    values[stored_values(numbered).flatten()] = picked.flatten()
    return values.view(stored.shape)
