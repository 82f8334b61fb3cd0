"""Writing ONNX graphs as ordinary expressions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final, Self

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

from alexserve.images.preprocessing import Preprocessing

Operand = str | np.ndarray | np.generic
"""The name of a value in the graph, or a constant."""

Shape = Sequence[int | str | None]

_OPSET: Final = 18
_IR_VERSION: Final = 8


class Graph:
    """Builds the ModelProto in place, because a copy of it can take hundreds of megabytes."""

    def __init__(
        self, name: str, dtype: DTypeLike, shape: Shape, source: onnx.ModelProto | None = None, prefix: str = ""
    ) -> None:
        """`source` is a model to `copy` nodes from. `prefix` keeps the names of new values apart from its names."""
        self.model = onnx.ModelProto(ir_version=source.ir_version if source else _IR_VERSION, producer_name="alexserve")
        self._graph, self._prefix = self.model.graph, prefix
        self._graph.name = "network" if source else "alexnet"
        self._opsets = {each.domain: each.version for each in source.opset_import} if source else {"": _OPSET}
        self.source = {tensor.name: tensor for tensor in source.graph.initializer} if source else {}
        self._copied: set[str] = set()
        self._import_opset("")
        self.input = self.add_input(name, dtype, shape)

    @classmethod
    def with_input_of(cls, source: onnx.ModelProto, prefix: str = "") -> Self:
        graph = cls("", np.float32, [], source, prefix)
        graph._graph.input[0].CopyFrom(source.graph.input[0])
        graph.input = source.graph.input[0].name
        return graph

    def add_input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))
        return name

    def constant(self, value: np.ndarray | np.generic, name: str | None = None) -> str:
        name = name or f"{self._prefix}constant{len(self._graph.initializer)}"
        self._graph.initializer.add().CopyFrom(numpy_helper.from_array(np.asarray(value), name))
        return name

    def __call__(self, operator: str, *operands: Operand, **attributes: object) -> str:
        """Add a node, and return the name of its result. An operator outside the standard is DOMAIN.NAME."""
        domain, _, operator = operator.rpartition(".")
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        result = f"{self._prefix}{operator}{len(self._graph.node)}"
        self._graph.node.append(
            helper.make_node(operator, inputs, [result], result, None, domain or None, None, **attributes)
        )
        self._import_opset(domain)
        return result

    def copy(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """Add nodes of the source, with the constants that they read."""
        for node in nodes:
            self._graph.node.add().CopyFrom(node)
            for each in _with_subgraphs(node):
                self._import_opset(each.domain)
                for name in each.input:
                    if name in self.source and name not in self._copied:
                        self._graph.initializer.add().CopyFrom(self.source[name])
                        self._copied.add(name)

    def normalise(self, pixels: str, preprocessing: Preprocessing, channels_last: bool = False) -> str:
        """uint8 [N, rows, columns, 3] -> float32 [N, 3, rows, columns], unless the channels stay last."""
        x, scaling = self.cast(pixels, np.float32), 255 * np.array([preprocessing.mean, preprocessing.std], np.float32)
        if not channels_last:
            x, scaling = self("Transpose", x, perm=[0, 3, 1, 2]), scaling.reshape(2, 1, 3, 1, 1)
        mean, std = scaling
        return self("Div", self("Sub", x, mean), std)

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self("Cast", value, to=_element_type(dtype))

    def rename(self, value: str, name: str) -> str:
        """`value` must not yet be an input of any node."""
        next(node for node in reversed(self._graph.node) if node.name == value).output[0] = name
        return name

    def add_output(self, name: str, value: str, shape: Shape, dtype: DTypeLike = np.float32) -> None:
        self.rename(value, name)
        self._graph.output.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))

    def serialise(self) -> bytes:
        serialised: bytes = self.model.SerializeToString()
        return serialised

    def fetch(self, names: Iterable[str]) -> onnx.ModelProto:
        """Make these values outputs, leaving their types to be inferred."""
        self._graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return self.model

    def _import_opset(self, domain: str) -> None:
        if all(each.domain != domain for each in self.model.opset_import):
            self.model.opset_import.append(helper.make_opsetid(domain, self._opsets.get(domain, 1)))


def subgraph(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    graph = Graph.with_input_of(model)
    graph.copy(needed_nodes(model, outputs))
    return graph.fetch(outputs)


def needed_nodes(model: onnx.ModelProto, outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that these values depend on, in order."""
    needed, nodes = set(outputs), []
    for node in reversed(model.graph.node):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(name for each in _with_subgraphs(node) for name in each.input if name)
    return nodes[::-1]


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _with_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The branches of an If and the body of a Loop may read any value of the outer graph."""
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _with_subgraphs(inner)


def _element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def integers(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)
