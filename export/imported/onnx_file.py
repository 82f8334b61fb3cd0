"""A plain ONNX file, with the labels and the preprocessing that the user gives."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final, NamedTuple, get_args

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from pydantic import ValidationError

from alexserve.errors import InvalidRequest, UnusableModel, first_fault, one_line
from alexserve.export.imported.exportable import ExportableOnnx
from alexserve.export.imported.inputs import ImageInput
from alexserve.export.imported.standard_form import OnnxClassifier
from alexserve.images.preprocessing import CROP_SIZE, IMAGE_SIZE, Preprocessing
from alexserve.labels import Labels, read_labels
from alexserve.options import RGB, ChannelOrder, Interpolation, normalisation

log = logging.getLogger(__name__)

_RAW_PIXELS: Final = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}
_USUAL_VALUES: Final = (
    "The usual ones are --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 (torchvision and most of timm), "
    "--mean 0.5,0.5,0.5 --std 0.5,0.5,0.5 (pixels from -1 to 1), --mean 0,0,0 --std 1,1,1 (from 0 to 1), "
    "and --mean 0,0,0 --std 0.003922,0.003922,0.003922 (from 0 to 255)"
)


class InputOptions(NamedTuple):
    """What an ONNX file does not say about its input. None means that the option was not given."""

    size: int | None = None
    crop_share: float | None = None
    interpolation: Interpolation | None = None
    channel_order: ChannelOrder | None = None
    squash: bool = False


def load_onnx_file(
    file: Path, labels_file: Path | None, mean: RGB | None, std: RGB | None, options: InputOptions
) -> ExportableOnnx:
    with explaining_failures(file):
        model = _read(file)
        image_input = ImageInput.of(model)
        preprocessing = _preprocessing(image_input, normalisation(mean, std), options)
        classifier = OnnxClassifier(model, preprocessing, options.channel_order or "rgb")
        output, labels = _labelled_output(classifier.outputs, labels_file)
        standard, network = classifier.in_standard_form(output, file.stem)
    _log_assumptions(image_input, preprocessing, options)
    return ExportableOnnx(standard, network, labels, preprocessing, {"source": file.name})


@contextmanager
def explaining_failures(source: object) -> Iterator[None]:
    try:
        yield
    except InvalidRequest:
        raise
    except Exception as error:  # besides our own, those of ONNX and ONNX Runtime, which share no base class
        raise UnusableModel(f"{source} cannot be served: {one_line(error)}") from error


def _read(file: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(file, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise UnusableModel("it is damaged, or is not an ONNX file") from error
    if not model.graph.node:
        raise UnusableModel("it holds no graph")
    try:
        onnx.load_external_data_for_model(model, str(file.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise UnusableModel(f"its weights are in another file, which must lie beside it: {one_line(error)}") from error
    return model


def _preprocessing(image_input: ImageInput, given: dict[str, RGB], options: InputOptions) -> Preprocessing:
    if image_input.dtype == np.uint8:
        if given:
            raise InvalidRequest("this graph takes uint8 pixels as they are, so leave out --mean and --std")
    elif len(given) < 2:
        raise InvalidRequest(f"an ONNX file does not say how to scale pixels: give --mean and --std. {_USUAL_VALUES}")
    size = image_input.side or (CROP_SIZE if options.size is None else options.size)
    if options.size not in (None, size):
        raise InvalidRequest(f"--size is {options.size}, but this graph takes only {size} x {size}")
    share = CROP_SIZE / IMAGE_SIZE if options.crop_share is None else options.crop_share
    if not 0 < share <= 1:
        raise InvalidRequest("--crop-share must be above 0, and at most 1")
    if options.channel_order not in (None, *get_args(ChannelOrder)):
        raise InvalidRequest("--channel-order must be rgb or bgr")
    resizing = {"interpolation": options.interpolation or "bilinear", "squash": options.squash}
    try:
        return Preprocessing.model_validate(
            {"resize": math.floor(size / share), "crop": size, **resizing, **(given or _RAW_PIXELS)}
        )
    except ValidationError as error:
        raise InvalidRequest(f"cannot preprocess images that way: {first_fault(error)}") from error


def _labelled_output(outputs: dict[str, int], labels_file: Path | None) -> tuple[str, Labels]:
    """Of several outputs, the first that is as long as the labels."""
    if not labels_file:
        raise InvalidRequest("an ONNX file does not name its classes: give --labels FILE")
    errors = []
    for name, length in outputs.items():
        try:
            return name, read_labels(labels_file, length)
        except InvalidRequest as error:
            errors.append(error)
    raise errors[0]


def _log_assumptions(image_input: ImageInput, preprocessing: Preprocessing, options: InputOptions) -> None:
    defaults = {
        f"--size {preprocessing.crop}": options.size or image_input.side,
        f"--crop-share {CROP_SIZE / IMAGE_SIZE}": options.crop_share,
        f"--interpolation {preprocessing.interpolation}": options.interpolation,
        "--channel-order rgb": options.channel_order or image_input.channels == 1,
    }
    if assumed := [option for option, known in defaults.items() if not known]:
        log.warning("Assuming %s. If the model was trained otherwise, export it again.", " ".join(assumed))
    if image_input.dtype == np.uint8:
        log.info("The graph takes uint8, so it gets pixels from 0 to 255.")
    log.info("%s", preprocessing.description())
