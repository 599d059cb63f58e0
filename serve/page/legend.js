// The words and the legend that go with each view of a picture.

import { element } from "./dom.js";
import { colourOf } from "./overlay.js";

const NAMED_UP_TO = 8; // clusters; more share one entry of the legend

export const PHOTO_HINT = "This is the picture as the service read it. The model gets a smaller copy.";
export const CLUSTERS_HINT =
  "The model cuts the picture into patches, and groups those that it finds alike into clusters. " +
  "Click a patch with a dot to see where it looks.";
export const EMPTY_HINT = "No cluster picked that patch, so this head leaves it out. Choose a patch with a dot.";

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
  const ramp = `linear-gradient(to right, #bbb, ${colourOf(maps.picked_by[0])})`;
  return [entry("wide", "Less to more attention", ramp), ...marks(true)];
}

function marks(hasOutline) {
  return [entry("dot", "Can be clicked"), ...(hasOutline ? [entry("outline", "Chosen patch")] : [])];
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
