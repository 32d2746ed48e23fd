"""Lightning moves a method that has already run to other precisions and devices."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import pyro_genuq as gq

pytestmark = pytest.mark.filterwarnings("ignore:::lightning.*")


def trained(kind, **options):
    lightning = pytest.importorskip("lightning")

    class Training(lightning.LightningModule):
        def training_step(self, batch):
            return self.loss(*batch) / len(batch[0])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.05)

    x = torch.rand(256, 1)
    y = 3 * x + 0.2 * torch.randn(256, 1)
    method, module = kind(gq.nets.MLP(1, 1, (8,))), Training()
    method.normalize(x, y)
    method.sample(x[:2], 1)
    module.loss = method.loss(method.model, method.guide)
    trainer = lightning.Trainer(max_epochs=6, devices=1, barebones=True, **options)
    trainer.fit(module, DataLoader(TensorDataset(x, y), 32, shuffle=True))
    mean = method.predict([[0.2], [0.8]]).mean
    assert mean.flatten().tolist() == pytest.approx([0.6, 2.4], abs=0.35)
    return mean


def test_a_method_learns_in_other_precisions():
    assert trained(gq.MeanField, accelerator="cpu", precision="64-true").dtype == torch.float64
    assert trained(gq.GenUQ, accelerator="cpu", precision="bf16-mixed").dtype == torch.float32


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("kind", [gq.GenUQ, gq.Flow])
def test_a_method_learns_on_a_gpu_and_comes_back(kind):
    assert trained(kind, accelerator="gpu").is_cpu
