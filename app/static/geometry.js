// The positions of the crops. A box is [left, top, right, bottom], in pixels of the upright image.

const CORNERS = [[-1, -1], [1, -1], [-1, 1], [1, 1]];
const CENTRE = [0, 0];

/** The centre comes last. Ten crops have five outlines, since each crop is also used mirrored. */
export function cropBoxes({ width, height }, crops, { resize, crop, squash }) {
  const [across, down] = [width, height].map((side) => (squash ? side : Math.min(width, height)) / resize);
  const shift = (resize - crop) / 2;
  return (crops === 10 ? [...CORNERS, CENTRE] : [CENTRE]).map(([x, y]) => {
    const left = width / 2 + (x * shift - crop / 2) * across;
    const top = height / 2 + (y * shift - crop / 2) * down;
    return [left, top, left + crop * across, top + crop * down];
  });
}
