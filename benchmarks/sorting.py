"""Samplers, routers and sorts, for bench.py. `n` scales the rows.

A sampler's noise is an input, so that every contestant must draw the same tokens. No row has equal
elements, whose order eager leaves open.
"""

import torch

VOCABULARY = 128_000


def distinct(rows, length):
    """Normally distributed."""
    ranks = torch.rand(rows, length).argsort(-1)
    return torch.erfinv((ranks + 0.5) / length * 2 - 1).mul(3)


def top_k_sampler(rows):
    def sample(logits, noise):
        best, tokens = (logits / 0.8).topk(50)
        return tokens.gather(-1, (best.softmax(-1) / noise).argmax(-1, keepdim=True))

    return sample, (distinct(rows, VOCABULARY), torch.empty(rows, 50).exponential_())


def load_top_k_sampler(n):
    return top_k_sampler(n)


def load_top_k_sampler_batch(n):
    return top_k_sampler(16 * n)


def load_top_k_by_threshold(n):
    def sample(logits, noise):
        logits = logits / 0.8
        kept = logits.masked_fill(logits < logits.topk(50).values[..., -1:], -torch.inf)
        return (kept.softmax(-1) / noise).argmax(-1, keepdim=True)

    return sample, (distinct(n, VOCABULARY), torch.empty(n, VOCABULARY).exponential_())


def load_top_p_sampler(n):
    def sample(logits, noise):
        chances, tokens = (logits / 0.8).softmax(-1).sort(descending=True, stable=True)
        kept = chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0)
        return tokens.gather(-1, (kept / noise).argmax(-1, keepdim=True))

    return sample, (distinct(n, VOCABULARY), torch.empty(n, VOCABULARY).exponential_())


def router(tokens, experts, chosen):
    def route(logits):
        shares, picked = logits.softmax(-1).topk(chosen)
        return shares / shares.sum(-1, keepdim=True), picked

    return route, (distinct(tokens, experts),)


def load_top_2_of_8(n):
    return router(4096 * n, 8, 2)


def load_top_2_of_64(n):
    return router(4096 * n, 64, 2)


def load_top_8_of_128(n):
    return router(4096 * n, 128, 8)


def load_sort_short_rows(n):
    return torch.sort, (distinct(8192 * n, 16),)


def load_sort_rows(n):
    return torch.sort, (distinct(256 * n, 1024),)


def load_sort_columns(n):
    return lambda x: x.sort(0), (distinct(256 * n, 1024).T.contiguous(),)


def load_sort_one_row(n):
    return torch.sort, (distinct(1, 2**20 * n)[0].double(),)


def load_sort_one_row_float32(n):
    return lambda x: x.sort(stable=True), (torch.randn(2**20 * n),)


def load_sort_integers(n):
    return lambda x: x.sort(stable=True), (torch.randint(50_000, (2**20 * n,)),)


def load_median(n):
    return lambda x: x.median(-1), (distinct(256 * n, 1001),)
