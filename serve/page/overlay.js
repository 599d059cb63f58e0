// Drawing evidence, clusters and attention on the canvas that lies over the preview.

import { clickablePatches, clustersByPatch, edge, placeOf } from "./patches.js";

const COLOURS = ["#2f7bf6", "#f59f00", "#12b886", "#e64aa9", "#8f5cf7", "#22c7e6", "#f03e3e", "#b5d922"];
const GOLDEN_ANGLE = 137.5; // degrees of hue; further colours land far from the ones before
const FAINTEST = 0.2; // of the best class's colour: that of a class that scores nothing
const CLEAR_FALL = Math.LN2; // halves the odds. A map that stays below it may be noise, and is drawn fainter.

export const EVIDENCE_COLOUR = "#ff5a00";

export function colourOf(cluster) {
  return COLOURS[cluster] ?? `hsl(${(cluster * GOLDEN_ANGLE) % 360} 80% ${cluster % 2 ? 62 : 42}%)`;
}

/** The cells that support the class: the stronger, the more they do. `share` is its score over the best class's. */
export function drawEvidence(pen, evidence, share) {
  const peak = Math.max(CLEAR_FALL, ...evidence.values);
  const strength = 0.8 * (FAINTEST + (1 - FAINTEST) * share);
  pen.fillStyle = EVIDENCE_COLOUR;
  evidence.values.forEach((value, cell) => {
    if (value <= 0) return;
    pen.globalAlpha = (strength * value) / peak;
    pen.fillRect(...boxOf(pen, evidence, cell));
  });
  pen.globalAlpha = 1;
}

/** Each patch in its cluster's colour. A patch of several clusters gets a stripe of each. */
export function drawClusters(pen, maps) {
  Object.assign(pen, { globalAlpha: 0.55, strokeStyle: "white", lineWidth: 1.5 });
  clustersByPatch(maps).forEach((clusters, patch) => {
    const [x, y, width, height] = boxOf(pen, maps, patch);
    clusters.forEach((cluster, stripe) => {
      pen.fillStyle = colourOf(cluster);
      pen.fillRect(x + (stripe * width) / clusters.length, y, width / clusters.length, height);
    });
    pen.strokeRect(x, y, width, height);
  });
  pen.globalAlpha = 1;
}

/** The patches that `maps.token` attends to, in its cluster's colour: the stronger, the more attention. */
export function drawAttention(pen, maps) {
  const peak = Math.max(...maps.attention);
  pen.fillStyle = colourOf(maps.picked_by[0]);
  for (const patch of new Set(maps.picked_by.flatMap((cluster) => maps.clusters[cluster].keys))) {
    pen.globalAlpha = 0.15 + (0.75 * maps.attention[patch]) / peak;
    pen.fillRect(...boxOf(pen, maps, patch));
  }
  pen.globalAlpha = 1;
}

export function drawDots(pen, maps) {
  Object.assign(pen, { fillStyle: "white", strokeStyle: "rgb(0 0 0 / .6)", lineWidth: 1.5 });
  for (const patch of clickablePatches(maps)) {
    const [x, y, width, height] = boxOf(pen, maps, patch);
    pen.beginPath();
    pen.arc(x + width / 2, y + height / 2, Math.min(8, width / 7, height / 7), 0, 2 * Math.PI);
    pen.fill();
    pen.stroke();
  }
}

/** White on black, which shows on any image. */
export function drawOutline(pen, maps, patch) {
  for (const [strokeStyle, lineWidth] of [["black", 10], ["white", 5]]) {
    Object.assign(pen, { strokeStyle, lineWidth });
    pen.strokeRect(...boxOf(pen, maps, patch));
  }
}

/** In whole pixels, so that neighbours meet without a seam, and cut to the canvas. */
function boxOf(pen, maps, patch) {
  const [column, row] = placeOf(maps, patch);
  const pixel = (axis, line, length) => Math.round(Math.min(1, Math.max(0, edge(maps, axis, line))) * length);
  const x = (line) => pixel(0, line, pen.canvas.width);
  const y = (line) => pixel(1, line, pen.canvas.height);
  return [x(column), y(row), x(column + 1) - x(column), y(row + 1) - y(row)];
}
