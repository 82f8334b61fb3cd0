// Paints the server's coarse heat map grid with bicubic smoothing.

const SIZE = 192;
// Red, green, blue and opacity at even steps of heat. The legend in viewer.css has the same colours.
const RAMP = [
  [60, 30, 200, 0],
  [90, 40, 225, 45],
  [185, 40, 205, 115],
  [255, 45, 115, 170],
  [255, 150, 90, 205],
];

export function paintHeatmap(canvas, rows) {
  canvas.width = canvas.height = SIZE;
  const image = new ImageData(SIZE, SIZE);
  const [down, across] = [weightsFor(rows.length), weightsFor(rows[0].length)];
  const stretched = across.map((weights) => rows.map((row) => blend(row, weights)));
  for (let y = 0; y < SIZE; y++) {
    for (let x = 0; x < SIZE; x++) {
      const heat = blend(stretched[x], down[y]) * fade(x, rows[0].length) * fade(y, rows.length);
      image.data.set(colourOf(heat), 4 * (y * SIZE + x));
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

/** The interpolation weight of each cell, for each pixel along one side. A cell's value sits at its centre. */
function weightsFor(cells) {
  return Array.from({ length: SIZE }, (_, pixel) => {
    const position = ((pixel + 0.5) / SIZE) * cells - 0.5;
    return Array.from({ length: cells }, (_, cell) => catmullRom(Math.abs(position - cell)));
  });
}

function catmullRom(distance) {
  if (distance < 1) return 1.5 * distance ** 3 - 2.5 * distance ** 2 + 1;
  return distance < 2 ? -0.5 * distance ** 3 + 2.5 * distance ** 2 - 4 * distance + 2 : 0;
}

const blend = (values, weights) => values.reduce((sum, value, cell) => sum + value * weights[cell], 0);

/** Fades the map out over its outer half cell, since a hard edge would look like part of the image. */
function fade(pixel, cells) {
  const cellsFromEdge = (Math.min(pixel, SIZE - 1 - pixel) * cells) / SIZE;
  return Math.sin(Math.PI * Math.min(0.5, cellsFromEdge));
}

function colourOf(heat) {
  const position = Math.min(Math.max(heat, 0), 1) * (RAMP.length - 1);
  const step = Math.min(Math.floor(position), RAMP.length - 2);
  return RAMP[step].map((low, channel) => low + (RAMP[step + 1][channel] - low) * (position - step));
}
