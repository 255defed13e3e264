"""nvFuser's Python frontend, so that its scripts run on any of Crossfuse's devices."""

from crossfuse.nvfuser.definition import FusionDefinition
from crossfuse.nvfuser.dtypes import (
    DataType,
    python_scalar_to_nvfuser_dtype,
    torch_dtype_to_nvfuser_dtype,
)
from crossfuse.nvfuser.handles import Scalar, Tensor
from crossfuse.nvfuser.printing import compute_tensor_descriptor

TensorView = Tensor  # Its name in nvfuser_direct.

__all__ = [
    "DataType",
    "FusionDefinition",
    "Scalar",
    "Tensor",
    "TensorView",
    "compute_tensor_descriptor",
    "python_scalar_to_nvfuser_dtype",
    "torch_dtype_to_nvfuser_dtype",
]
