"""Other kinds of fusion, at awkward sizes: short and odd axes, strided views, windows, gathers.

They follow the conventions of workloads.py.
"""

import torch
import torch.nn.functional as F
from workloads import leaf


def load_gelu_tanh_train(n, low):
    inputs = (leaf(1999 * n, 3001, dtype=low), leaf(3001, dtype=low))
    return lambda x, b: F.gelu(x + b, approximate="tanh"), inputs


def load_mish_train(n, low):
    return F.mish, (leaf(1000 * n, 4099, dtype=low),)


def load_hardswish_scale_train(n, low):
    def fn(x, gate):
        return F.hardswish(x) * torch.sigmoid(gate)

    return fn, (leaf(48 * n, 240, 19, 19, dtype=low), leaf(48 * n, 240, 1, 1, dtype=low))


def load_lstm_cell_train(n, low):
    def fn(a, b, bias, cell):
        i, f, g, o = (a + b + bias).chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell

    shapes = ((1500 * n, 2600), (1500 * n, 2600), (2600,), (1500 * n, 650))
    return fn, tuple(leaf(*s, dtype=low) for s in shapes)


def load_sinusoids(n):
    def fn(time, rate):
        angle = time[:, None] * rate
        return torch.cat((angle.sin(), angle.cos()), -1)

    return fn, (torch.rand(12000 * n) * 1000, torch.rand(160))


def load_gamma_curve(n):
    def fn(x):
        return torch.where(x > 0.04045, ((x + 0.055) / 1.055) ** 2.4, x / 12.92)

    return fn, (torch.rand(2 * n, 3, 720, 1280),)


def group_norm_silu(n, low, layout):
    x = torch.randn(8 * n, 320, 40, 40, dtype=low).to(memory_format=layout).requires_grad_()
    inputs = (x, leaf(320, dtype=low), leaf(320, dtype=low))
    return lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), inputs


def load_group_norm_silu_train(n, low):
    return group_norm_silu(n, low, torch.contiguous_format)


def load_group_norm_silu_channels_last_train(n, low):
    return group_norm_silu(n, low, torch.channels_last)


def load_instance_norm_train(n, low):
    def fn(x, w, b):
        return F.leaky_relu(F.instance_norm(x, weight=w, bias=b), 0.2)

    return fn, tuple(leaf(*s, dtype=low) for s in ((8 * n, 96, 75, 75), (96,), (96,)))


def load_batch_norm_small_images_train(n, low):
    def fn(x, skip, w, b):
        return F.relu(F.batch_norm(x, None, None, w, b, training=True) + skip)

    images = (leaf(64 * n, 1024, 7, 7, dtype=low) for _ in range(2))
    return fn, (*images, leaf(1024, dtype=torch.float32), leaf(1024, dtype=torch.float32))


def load_channel_norm_train(n, low):
    def fn(x, w, b):
        return F.layer_norm(x.permute(0, 2, 3, 1), (96,), w, b).permute(0, 3, 1, 2).contiguous()

    return fn, tuple(leaf(*s, dtype=low) for s in ((16 * n, 96, 56, 56), (96,), (96,)))


def load_head_norm_train(n, low):
    inputs = (leaf(4 * n, 577, 24, 72, dtype=low), leaf(72, dtype=low))
    return lambda q, w: F.rms_norm(q, (72,), w).transpose(1, 2), inputs


def load_modulated_norm_train(n, low):
    def fn(x, shift, scale):
        return F.layer_norm(x, (1152,)) * (1 + scale[:, None]) + shift[:, None]

    shapes = ((16 * n, 256, 1152), (16 * n, 1152), (16 * n, 1152))
    return fn, tuple(leaf(*s, dtype=low) for s in shapes)


def load_softmax_of_ten(n, low):
    return lambda x: x.softmax(-1), (torch.randn(400_000 * n, 10, dtype=low),)


def load_window_softmax_train(n, low):
    inputs = (leaf(256 * n, 6, 49, 49, dtype=low), leaf(6, 49, 49, dtype=low))
    return lambda x, bias: (x * 0.17 + bias).softmax(-1), inputs


def load_capped_softmax(n, low):
    def fn(x):
        return (torch.tanh(x / 50) * 50).softmax(-1)

    return fn, (torch.randn(10 * n, 12, 197, 197, dtype=low),)


def load_segmentation_loss_train(n):
    inputs = (
        leaf(4 * n, 21, 225, 225, dtype=torch.float32),
        torch.randint(21, (4 * n, 225, 225)),
    )
    return F.cross_entropy, inputs


def load_smoothed_loss_train(n):
    inputs = (leaf(4000 * n, 1000, dtype=torch.float32), torch.randint(1000, (4000 * n,)))
    return lambda x, target: F.cross_entropy(x, target, label_smoothing=0.1), inputs


def load_focal_loss_train(n):
    def fn(x, target):
        p = x.sigmoid()
        miss = 1 - (p * target + (1 - p) * (1 - target))
        return (F.binary_cross_entropy_with_logits(x, target, reduction="none") * miss**2).mean()

    return fn, (leaf(40_000 * n, 91, dtype=torch.float32), torch.rand(40_000 * n, 91).round())


def load_distillation_loss_train(n):
    def fn(x, teacher):
        return F.kl_div((x / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="batchmean")

    return fn, (leaf(128 * n, 32003, dtype=torch.float32), torch.randn(128 * n, 32003))


def load_cosine_similarity(n, low):
    return F.cosine_similarity, torch.randn(2, 20_000 * n, 300, dtype=low).unbind()


def load_unit_vectors(n):
    return lambda x: F.normalize(x, dim=-1), (torch.randn(2_000_000 * n, 3),)


def load_box_overlaps(n):
    def fn(a, b):
        def area(x):
            return (x[:, 2] - x[:, 0]) * (x[:, 3] - x[:, 1])

        low, high = torch.max(a[:, None, :2], b[:, :2]), torch.min(a[:, None, 2:], b[:, 2:])
        sides = (high - low).clamp(min=0)
        common = sides[..., 0] * sides[..., 1]
        return common / (area(a)[:, None] + area(b) - common)

    corner = torch.tensor([0.0, 0.0, 1.0, 1.0])
    return fn, (torch.rand(2500 * n, 4) + corner, torch.rand(1801, 4) + corner)


def load_decode_image(n):
    def fn(pixels, mean, deviation):
        return ((pixels.permute(0, 3, 1, 2) / 255 - mean) / deviation).contiguous()

    pixels = torch.randint(256, (32 * n, 224, 224, 3), dtype=torch.uint8)
    return fn, (pixels, torch.rand(3, 1, 1), torch.rand(3, 1, 1) + 1)


def load_interleaved_rotary(n, low):
    def fn(x, cos, sin):
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)

    shapes = ((2 * n, 1500, 20, 80), (1500, 1, 40), (1500, 1, 40))
    return fn, tuple(torch.randn(s, dtype=low) for s in shapes)


def load_pixel_shuffle(n, low):
    def fn(x, b):
        return F.pixel_shuffle(F.relu(x + b), 2)

    return fn, (torch.randn(4 * n, 128, 90, 110, dtype=low), torch.randn(128, 1, 1, dtype=low))


def load_shifted_windows(n, low):
    def fn(x):
        x = torch.roll(x, (-3, -3), (1, 2)).view(-1, 8, 7, 8, 7, 96)
        return x.transpose(2, 3).reshape(-1, 49, 96) * 2

    return fn, (torch.randn(16 * n, 56, 56, 96, dtype=low),)


def load_pad_short_rows(n, low):
    return lambda x: F.pad(F.relu(x), (1, 1, 1, 1)), (torch.randn(64 * n, 384, 14, 14, dtype=low),)


def load_reflect_pad(n, low):
    x = torch.randn(4 * n, 64, 127, 127, dtype=low)
    return lambda x: F.pad(x * 0.5, (3, 3, 3, 3), mode="reflect"), (x,)


def load_cat_narrow_columns(n, low):
    inputs = tuple(torch.randn(100_000 * n, width, dtype=low) for width in (13, 3, 27))
    return lambda a, b, c: torch.cat((a.relu(), b, c * 2), 1), inputs


def load_upsample_cat(n, low):
    def fn(x, skip):
        return torch.cat((F.interpolate(x, scale_factor=2.0), skip), 1).relu()

    shapes = ((4 * n, 128, 38, 38), (4 * n, 64, 76, 76))
    return fn, tuple(torch.randn(s, dtype=low) for s in shapes)


def load_bilinear_resize(n):
    def fn(x):
        return F.interpolate(x, size=(150, 150), mode="bilinear") + 1

    return fn, (torch.randn(4 * n, 48, 65, 65),)


def load_max_pool_train(n, low):
    return lambda x: F.max_pool2d(F.relu(x), 3, 2, 1), (leaf(6 * n, 64, 112, 112, dtype=low),)


def load_max_pool_channels_last(n, low):
    x = torch.randn(8 * n, 64, 112, 112, dtype=low).to(memory_format=torch.channels_last)
    return lambda x: F.max_pool2d(F.relu(x), 3, 2, 1), (x,)


def load_average_pool_train(n, low):
    return lambda x: F.avg_pool2d(F.relu(x), 2), (leaf(16 * n, 128, 56, 56, dtype=low),)


def load_global_pool(n, low):
    return lambda x: F.silu(x).mean((2, 3)), (torch.randn(96 * n, 1280, 7, 7, dtype=low),)


def load_stencil(n):
    def fn(u):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u[1:-1, 1:-1] + 0.1 * (around - 4 * u[1:-1, 1:-1])

    return fn, (torch.randn(2500 * n, 2500),)


def load_embedding_norm_train(n):
    def fn(ids, words, places, w, b):
        return F.layer_norm(F.embedding(ids, words) + places, (768,), w, b)

    shapes = ((5000, 768), (384, 768), (768,), (768,))
    ids = torch.randint(5000, (12 * n, 384))
    return fn, (ids, *(leaf(*s, dtype=torch.float32) for s in shapes))


def load_message_passing(n):
    def fn(x, source, target, weight):
        return torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None])

    edges = torch.randint(20_000, (2, 100_000 * n))
    return fn, (torch.randn(20_000, 50), *edges, torch.rand(100_000 * n))


def load_token_log_probabilities(n, low):
    def fn(x, ids):
        return x.float().log_softmax(-1).gather(-1, ids)

    return fn, (torch.randn(200 * n, 32001, dtype=low), torch.randint(32001, (200 * n, 1)))


def load_argmax_rows(n, low):
    inputs = (torch.randn(6000 * n, 1001, dtype=low), torch.randn(1001, dtype=low))
    return lambda x, b: (x * b.sign()).max(-1), inputs


def load_cumulative_weights(n):
    def fn(density, step):
        depth = density * step
        return (1 - (-depth).exp()) * (depth - depth.cumsum(-1)).exp()

    return fn, (torch.rand(20_000 * n, 192), torch.rand(20_000 * n, 192) / 50)


def load_masked_mean(n, low):
    def fn(x, mask):
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    return fn, (torch.randn(64 * n, 250, 384, dtype=low), torch.rand(64 * n, 250) < 0.8)


def load_dequantize_nibbles(n, low):
    def fn(packed, scale):
        values = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
        return (values.to(scale.dtype) - 8) * scale

    packed = torch.randint(256, (2048 * n, 32, 64), dtype=torch.uint8)
    return fn, (packed, torch.rand(2048 * n, 32, 1, dtype=low))


def load_clip_many_gradients(n):
    def fn(weights, grads):
        norm = torch.stack([g.norm() for g in grads]).norm()
        for w, g in zip(weights, grads, strict=True):
            w.sub_(g * (0.1 / (norm + 1e-6)).clamp(max=1))
        return norm

    shapes = [(96 * n, 97), (97,), (200 * n, 301), (301,)] * 15
    return fn, tuple([torch.rand(s) for s in shapes] for _ in range(2))
