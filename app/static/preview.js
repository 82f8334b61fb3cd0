// The picture as the server reads it: the first frame, upright, on white. The upload is always the untouched file.

import { takeOrientation } from "./orientation.js";

const LONGEST_SIDE = 1600;
// For each EXIF orientation, the canvas transform that sets a unit square upright.
const UPRIGHT = {
  1: [1, 0, 0, 1, 0, 0],
  2: [-1, 0, 0, 1, 1, 0],
  3: [-1, 0, 0, -1, 1, 1],
  4: [1, 0, 0, -1, 0, 1],
  5: [0, 1, 1, 0, 0, 0],
  6: [0, 1, -1, 0, 1, 0],
  7: [0, -1, -1, 0, 1, 1],
  8: [0, -1, 1, 0, 0, 1],
};

let queue = Promise.resolve();

/** `{url, width, height}` with the full upright size, or null. One at a time, as decoded photos are huge. */
export function makePreview(file, signal) {
  queue = queue.then(() => render(file, signal)).catch(() => null);
  return queue;
}

async function render(file, signal) {
  signal.throwIfAborted();
  const { orientation, blob } = await takeOrientation(file);
  const bitmap = await createImageBitmap(blob);
  const [width, height] = orientation >= 5 ? [bitmap.height, bitmap.width] : [bitmap.width, bitmap.height];
  const scale = Math.min(1, LONGEST_SIDE / Math.max(width, height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(scale * width);
  canvas.height = Math.ceil(scale * height);
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.fillStyle = "white";
  context.scale(canvas.width, canvas.height);
  context.fillRect(0, 0, 1, 1);
  context.transform(...UPRIGHT[orientation]);
  context.drawImage(bitmap, 0, 0, 1, 1);
  bitmap.close();
  const small = await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.92));
  signal.throwIfAborted();
  return { url: URL.createObjectURL(small), width, height };
}
