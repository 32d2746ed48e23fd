"""Showing a module's own parameters to Pyro's optimisers."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import pyro
from pyro.poutine.runtime import am_i_wrapped, effectful
from torch import nn
from torch.distributions import constraints

_declaring = ContextVar("declaring", default=True)


def declare_parameters(prefix: str, module: nn.Module) -> None:
    """Issue a ``pyro.param`` statement for each trainable parameter of ``module``.

    The module owns the values. ``pyro.module`` lets the param store own them, so a second module
    under the same name, such as a deep copy, would never train. Here it takes the name over.
    """
    if not (_declaring.get() and am_i_wrapped()):
        return
    store = pyro.get_param_store()
    for local, parameter in module.named_parameters():
        if parameter.requires_grad:
            name = f"{prefix}.{local}"
            if name in store and store.param_name(parameter) != name:
                del store[name]
            if store.param_name(parameter) is None:
                # Assignment would copy a parameter that is not contiguous.
                store.set_state(
                    {"params": {name: parameter}, "constraints": {name: constraints.real}}
                )
            # pyro.param would hang this link on the parameter itself, where module_local_params
            # strips it before SVI has read it.
            alias: Any = parameter.detach()
            alias.unconstrained = weakref.ref(parameter)
            known = store.param_name(parameter) or name
            _param_statement(known, alias, name=known, constraint=constraints.real)


@effectful(type="param")
def _param_statement(_: str, value: Any, constraint: Any) -> Any:
    return value


@contextmanager
def undeclared() -> Iterator[None]:
    """Skip those statements, which cost a millisecond a step, where no Pyro optimiser listens."""
    token = _declaring.set(False)
    try:
        yield
    finally:
        _declaring.reset(token)
