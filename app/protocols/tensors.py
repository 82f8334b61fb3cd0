"""Reads and writes Open Inference Protocol messages: JSON, optionally followed by a binary tensor."""

import math
import struct
from collections.abc import Sequence
from typing import Annotated, Final, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from alexserve.app.protocols.common import VERSION
from alexserve.app.uploads.json_bodies import Base64Text, from_base64
from alexserve.app.uploads.reader import UploadReader
from alexserve.engine.backends.interface import Floats
from alexserve.engine.engine import NamedImage
from alexserve.engine.tasks import Probabilities
from alexserve.errors import InvalidRequest
from alexserve.options import Crops

JSON_LENGTH_HEADER: Final = "Inference-Header-Content-Length"

_ADVICE: Final = "The one input is `image`, BYTES, of shape [N]: image files. The one output is `probabilities`"
_ELEMENT_LENGTH: Final = struct.Struct("<I")


class BinarySize(BaseModel):
    binary_data_size: int | None = None


class InputTensor(BaseModel):
    name: Literal["image"]
    datatype: Literal["BYTES"]
    shape: list[Annotated[int, Field(ge=1)]] = Field(min_length=1, max_length=2)
    parameters: BinarySize | None = None
    data: list[Base64Text | tuple[Base64Text]] | None = Field(None, description="Each file as base64.")


class OutputParameters(BaseModel):
    binary_data: bool | None = None
    classification: int = Field(default=0, ge=0, description="Return this many `probability:index:label` per image.")


class RequestedOutput(BaseModel):
    name: Literal["probabilities"]
    parameters: OutputParameters | None = None


class RequestParameters(BaseModel):
    binary_data_output: bool = False
    crops: Crops | None = None


class InferRequest(BaseModel):
    id: str | None = None
    parameters: RequestParameters | None = None
    inputs: list[InputTensor] = Field(min_length=1, max_length=1)
    outputs: list[RequestedOutput] | None = Field(None, max_length=1)


class OutputTensor(BaseModel):
    name: Literal["probabilities"] = "probabilities"
    datatype: Literal["FP32", "BYTES"]
    shape: tuple[int, int]
    parameters: BinarySize | None = None
    data: list[float] | list[str] | None = None


class InferReply(BaseModel):
    model_name: str
    model_version: str = VERSION
    id: str | None = None
    outputs: list[OutputTensor]


class ParsedRequest(NamedTuple):
    id: str | None
    images: list[NamedImage]
    crops: Crops | None
    classification: int
    binary_output: bool


def read_request(uploads: UploadReader, json_length: str | None, body: bytes) -> ParsedRequest:
    split = len(body) if json_length is None else _checked_length(json_length, len(body))
    message = uploads.validated(InferRequest, body[:split], _ADVICE)
    overall = message.parameters or RequestParameters()
    output = (message.outputs[0].parameters if message.outputs else None) or OutputParameters()
    images = _images(uploads, message.inputs[0], memoryview(body)[split:])
    binary_output = overall.binary_data_output if output.binary_data is None else output.binary_data
    return ParsedRequest(message.id, images, overall.crops, output.classification, binary_output)


def write_reply(parsed: ParsedRequest, task: Probabilities, rows: Sequence[Floats]) -> tuple[bytes, bytes]:
    """Returns the JSON and the binary tensor, which is empty unless it was requested."""
    binary = b""
    if parsed.classification:
        texts = [f"{score}:{index}:{label}" for row in rows for index, label, score in task.top_k(row)]
        output = OutputTensor(datatype="BYTES", shape=(len(rows), len(texts) // len(rows)))
        if parsed.binary_output:
            binary = b"".join(_ELEMENT_LENGTH.pack(len(text)) + text for text in map(str.encode, texts))
        else:
            output.data = texts
    else:
        numbers = np.concatenate(rows, dtype="<f4")
        output = OutputTensor(datatype="FP32", shape=(len(rows), len(rows[0])))
        if parsed.binary_output:
            binary = numbers.tobytes()
        else:
            output.data = numbers.tolist()
    output.parameters = BinarySize(binary_data_size=len(binary)) if binary else None
    reply = InferReply(model_name=task.model.name, id=parsed.id, outputs=[output])
    return reply.model_dump_json(exclude_none=True).encode(), binary


def _checked_length(text: str, body_size: int) -> int:
    if not (text.isdecimal() and len(text) < 20 and 0 < int(text) <= body_size):
        raise InvalidRequest(f"{JSON_LENGTH_HEADER} must be the length of the JSON, in a body of {body_size} bytes")
    return int(text)


def _images(uploads: UploadReader, tensor: InputTensor, binary: memoryview) -> list[NamedImage]:
    count, size = tensor.shape[0], tensor.parameters.binary_data_size if tensor.parameters else None
    if math.prod(tensor.shape) != count:
        raise InvalidRequest(f"the shape must be [N] or [N, 1]. {_ADVICE}")
    uploads.check_image_count(count)
    if (tensor.data is None) == (size is None):
        raise InvalidRequest("the input must have either `data` or the parameter `binary_data_size`")
    if (size or 0) != len(binary):
        raise InvalidRequest(f"binary_data_size is {size or 0}, but {len(binary)} bytes follow the JSON")
    if tensor.data is None:
        return [NamedImage(None, file) for file in _elements(binary, count)]
    if len(tensor.data) != count:
        raise InvalidRequest(f"the shape says {count} images, but `data` has {len(tensor.data)}")
    return [NamedImage(None, from_base64(each if isinstance(each, bytes) else each[0])) for each in tensor.data]


def _elements(binary: memoryview, count: int) -> list[bytes]:
    elements: list[bytes] = []
    end = 0
    while len(elements) < count and (start := end + _ELEMENT_LENGTH.size) <= len(binary):
        end = start + _ELEMENT_LENGTH.unpack_from(binary, end)[0]
        elements.append(bytes(binary[start:end]))
    if (len(elements), end) != (count, len(binary)):
        raise InvalidRequest(f"the binary data must be {count} files, each after its length in 4 little-endian bytes")
    return elements
