"""Writing ONNX graphs as ordinary expressions."""

from collections.abc import Sequence
from typing import Final

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

Operand = str | np.ndarray | np.generic
"""The name of a value in the graph, or a constant."""

Shape = Sequence[int | str | None]

_OPSET: Final = 18
_IR_VERSION: Final = 8


class Graph:
    """Builds the ModelProto in place, because a copy of it can take hundreds of megabytes."""

    def __init__(self, name: str, dtype: DTypeLike, shape: Shape) -> None:
        self._model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="alexserve")
        self._model.opset_import.append(helper.make_opsetid("", _OPSET))
        self._graph = self._model.graph
        self._graph.name = "alexnet"
        self.input = self.add_input(name, dtype, shape)

    def add_input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))
        return name

    def constant(self, value: np.ndarray | np.generic, name: str | None = None) -> str:
        name = name or f"constant{len(self._graph.initializer)}"
        self._graph.initializer.add().CopyFrom(numpy_helper.from_array(np.asarray(value), name))
        return name

    def __call__(self, operator: str, *operands: Operand, **attributes: object) -> str:
        """Add a node, and return the name of its result."""
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        result = f"{operator}{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, inputs, [result], result, None, None, None, **attributes))
        return result

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self("Cast", value, to=_element_type(dtype))

    def add_output(self, name: str, value: str, shape: Shape, dtype: DTypeLike = np.float32) -> None:
        """`value` is renamed, so it must not be an input of any node."""
        next(node for node in self._graph.node if node.name == value).output[0] = name
        self._graph.output.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))

    def serialise(self) -> bytes:
        serialised: bytes = self._model.SerializeToString()
        return serialised


def _element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def integers(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)
