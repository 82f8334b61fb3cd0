// The positions of the crops. A box is [left, top, right, bottom], in pixels of the upright image.

const SQUARE = 256;
const CROP = 224;
const MARGIN = SQUARE - CROP;
const CORNERS = [[0, 0], [MARGIN, 0], [0, MARGIN], [MARGIN, MARGIN]];
const CENTRE = [MARGIN / 2, MARGIN / 2];

/** The centre comes last. Ten crops have five outlines, since each crop is also used mirrored. */
export function cropBoxes({ width, height }, crops) {
  const scale = Math.min(width, height) / SQUARE;
  return (crops === 10 ? [...CORNERS, CENTRE] : [CENTRE]).map(([across, down]) => {
    const left = width / 2 + (across - SQUARE / 2) * scale;
    const top = height / 2 + (down - SQUARE / 2) * scale;
    return [left, top, left + CROP * scale, top + CROP * scale];
  });
}
