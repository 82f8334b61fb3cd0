"""How an ONNX classifier takes its images."""

from typing import Final, NamedTuple, Self

import numpy as np
from onnx import ModelProto, TensorProto, helper

from alexserve.engine.backends.graph_builder import Graph, integers
from alexserve.errors import UnusableModel
from alexserve.options import ChannelOrder

_PIXEL_TYPES: Final = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8)
_LUMA: Final = np.array([0.299, 0.587, 0.114], np.float32).reshape(1, 3, 1, 1)  # as Pillow converts to grey


class ImageInput(NamedTuple):
    """None stands for a size that the graph leaves open."""

    dtype: np.dtype
    batch: int | None
    channels: int
    channels_last: bool
    side: int | None

    @classmethod
    def of(cls, model: ModelProto) -> Self:
        constants = {tensor.name for tensor in model.graph.initializer}
        inputs = [each for each in model.graph.input if each.name not in constants]
        if len(inputs) != 1:
            names = ", ".join(each.name for each in inputs)
            raise UnusableModel(f"it has {len(inputs)} inputs ({names}), and an image classifier has one")
        tensor = inputs[0].type.tensor_type
        shape = [each.dim_value if each.dim_value > 0 else None for each in tensor.shape.dim]
        if tensor.elem_type not in _PIXEL_TYPES or len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
            raise UnusableModel(
                f"its input is {helper.printable_type(inputs[0].type)}, and an image classifier takes floats or uint8, "
                "as [N, channels, height, width] or [N, height, width, channels], with 3 channels or 1"
            )
        channels_last = shape[1] not in (1, 3)
        channels, height, width = (shape[3], *shape[1:3]) if channels_last else shape[1:]
        if height and width and height != width:
            raise UnusableModel(f"it takes images of {width} x {height}, and alexserve only cuts square crops")
        assert channels
        return cls(
            helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape[0], channels, channels_last, height or width
        )

    def from_crops(self, graph: Graph, x: str, channel_order: ChannelOrder) -> str:
        """Add the nodes that turn normalised float32 RGB crops, [N, 3, side, side], into this input."""
        if self.channels == 1:
            x = graph("Conv", x, _LUMA)
        elif channel_order == "bgr":
            x = graph("Gather", x, integers(2, 1, 0), axis=1)
        if self.channels_last:
            x = graph("Transpose", x, perm=[0, 2, 3, 1])
        if self.dtype == np.uint8:
            x = graph("Add", x, np.float32(0.5))  # the cast rounds down
        return graph.cast(x, self.dtype)
