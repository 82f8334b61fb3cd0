// Where the crops lie in a picture. A box is [left, top, right, bottom], in pixels of the upright picture.

const SQUARE = 256;
const CROP = 224;
const SLACK = SQUARE - CROP;
const CORNERS = [[0, 0], [SLACK, 0], [0, SLACK], [SLACK, SLACK]];
const CENTRE = [SLACK / 2, SLACK / 2];

/** The centre comes last. Ten crops have five outlines, as each is also used mirrored. */
export function cropBoxes({ width, height }, crops) {
  const scale = Math.min(width, height) / SQUARE;
  return (crops === 10 ? [...CORNERS, CENTRE] : [CENTRE]).map(([across, down]) => {
    const left = width / 2 + (across - SQUARE / 2) * scale;
    const top = height / 2 + (down - SQUARE / 2) * scale;
    return [left, top, left + CROP * scale, top + CROP * scale];
  });
}

/** The heat map's box is centred, so it gives away the size of a picture that the browser cannot open. */
export const sizeAround = ([left, top, right, bottom]) => ({ width: left + right, height: top + bottom });

/** False where the browser and the server read the file differently, so that an overlay would mislead. */
export function isCentredIn(box, { width, height }) {
  const implied = sizeAround(box);
  const rounding = 1 + (3 * Math.min(width, height)) / SQUARE;
  return Math.abs(implied.width - width) <= rounding && Math.abs(implied.height - height) <= rounding;
}
