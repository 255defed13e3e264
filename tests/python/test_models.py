"""A shrunken Llama from `transformers`, with random weights."""

import copy

import pytest
import torch

import crossfuse

pytestmark = pytest.mark.full


@pytest.fixture
def hf():
    return pytest.importorskip("transformers")


@pytest.fixture
def llama(hf):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 211}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2, **sizes, **heads))


@torch.no_grad()
def test_a_token_writes_no_copy_of_a_static_cache(hf, llama):
    def decode(model, length):
        cache = hf.StaticCache(config=llama.config, max_cache_len=length)
        tokens = [llama(torch.tensor([[5, 9, 2]]), past_key_values=cache).logits[:, -1:].argmax(-1)]
        for _ in range(4):
            with crossfuse.profile() as profile:
                tokens.append(model(tokens[-1], past_key_values=cache).logits.argmax(-1))
        assert not profile.fallbacks
        return torch.cat(tokens).tolist(), sum(each.bytes_written for each in profile.launches)

    llama.eval()
    fused = torch.compile(llama, backend="crossfuse", fullgraph=True, dynamic=False)
    (tokens, short), (_, long) = decode(fused, 64), decode(fused, 2048)
    print(f"bytes written for a token: {short} with 64 places, {long} with 2048")
    assert tokens == decode(llama, 64)[0]
    # Only the attention mask has an element for each place. The cache has 1,024 bytes for each.
    assert long - short <= 4 * (2048 - 64)


def test_adamw_follows_eagers_loss(llama):
    batches = torch.randint(0, 211, (5, 2, 16))

    def train(wrap):
        model = copy.deepcopy(llama)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        run, step, losses = wrap(model), wrap(optimizer.step), []
        for ids in batches.repeat(10, 1, 1):
            optimizer.zero_grad()
            losses.append(run(input_ids=ids, labels=ids, use_cache=False).loss)
            losses[-1].backward()
            step()
        return torch.stack(losses)

    got = train(lambda fn: torch.compile(fn, backend="crossfuse", options={"strict": True}))
    torch.testing.assert_close(got, train(lambda fn: fn), rtol=1e-3, atol=0)
