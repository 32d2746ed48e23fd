"""SOAP: Adam in the eigenbasis of each matrix's gradient statistics."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_REFRESH = 20  # steps between updates of the eigenbases
_LARGEST = 256  # a longer axis keeps its own coordinates


class Soap(Optimizer):
    """The optimiser of Vyas et al. (2024), taking all tensors of one shape in one step.

    The libraries' versions loop over tensors, which costs an ensemble of small networks more
    than its gradients do. The tests hold this one to ``pytorch_optimizer.SOAP``.
    """

    def __init__(self, parameters: list[nn.Parameter], betas: tuple[float, float]) -> None:
        alike = defaultdict(list)
        for parameter in parameters:
            alike[parameter.shape, parameter.dtype, parameter.device].append(parameter)
        super().__init__([{"params": group} for group in alike.values()], {"lr": 0, "betas": betas})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the parameters. The first call only gathers statistics."""
        for group in self.param_groups:
            parameters, (first, second) = group["params"], group["betas"]
            state = self.state[parameters[0]]
            grad = torch.stack(
                [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            )
            axes = [axis for axis in range(1, grad.ndim) if 1 < grad.shape[axis] <= _LARGEST]
            if not state:
                _start(state, grad, axes, second)
                continue
            state["step"] += 1
            step, turned = int(state["step"]), _turned(grad, state)
            state["mean"].lerp_(turned, 1 - first)
            state["square"].lerp_(turned.square(), 1 - second)
            change = _turned(state["mean"] / state["square"].sqrt().add_(1e-8), state, back=True)
            rate = group["lr"] * (1 - second**step) ** 0.5 / (1 - first**step)
            torch._foreach_add_(parameters, change.unbind(), alpha=-rate)
            for axis in axes:
                rows = _rows(grad, axis)
                state[f"gram_{axis}"].baddbmm_(rows, rows.mT, beta=second, alpha=1 - second)
            if step % _REFRESH == 0:
                _refresh(state, axes)


def _rows(values: Tensor, axis: int) -> Tensor:
    return values.movedim(axis, 1).flatten(2)


def _turned(values: Tensor, state: dict[str, Tensor], back: bool = False) -> Tensor:
    """``(tensors, *shape)`` in the eigenbases, or back from them."""
    for axis in range(1, values.ndim):
        if (basis := state.get(f"basis_{axis}")) is None:
            continue
        basis = basis if back else basis.mT
        if axis == values.ndim - 1:
            values = (values.flatten(1, -2) @ basis.mT).reshape(values.shape)
        else:
            moved = values.movedim(axis, 1)
            values = (basis @ moved.flatten(2)).reshape(moved.shape).movedim(1, axis)
    return values


def _start(state: dict[str, Tensor], grad: Tensor, axes: list[int], decay: float) -> None:
    state.update(step=torch.tensor(0), mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
    for axis in axes:
        rows = _rows(grad, axis)
        state[f"gram_{axis}"] = gram = (1 - decay) * rows @ rows.mT
        state[f"basis_{axis}"] = torch.linalg.eigh(gram.double())[1].flip(-1).to(gram)
    _settle(state)


def _refresh(state: dict[str, Tensor], axes: list[int]) -> None:
    """One round of power iteration, with the directions kept in order of their eigenvalues."""
    mean = _turned(state["mean"], state, back=True)
    for axis in axes:
        basis = state[f"basis_{axis}"]
        product = state[f"gram_{axis}"] @ basis
        order = (product * basis).sum(1).argsort(descending=True)
        along = order.reshape(*order.shape, *[1] * (mean.ndim - 2)).movedim(1, axis)
        state["square"] = state["square"].take_along_dim(along, axis)
        ordered = product.take_along_dim(order[:, None], 2)
        precise = ordered.to(torch.promote_types(ordered.dtype, torch.float32))
        state[f"basis_{axis}"] = torch.linalg.qr(precise)[0].to(basis)
    state["mean"] = _turned(mean, state)
    _settle(state)


def _settle(state: dict[str, Tensor]) -> None:
    """Lay tensors out as a checkpoint gives them back, since layout changes how products round."""
    state.update({name: values.contiguous() for name, values in state.items()})
