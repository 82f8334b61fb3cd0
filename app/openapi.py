"""OpenAPI schemas for request and reply bodies. The routes handle raw bodies, so FastAPI cannot derive these."""

import base64
from collections.abc import Mapping
from io import BytesIO
from typing import Any, Final

from PIL import Image
from pydantic import BaseModel

from alexserve.app.schemas import Base64Images

_FILE: Final = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
_FORM: Final = {"type": "object", "properties": {"files": {"type": "array", "items": _FILE}}}


def request_body(json_shape: type[BaseModel], example: Mapping[str, object], form: bool = True) -> dict[str, Any]:
    """Swagger UI prefills its form with `example`, so that must be a valid request."""
    schema = json_shape.model_json_schema()
    content: dict[str, object] = {"multipart/form-data": {"schema": _FORM}} if form else {}
    content["application/json"] = {"schema": _inlined(schema, schema.pop("$defs", {})), "example": example}
    content["application/octet-stream"] = {"schema": _FILE}
    return {"requestBody": {"required": True, "content": content}}


def _inlined(part: Any, definitions: Mapping[str, Any]) -> Any:
    """Inlines each `$ref`, which would no longer resolve once the schema is embedded in the OpenAPI description."""
    match part:
        case {"$ref": str(reference)}:
            return _inlined(definitions[reference.rpartition("/")[2]], definitions)
        case dict():
            return {key: _inlined(value, definitions) for key, value in part.items()}
        case list():
            return [_inlined(value, definitions) for value in part]
    return part


def _example_image() -> str:
    Image.new("RGB", (8, 8), "gold").save(file := BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


EXAMPLE_IMAGE: Final = _example_image()
IMAGES_BODY: Final = request_body(Base64Images, {"image": EXAMPLE_IMAGE})
BINARY_REPLY: Final = {"content": {"application/octet-stream": {"schema": _FILE}}}
PREVIEW_REPLY: Final = {
    "content": {"image/jpeg": {"schema": {"type": "string", "format": "binary"}}},
    "headers": {
        f"X-Image-{side}": {"description": "Of the full-size upright image, in pixels.", "schema": {"type": "integer"}}
        for side in ("Width", "Height")
    },
}
