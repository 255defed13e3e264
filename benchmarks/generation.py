#!/usr/bin/env python3
"""Times text generation through `transformers`' own `generate`, beside llama.cpp.

The model is SmolLM2-135M, with a static cache, a prompt of 256 tokens and greedy decoding.
llama.cpp runs if its `llama-bench` is on the path and the `gguf` package is installed. It gets
random weights of the same shapes, in F32, BF16 or Q8_0. int8 needs torchao, and has float32
activations. Figures are tokens a second, each the best of its rounds.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from bench import describe_machine, keep_freed_memory, require_vectorized_inductor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW = 256, 33
Rates = dict[str, float]


def prompt_ids() -> torch.Tensor:
    text = " ".join(f"Line {i} of the list says {i * 7}." for i in range(60))
    return hf.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :PROMPT]


def generator(backend: str, weights: str) -> Callable[[int], torch.Tensor]:
    dtype = torch.bfloat16 if weights == "bfloat16" else torch.float32
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).eval()
    if weights == "int8":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(
            model, Int8WeightOnlyConfig(), filter_fn=lambda m, _: isinstance(m, torch.nn.Linear)
        )
    if backend != "eager":
        model.forward = torch.compile(model.forward, backend=backend, fullgraph=True, dynamic=False)
    ids = prompt_ids()
    cache = hf.StaticCache(config=model.config, max_cache_len=PROMPT + NEW)

    def generate(count: int) -> torch.Tensor:
        cache.reset()
        settings = {
            "min_new_tokens": count,
            "max_new_tokens": count,
            "do_sample": False,
            "disable_compile": True,
        }
        return model.generate(
            ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **settings
        )[0, PROMPT:]

    return generate


def timed(generate: Callable[[int], torch.Tensor], count: int) -> float:
    start = time.perf_counter()
    generate(count)
    return time.perf_counter() - start


def write_gguf(path: Path, weights: str) -> None:
    import gguf

    c = hf.AutoConfig.from_pretrained(MODEL)
    width, inner = c.hidden_size, c.intermediate_size
    narrow = width // c.num_attention_heads * c.num_key_value_heads
    kind = gguf.GGMLQuantizationType[
        {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0"}[weights]
    ]
    out = gguf.GGUFWriter(path, "llama")
    for key, value in {
        "context_length": 2048, "embedding_length": width, "feed_forward_length": inner,
        "block_count": c.num_hidden_layers, "head_count": c.num_attention_heads,
        "head_count_kv": c.num_key_value_heads, "layer_norm_rms_eps": c.rms_norm_eps,
        "vocab_size": c.vocab_size, "tokenizer_model": "none",
    }.items():  # fmt: skip
        getattr(out, f"add_{key}")(value)
    layer = {
        "attn_norm": [width], "ffn_norm": [width], "attn_q": [width, width],
        "attn_k": [narrow, width], "attn_v": [narrow, width], "attn_output": [width, width],
        "ffn_gate": [inner, width], "ffn_up": [inner, width], "ffn_down": [width, inner],
    }  # fmt: skip
    shapes = {
        f"blk.{i}.{name}": shape
        for i in range(c.num_hidden_layers)
        for name, shape in layer.items()
    }
    for name, shape in {
        "token_embd": [c.vocab_size, width],
        "output_norm": [width],
        **shapes,
    }.items():
        if len(shape) == 1:
            out.add_tensor(f"{name}.weight", torch.ones(shape).numpy())
        else:
            out.add_tensor(
                f"{name}.weight",
                gguf.quantize((torch.randn(shape) / 50).numpy(), kind),
                raw_dtype=kind,
            )
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def llama_cpp(weights: str, rounds: int) -> Rates:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_gguf(path, weights)

        def best(*flags: object) -> float:
            command = [
                "llama-bench",
                "-m",
                path,
                "-t",
                torch.get_num_threads(),
                "-r",
                rounds,
                "-o",
                "json",
                *flags,
            ]
            report = subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
            return float(max(json.loads(report)[0]["samples_ts"]))

        return {
            "prompt": best("-p", PROMPT, "-n", 0),
            "decode": best("-p", 0, "-n", NEW - 1, "-d", PROMPT),
        }


def measure(weights: str, args: argparse.Namespace) -> dict[str, Rates]:
    torch._dynamo.reset()
    contestants = {
        name: generator(name, weights)
        for name in dict.fromkeys(["eager", *args.peers, args.backend])
    }
    tokens = {name: generate(8) for name, generate in contestants.items()}
    if not torch.equal(tokens[args.backend], tokens["eager"]):
        sys.exit(f"{args.backend} generates other tokens than eager: {tokens}")
    laps = [
        {k: (timed(g, 1), timed(g, NEW)) for k, g in contestants.items()}
        for _ in range(args.rounds)
    ]
    row = {}
    for name in contestants:
        first, whole = (min(lap[name][i] for lap in laps) for i in (0, 1))
        row[name] = {"prompt": PROMPT / first, "decode": (NEW - 1) / (whole - first)}
    if shutil.which("llama-bench"):
        row["llama.cpp"] = llama_cpp(weights, args.rounds)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="crossfuse")
    parser.add_argument("--peers", type=lambda text: text.split(","), default=["inductor"])
    parser.add_argument("--weights", default="float32,bfloat16,int8")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write every figure here")
    parser.add_argument("--commit", help="the commit that is measured, for the JSON to record")
    args = parser.parse_args()

    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    keep_freed_memory()
    require_vectorized_inductor()
    torch._dynamo.config.recompile_limit = 64
    report = {"commit": args.commit, "machine": describe_machine("cpu")}
    rows: dict[str, Any] = {}
    print(f"{'weights':10}{'run by':12}{'prompt':>9}{'decode':>9}")
    for weights in args.weights.split(","):
        rows[weights] = measure(weights, args)
        for name, rates in rows[weights].items():
            print(f"{weights:10}{name:12}{rates['prompt']:9.0f}{rates['decode']:9.1f}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(report | {"weights": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
