import pytest
import torch
from pytorch_optimizer import SOAP
from torch import nn

from pyro_genuq.training.schedules import descend
from pyro_genuq.training.soap import Soap


@pytest.mark.parametrize("shape", [(4, 4), (1, 1), (3, 4, 5), (300, 4, 2)])
def test_it_takes_the_steps_of_the_librarys_soap(shape):
    ours = [nn.Parameter(torch.randn(shape, dtype=torch.float64)) for _ in range(3)]
    theirs = [nn.Parameter(p.detach().clone()) for p in ours]
    start = torch.stack(ours).detach()
    options = {"weight_decay": 0, "precondition_frequency": 20, "max_precondition_dim": 256}
    optimizers = [Soap(ours, (0.95, 0.99)), SOAP(theirs, betas=(0.95, 0.99), **options)]
    for _ in range(50):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        descend(optimizers, 0.01)
    moved = torch.stack(theirs) - start
    torch.testing.assert_close(
        torch.stack(ours) - start, moved, atol=1e-3 * moved.std().item(), rtol=0
    )
