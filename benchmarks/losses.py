"""The last layer of a language model with its loss, whose logits are most of a step's memory."""

import torch
import torch.nn.functional as F


def load_linear_cross_entropy_train(n):
    rows, width, vocabulary = 512 * n, 256, 50_000
    hidden = torch.randn(rows, width, requires_grad=True)
    weight = (torch.randn(vocabulary, width) / width**0.5).requires_grad_()
    inputs = hidden, weight, torch.randint(vocabulary, (rows,))
    return lambda x, w, labels: F.cross_entropy(F.linear(x, w), labels), inputs
