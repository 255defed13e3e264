"""Continues a text with the model that save.py wrote. It needs tokenizers, and no PyTorch."""

import argparse
import time
from pathlib import Path

import numpy
import tokenizers

import crossfuse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text")
    parser.add_argument("--tokens", type=int, default=40, help="how many to add")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    tokenizer = tokenizers.Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    model = crossfuse.load(args.folder / "model.xfm", args.device)
    ids = tokenizer.encode(args.text).ids
    (token,) = model.run("prompt", numpy.array([ids], numpy.int64), numpy.array([0]))
    times = []
    for _ in range(args.tokens):
        ids.append(numpy.from_dlpack(token).item())
        start = time.perf_counter()
        (token,) = model.run("decode", token, numpy.array([len(ids) - 1]))
        times.append(time.perf_counter() - start)
    print(tokenizer.decode(ids))
    print(f"{1 / numpy.median(times):.0f} tokens a second")


if __name__ == "__main__":
    main()
