"""Trains a small regression with Lightning."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        loss = nn.functional.mse_loss(self.body(x), y)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main(compiled: bool = True) -> torch.Tensor:
    torch.manual_seed(0)
    model, x = Regression(), torch.randn(64, 16)
    data = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=16)

    if compiled:
        model = torch.compile(model, backend="crossfuse")

    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    return trainer.callback_metrics["loss"]


if __name__ == "__main__":
    print("last loss:", main())
