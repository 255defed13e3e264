"""Saves a sentence encoder for embed.c. It needs transformers."""

import argparse
from pathlib import Path

import torch
import transformers

import crossfuse

MOST_TOKENS = 256  # As in embed.c. The model was trained on no more.


class Encoder(torch.nn.Module):
    """Gives one sentence's mean over its tokens, at unit length."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(self.model(ids).last_hidden_state.mean(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="such as minilm.xfm")
    args = parser.parse_args()

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    sizes = ({1: torch.export.Dim("tokens", max=MOST_TOKENS)},)
    with torch.no_grad():
        ids = torch.ones(1, 16, dtype=torch.int32)
        program = torch.export.export(Encoder(model).eval(), (ids,), dynamic_shapes=sizes)
    crossfuse.save(program, args.file)


if __name__ == "__main__":
    main()
