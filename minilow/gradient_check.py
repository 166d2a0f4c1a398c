"""Checking a backward pass against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.configuration import no_backprop_mode, using_config
from minilow.core.variable import Variable, grad
from minilow.cuda import Array
from minilow.utils.arguments import floating, real

__all__ = ["check_backward", "numerical_grad"]


def _tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def _host(value: Any) -> np.ndarray:
    """Return a float64 copy of an array or Variable."""
    return cuda.to_cpu(getattr(value, "array", value)).astype(np.float64)


@cuda.on_device_of_arguments
def numerical_grad(
    f: Callable[[], Any], inputs: Sequence[Array], grad_outputs: Sequence[Array], eps: float = 1e-3
) -> list[Array]:
    """Return the gradient of Σ f()·grad_outputs for each array of `inputs`, by central differences.

    `f` takes no arguments, reads `inputs` and returns a tuple of arrays. Each element is moved by ±eps in
    place and put back. An output whose gradient is None does not count.
    """
    eps = real("eps", eps, 0)
    weights = [None if g is None else _host(g) for g in grad_outputs]

    def outputs_at(x: Array, index: tuple[int, ...], value: Any) -> list[np.ndarray]:
        x[index] = value
        outputs = [_host(y) for y in _tuple(f())]
        if len(outputs) != len(weights):
            raise ValueError(f"grad_outputs must have {len(outputs)} entries, got {len(weights)}")
        return outputs

    gradients = []
    for x in inputs:
        floating(inputs=x)
        values, gradient = cuda.to_cpu(x).copy(), np.zeros(x.shape, x.dtype)
        for index in np.ndindex(x.shape):
            above, below = values[index] + eps, values[index] - eps
            if above == below:
                raise ValueError(f"eps must be large enough to change {x.dtype} {values[index]}, got {eps}")
            try:
                changes = zip(outputs_at(x, index, above), outputs_at(x, index, below), weights)
            finally:
                x[index] = values[index]
            change = sum(((high - low) * g).sum() for high, low, g in changes if g is not None)
            gradient[index] = change / (float(above) - float(below))  # the step after rounding
        gradients.append(cuda.to_device(cuda.device_of(x), gradient))
    return gradients


@cuda.on_device_of_arguments
def check_backward(
    func: Callable[..., Any],
    x_data: Any,
    y_grad: Any,
    params: Any = (),
    eps: float = 1e-3,
    atol: float = 1e-5,
    rtol: float = 1e-4,
    no_grads: Sequence[bool] | None = None,
    dtype: Any = None,
) -> None:
    """Raise AssertionError unless the gradients of `func` match finite differences, element by element.

    It calls `func` twice for each element, so keep the arrays small. No array or gradient is left changed.

    Args:
        func: Takes Variables and returns one or a tuple. It must give the same result each time.
        x_data: The input array, or a tuple of them.
        y_grad: The gradient of the output, or a tuple of them. None means ones.
        params: Parameters that `func` uses, to be checked too.
        no_grads: True for each input to leave out. Integer inputs always are.
        dtype: The dtype in which to take the differences; float64 makes them accurate for float32 inputs.
    """
    xs = [Variable(x) for x in _tuple(x_data)]
    if no_grads is not None and len(no_grads) != len(xs):
        raise ValueError(f"no_grads must have {len(xs)} entries, got {len(no_grads)}")
    skipped = no_grads or [False] * len(xs)
    checked = {f"input {i}": x for i, x in enumerate(xs) if x.requires_grad and not skipped[i]}
    checked |= {f"parameter {i}": param for i, param in enumerate(_tuple(params))}
    if not checked:
        raise ValueError("x_data or params must hold a floating-point array to check, got none")

    with using_config("enable_backprop", True):
        ys = _tuple(func(*xs))
    gys = [y.xp.ones_like(y.array) for y in ys] if y_grad is None else _tuple(y_grad)
    if len(gys) != len(ys):
        raise ValueError(f"y_grad must have {len(ys)} entries, got {len(gys)}")
    used = [i for i, gy in enumerate(gys) if gy is not None]
    found = grad([ys[i] for i in used], list(checked.values()), [gys[i] for i in used])

    originals = {v: v.array for v in (*xs, *_tuple(params)) if v.dtype.kind == "f"}
    try:
        for variable, array in originals.items():
            variable.swap_arrays(array.astype(array.dtype if dtype is None else dtype), variable.grad)
        with no_backprop_mode():
            expected = numerical_grad(lambda: func(*xs), [v.array for v in checked.values()], gys, eps)
    finally:
        for variable, array in originals.items():
            variable.swap_arrays(array, variable.grad)

    for name, actual, wanted in zip(checked, found, expected):
        np.testing.assert_allclose(
            np.zeros(wanted.shape) if actual is None else _host(actual),
            _host(wanted),
            rtol,
            atol,
            equal_nan=False,
            err_msg=f"the gradient of {name} (actual) differs from finite differences (desired)",
        )
