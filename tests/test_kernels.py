"""Derivative kernels against gpytorch's plain ones and against symbolic derivatives."""

from functools import cache, partial

import gpytorch
import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_genuq.qep import RBF, Matern

D = sympy.Symbol("d")
KINDS = {  # the kernel, its formula for d >= 0, and the highest order to try
    "rbf": (RBF, sympy.exp(-(D**2) / 2), 4),
    "5/2": (partial(Matern, 2.5), (1 + (r := sympy.sqrt(5) * D) + r**2 / 3) * sympy.exp(-r), 2),
    "7/2": (
        partial(Matern, 3.5),
        (1 + (r := sympy.sqrt(7) * D) + 2 * r**2 / 5 + r**3 / 15) * sympy.exp(-r),
        3,
    ),
}
SCALES = torch.tensor([0.7, 1.9, 0.4, 1.0], dtype=torch.float64)
each_kind = pytest.mark.parametrize("kind", KINDS)


def build(kind, axes):
    kernel = KINDS[kind][0](ard_num_dims=axes).double()
    kernel.lengthscale = SCALES[:axes]
    return kernel


@cache
def symbolic(kind, order):
    return sympy.lambdify(D, KINDS[kind][1].diff(D, order))


@pytest.mark.parametrize(("kind", "nu"), [("rbf", None), ("5/2", 2.5)])
def test_values_match_gpytorch_in_one_dimension(kind, nu):
    other = (gpytorch.kernels.MaternKernel(nu) if nu else gpytorch.kernels.RBFKernel()).double()
    other.lengthscale = SCALES[0]
    x, z = torch.randn(6, 1).double(), torch.randn(4, 1).double()
    torch.testing.assert_close(build(kind, 1)(x, z).to_dense(), other(x, z).to_dense())


@each_kind
@given(data=st.data(), axes=st.integers(1, 4))
def test_any_mixed_derivative_matches_sympy_also_at_zero_distance(kind, data, axes):
    orders = st.tuples(*[st.integers(0, KINDS[kind][2])] * axes)
    left, right, x = data.draw(orders), data.draw(orders), torch.randn(5, axes).double()
    gaps, expected = (x[:, None] - x[:3]) / SCALES[:axes], (-1) ** sum(right)
    for axis, order in enumerate(a + b for a, b in zip(left, right, strict=True)):
        gap = gaps[..., axis]
        sign = gap.sign() if order % 2 else 1
        expected = (
            expected
            * sign
            * torch.tensor(symbolic(kind, order)(gap.abs().numpy()))
            / SCALES[axis] ** order
        )
    kernel = build(kind, axes)
    found = kernel(x, x[:3], left=left, right=right).to_dense()
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9 * expected.abs().max().item())
    torch.testing.assert_close(kernel(x[:3], diag=True, left=left, right=right), found.diagonal())


@each_kind
def test_gradients_are_right_where_points_coincide(kind):
    kernel, x = build(kind, 2), torch.randn(3, 2).double()
    for left in [(0, 0), (1, 0), (1, 2)]:
        z = x.clone().requires_grad_()
        assert torch.autograd.gradcheck(partial(kernel.forward, x, left=left), z, atol=1e-4)


def test_batches_of_kernels_and_a_shared_lengthscale():
    kernel, x = RBF(batch_shape=torch.Size([2])).double(), torch.randn(2, 4, 3).double()
    kernel.lengthscale = SCALES[:2, None, None]
    single = RBF().double()
    single.lengthscale = SCALES[1]
    found = kernel(x, left=(0, 1, 2)).to_dense()
    torch.testing.assert_close(found[1], single(x[1], left=(0, 1, 2)).to_dense())


def test_a_missing_derivative_is_named():
    with pytest.raises(ValueError, match="lacks the derivative"):
        Matern(2.5)(torch.zeros(1, 1), left=(3,)).to_dense()
