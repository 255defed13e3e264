"""Trains a tiny random language model with Hugging Face's Trainer. It needs accelerate too."""

import tempfile

import torch
import transformers


def main(compiled: bool = True) -> torch.Tensor:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (32, 12))]

    if compiled:
        # `torch_compile_backend` takes only the names that accelerate lists, so leave it unset.
        model.compile(backend="crossfuse")

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=4, learning_rate=0.01, logging_steps=1, report_to=[]
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
    return torch.tensor([step["loss"] for step in trainer.state.log_history if "loss" in step])


if __name__ == "__main__":
    print("losses:", main())
