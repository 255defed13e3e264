"""Generates tokens from a tiny random language model of transformers, with a static cache."""

import torch
import transformers


def tiny_model() -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def main(compiled: bool = True) -> torch.Tensor:
    model = tiny_model()
    model.generation_config.cache_implementation = "static"

    if compiled:
        model.forward = torch.compile(model.forward, backend="crossfuse", fullgraph=True)

    return model.generate(torch.tensor([[5, 17, 42, 8]]), max_new_tokens=12, do_sample=False)


if __name__ == "__main__":
    print("tokens:", main())
