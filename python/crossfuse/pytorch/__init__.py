"""The `torch.compile` backend, which translates ATen graphs into Crossfuse's."""
