"""Memory-bound fusions from real models. `n` scales the rows: 1 on a CPU, 8 on a GPU.

Each returns the function and its inputs. One whose inputs require gradients is timed
forward and backward together. `low`, where taken, is the model's storage type.
"""

import torch
import torch.nn.functional as F


def leaf(*shape, dtype):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def load_bias_gelu(n, low):
    return lambda x, b: F.gelu(x + b), (
        torch.randn(2048 * n, 4096, dtype=low),
        torch.randn(4096, dtype=low),
    )


def load_swiglu_train(n, low):
    def fn(x):
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    return fn, (leaf(1024 * n, 2 * 5632, dtype=low),)


def rms_norm_with_residual(x, residual, weight):
    total = x + residual
    wide = total.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(
        x.dtype
    ), total


def load_rms_norm_residual(n, low):
    x, residual = torch.randn(2, 2048 * n, 4096, dtype=low)
    return rms_norm_with_residual, (x, residual, torch.randn(4096, dtype=low))


def load_rms_norm_residual_train(n, low):
    shapes = ((2048 * n, 4096), (2048 * n, 4096), (4096,))
    return rms_norm_with_residual, tuple(leaf(*s, dtype=low) for s in shapes)


def load_layer_norm_train(n, low):
    shapes = ((8192 * n, 1024), (1024,), (1024,))
    return lambda x, w, b: F.layer_norm(x, (1024,), w, b), tuple(
        leaf(*s, dtype=low) for s in shapes
    )


def load_masked_softmax(n, low):
    def fn(scores, mask):
        return F.softmax((scores * 0.125).masked_fill(mask, -torch.inf), dim=-1)

    mask = torch.ones(512, 512, dtype=torch.bool).triu(1)
    return fn, (torch.randn(2 * n, 16, 512, 512, dtype=low), mask)


def load_cross_entropy_train(n, low):
    inputs = (leaf(256 * n, 50257, dtype=low), torch.randint(0, 50257, (256 * n,)))
    return lambda logits, target: F.cross_entropy(logits.float(), target), inputs


def load_rotary_embedding(n, low):
    def fn(q, k, cos, sin):
        def turn(x):
            x = x.transpose(1, 2)
            return x * cos + torch.cat((-x[..., 64:], x[..., :64]), dim=-1) * sin

        return turn(q), turn(k)

    shapes = ((n, 2048, 32, 128), (n, 2048, 8, 128), (2048, 128), (2048, 128))
    return fn, tuple(torch.randn(s, dtype=low) for s in shapes)


def batch_norm_relu(n, low, layout):
    def fn(x, w, b):
        return F.relu(F.batch_norm(x, None, None, w, b, training=True))

    x = torch.randn(32 * n, 64, 56, 56, dtype=low).to(memory_format=layout).requires_grad_()
    return fn, (x, leaf(64, dtype=torch.float32), leaf(64, dtype=torch.float32))


def load_batch_norm_relu_train(n, low):
    return batch_norm_relu(n, low, torch.contiguous_format)


def load_batch_norm_relu_channels_last_train(n, low):
    return batch_norm_relu(n, low, torch.channels_last)


def load_adamw_step(n):
    def fn(weights, grads, means, squares):
        for w, g, m, v in zip(weights, grads, means, squares, strict=True):
            m.lerp_(g, 0.1)
            v.mul_(0.999).addcmul_(g, g, value=0.001)
            w.mul_(1 - 1e-5).addcdiv_(m, v.sqrt() + 1e-8, value=-0.05)
        return weights[0].sum()

    shapes = [(512 * n, 512), (512,), (2048 * n, 512), (2048,)] * 4
    return fn, tuple([torch.rand(s) for s in shapes] for _ in range(4))


def load_int8_quantize(n, low):
    def fn(x):
        scale = x.float().abs().amax(-1, keepdim=True) / 127
        return (x / scale).round().clamp(-127, 127).to(torch.int8), scale

    return fn, (torch.randn(2048 * n, 4096, dtype=low),)


def load_transpose_add(n, low):
    inputs = (torch.randn(2048 * n, 4096, dtype=low), torch.randn(4096, 2048 * n, dtype=low))
    return lambda a, b: a + b.t(), inputs


def load_column_variance(n, low):
    return lambda x: torch.var_mean(x.float(), dim=0), (torch.randn(16384 * n, 768, dtype=low),)


def load_column_log_softmax_sum(n):
    def fn(x, peak):
        shifted = x - peak
        return ((shifted - shifted.exp().sum(1, keepdim=True).log()) * x).sum()

    return fn, (torch.randn(1, 256 * n, 32128), torch.randn(1, 1, 32128))


def load_permute_reshape_add(n):
    def fn(a, b, c):
        return c + (a + b).permute(2, 0, 1, 3).reshape(c.shape)

    a, b = torch.randn(2, 8 * n, 12, 4096, 8)
    return fn, (a, b, torch.randn(4096, 8 * n, 96))


def load_upsample_norm_backward(n):
    def fn(grad, keep, gain, centred):
        b, c, h, w = keep.shape
        blocks = F.pad(grad, (-1, -1, -1, -1)).reshape(b, c, h, 2, w, 2)
        pooled = torch.where(keep, blocks.float().sum(3).half().float().sum(4).half(), 0.0).float()
        total = pooled.sum((0, 2, 3), keepdim=True)
        moment = (pooled * centred).sum((0, 2, 3), keepdim=True)
        return (gain * (pooled - (total + moment * centred) / (b * h * w))).half(), total, moment

    shape = (2 * n, 96, 120, 160)
    grad = torch.randn(2 * n, 96, 242, 322, dtype=torch.float16)
    return fn, (
        grad,
        torch.rand(shape) < 0.5,
        torch.randn(1, 96, 1, 1).expand(shape),
        torch.randn(shape),
    )
