"""Samples an image from a pipeline of diffusers with a tiny random UNet."""

import diffusers
import torch


def main(compiled: bool = True) -> torch.Tensor:
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    pipeline = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())

    if compiled:
        pipeline.unet = torch.compile(pipeline.unet, backend="crossfuse", fullgraph=True)

    return torch.from_numpy(pipeline(num_inference_steps=3, output_type="np").images)


if __name__ == "__main__":
    print("mean pixel:", main().mean())
