"""Writes small saved models in a folder, for the fuzzer to start from."""

import sys
from pathlib import Path

import torch
from torch import nn

import crossfuse


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.register_buffer("rows", torch.zeros(6, 4))

    def forward(self, ids):
        self.rows.index_copy_(0, ids, self.embed(ids))
        return self.rows[1:].softmax(0) @ self.rows.t()


MODELS = {
    "packed": (nn.Linear(4, 16), torch.ones(3, 4), ["cpu"]),
    "image": (nn.Sequential(nn.Conv2d(2, 2, 3), nn.MaxPool2d(2)), torch.ones(2, 2, 6, 6), []),
    "state": (Cache(), torch.tensor([1, 2]), []),
}
for name, (module, x, devices) in MODELS.items():
    program = torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    crossfuse.save(program, Path(sys.argv[1], f"{name}.xfm"), devices=devices)
