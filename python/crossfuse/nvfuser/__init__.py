"""nvFuser's Python frontend, so that its scripts run on any of Crossfuse's devices."""

from crossfuse.nvfuser.definition import FusionDefinition
from crossfuse.nvfuser.dtypes import DataType, torch_dtype_to_nvfuser_dtype
from crossfuse.nvfuser.handles import Scalar, Tensor

__all__ = ["DataType", "FusionDefinition", "Scalar", "Tensor", "torch_dtype_to_nvfuser_dtype"]
