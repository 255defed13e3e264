"""Training steps of three small models from `transformers`, with random weights.

The parameters are passed as an input so that their gradients count. The floor means nothing here.
"""

import torch
import transformers as hf


def language_model(n, family, head, **settings):
    config = getattr(hf, f"{family}Config")(
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=2,
        num_attention_heads=4,
        vocab_size=8000,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
        **settings,
    )
    model = getattr(hf, family + head)(config).train()
    model.loss_type = "ForCausalLM"  # GPT-2 otherwise logs a warning, which Dynamo cannot trace.
    inputs = (torch.randint(1, 8000, (4, 128 * n)), list(model.parameters()))
    return lambda ids, _: model(input_ids=ids, labels=ids).loss, inputs


def load_gpt2(n):
    return language_model(n, "GPT2", "LMHeadModel", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


def load_llama(n):
    return language_model(n, "Llama", "ForCausalLM")


def load_resnet(n):
    config = hf.ResNetConfig(
        embedding_size=64, hidden_sizes=[64, 128], depths=[1, 1], num_labels=10
    )
    model = hf.ResNetForImageClassification(config).train()
    side = 128 if n == 1 else 512
    inputs = (torch.randn(8, 3, side, side), torch.randint(10, (8,)), list(model.parameters()))
    return lambda x, y, _: model(pixel_values=x, labels=y).loss, inputs
