// The grid of a reply's `maps` or `evidence`. Patches are numbered row by row. An axis is 0 across, and 1 down.

export function placeOf(maps, patch) {
  return [patch % maps.grid, Math.floor(patch / maps.grid)];
}

export function patchAt(maps, column, row) {
  const within = (index) => Math.min(maps.grid - 1, Math.max(0, Math.floor(index)));
  return within(row) * maps.grid + within(column);
}

/** The patch at a point of the preview, given in fractions of it. */
export function patchUnder(maps, point) {
  const [column, row] = point.map((share, axis) => {
    const [first, last] = [edge(maps, axis, 0), edge(maps, axis, maps.grid)];
    return (maps.grid * (share - first)) / (last - first);
  });
  return patchAt(maps, column, row);
}

/** Where a grid line lies, in fractions of the preview. The preview leaves out any padding, which lies past 0 to 1. */
export function edge(maps, axis, line) {
  const [start, end] = [Math.max(0, maps.view[axis]), Math.min(1, maps.view[axis + 2])];
  return (edgeInImage(maps, axis, line) - start) / (end - start);
}

/** A point of the patch as /explain takes it, in fractions of the whole image. Null if the patch is all padding. */
export function pointIn(maps, patch) {
  const point = placeOf(maps, patch).map((line, axis) => {
    const start = Math.max(0, edgeInImage(maps, axis, line));
    const end = Math.min(1, edgeInImage(maps, axis, line + 1));
    return end - start > 1e-6 ? (start + end) / 2 : null;
  });
  return point.includes(null) ? null : point;
}

/** In whole pixels, so that neighbours meet without a seam, and cut to the canvas. */
export function boxOf(pen, maps, patch) {
  const [column, row] = placeOf(maps, patch);
  const pixel = (axis, line, length) => Math.round(Math.min(1, Math.max(0, edge(maps, axis, line))) * length);
  const x = (line) => pixel(0, line, pen.canvas.width);
  const y = (line) => pixel(1, line, pen.canvas.height);
  return [x(column), y(row), x(column + 1) - x(column), y(row + 1) - y(row)];
}

function edgeInImage({ view, grid }, axis, line) {
  return view[axis] + ((view[axis + 2] - view[axis]) * line) / grid;
}
