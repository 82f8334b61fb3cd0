// Where the crops lie in an image. A box is [left, top, right, bottom], in pixels of the upright image.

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
