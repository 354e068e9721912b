from torch import Tensor

compiler: str

def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def force_instruction_set(name: str) -> None: ...
def allclose(
    a: Tensor,
    b: Tensor,
    rtol: float,
    atol: float,
    equal_nan: bool,
    symmetric: bool,
    mask: Tensor | None,
    atol_tensor: Tensor | None,
    /,
) -> Tensor | None: ...
def isclose(
    a: Tensor,
    b: Tensor,
    rtol: float,
    atol: float,
    equal_nan: bool,
    symmetric: bool,
    mask: Tensor | None,
    atol_tensor: Tensor | None,
    /,
) -> Tensor | None: ...
def compare(
    a: Tensor,
    b: Tensor,
    rtol: float,
    atol: float,
    equal_nan: bool,
    symmetric: bool,
    mask: Tensor | None,
    atol_tensor: Tensor | None,
    /,
) -> tuple[list[int], list[float]] | None: ...
