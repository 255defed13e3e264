"""Models from `transformers`: pretrained GPT-2, and a shrunken Llama with random weights."""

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
def test_pretrained_gpt2_generates_eagers_tokens(hf):
    name = "openai-community/gpt2"
    try:
        model = hf.AutoModelForCausalLM.from_pretrained(name)
        prompt = hf.AutoTokenizer.from_pretrained(name)("A compiler is", return_tensors="pt")
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    settings = {"max_new_tokens": 40, "do_sample": False, "pad_token_id": model.config.eos_token_id}
    want = model.generate(**prompt, **settings)
    model.forward = torch.compile(model.forward, backend="crossfuse", options={"strict": True})
    with crossfuse.profile() as profile:
        got = model.generate(**prompt, **settings)
    assert got.tolist() == want.tolist()
    assert len(profile.launches) > 40 * model.config.n_layer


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
