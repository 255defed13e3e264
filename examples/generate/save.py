"""Saves a language model as a pair of entry points, for generate.py. It needs transformers."""

import argparse
from pathlib import Path

import torch
import transformers

import crossfuse


class NextToken(torch.nn.Module):
    """Takes tokens and the position of the first, and gives the likeliest token to follow them."""

    def __init__(self, model: transformers.PreTrainedModel, length: int) -> None:
        super().__init__()
        config = model.config
        self.model, self.cache = model, transformers.StaticCache(config, max_cache_len=length)
        heads = config.num_key_value_heads, config.head_dim
        self.cache.early_initialization(1, *heads, model.dtype, "cpu")
        for i, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}_{i}", getattr(layer, name))

    def forward(self, ids: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(start[0])
        logits = self.model(ids, past_key_values=self.cache, logits_to_keep=1).logits
        return logits.argmax(-1)


def load(name: str, weights: str) -> transformers.PreTrainedModel:
    """int8 needs torchao, and computes in float32."""
    dtype = "float32" if weights == "int8" else weights
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    if weights == "int8":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
    return model


def save(model: transformers.PreTrainedModel, length: int, path: Path) -> None:
    module, start = NextToken(model, length), torch.tensor([0])
    sizes = {"ids": {1: torch.export.Dim("tokens", max=length - 1)}, "start": None}
    with torch.no_grad():
        ids = torch.ones(1, 9, dtype=torch.long)
        prompt = torch.export.export(module, (ids, start), dynamic_shapes=sizes)
        decode = torch.export.export(module, (torch.tensor([[1]]), start))
    crossfuse.save({"prompt": prompt, "decode": decode}, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the model and its tokenizer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="float32", choices=("float32", "bfloat16", "int8"))
    parser.add_argument("--length", type=int, default=512, help="the most tokens in all")
    args = parser.parse_args()

    transformers.AutoTokenizer.from_pretrained(args.model).save_pretrained(args.folder)
    save(load(args.model, args.weights), args.length, args.folder / "model.xfm")


if __name__ == "__main__":
    main()
