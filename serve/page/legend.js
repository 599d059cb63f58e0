// The words and the legend that go with each view of an image.

import { element, percent } from "./dom.js";
import { colourOf, EVIDENCE_COLOUR } from "./overlay.js";
import { edge, placeOf } from "./patches.js";

const NAMED_UP_TO = 8; // clusters; more share one entry of the legend
const FULL_GRID = 8; // cells a side
const THIRDS = [
  ["top left", "top", "top right"],
  ["left", "centre", "right"],
  ["bottom left", "bottom", "bottom right"],
];

export const PHOTO_HINT = "This is the picture as the service read it. Choose Evidence to see why it got its class.";
export const CLUSTERS_HINT =
  "The model cuts the picture into patches, and groups those that it finds alike into clusters. " +
  "Click a patch with a dot to see where it looks.";
export const UNPICKED_REMARK = "No cluster picked that patch.";

/** It says where the peak is, for someone who cannot see the colours. */
export function evidenceHint(evidence, share) {
  const { label, score, grid, values } = evidence;
  const peak = Math.max(...values);
  if (peak <= 0) return `No part of this picture supports “${label}”.`;
  const [across, down] = placeOf(evidence, values.indexOf(peak)).map((line, axis) => {
    const middle = edge(evidence, axis, line + 0.5);
    return middle < 1 / 3 ? 0 : middle < 2 / 3 ? 1 : 2;
  });
  const faint = share < 0.5 ? ` They are faint, since it scores only ${percent(score)}.` : "";
  const coarse = grid < FULL_GRID ? " The map is coarse, since a finer one would pass the service's deadline." : "";
  return `The orange parts support “${label}”, most of all at the ${THIRDS[down][across]}.${faint}${coarse}`;
}

export function evidenceLegend() {
  return [entry("wide", "Less to more support", ramp(EVIDENCE_COLOUR))];
}

export function attentionHint(maps) {
  const clusters = `cluster${maps.picked_by.length > 1 ? "s" : ""} ${maps.picked_by.join(" and ")}`;
  return (
    `The outlined patch is in ${clusters}. It draws on the coloured patches, wherever they lie: ` +
    "the stronger the colour, the more attention it pays to that patch."
  );
}

export function clustersLegend(maps, chosen) {
  const colours = maps.clusters.map((_, cluster) => colourOf(cluster));
  const clusters =
    colours.length <= NAMED_UP_TO
      ? colours.map((colour, cluster) => entry("", `Cluster ${cluster}`, colour))
      : [entry("wide", `${colours.length} clusters, one colour each`, stripes(colours))];
  return [
    ...clusters,
    entry("", "In several", stripes(colours.slice(0, 2))),
    entry("", "In none", "#999"),
    ...marks(chosen !== null),
  ];
}

export function attentionLegend(maps) {
  return [entry("wide", "Less to more attention", ramp(colourOf(maps.picked_by[0]))), ...marks(true)];
}

function marks(hasOutline) {
  return [entry("dot", "Can be clicked"), ...(hasOutline ? [entry("outline", "Chosen patch")] : [])];
}

function ramp(colour) {
  return `linear-gradient(to right, #bbb, ${colour})`;
}

function stripes(colours) {
  const stops = colours.map((colour, index) => `${colour} 0 ${(100 * (index + 1)) / colours.length}%`);
  return `linear-gradient(to right, ${stops.join()})`;
}

function entry(className, text, background = "") {
  const swatch = element("i", { className });
  swatch.style.background = background;
  return element("span", {}, swatch, text);
}
