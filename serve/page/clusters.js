// The Clusters and Attention views: choosing their patch, layer and head, drawing them, and their legends.

import { $, legendEntry, ramp } from "./dom.js";
import { boxOf, patchAt, patchUnder, placeOf, pointIn } from "./patches.js";

const COLOURS = ["#2f7bf6", "#f59f00", "#12b886", "#e64aa9", "#8f5cf7", "#22c7e6", "#f03e3e", "#b5d922"];
const GOLDEN_ANGLE = 137.5; // degrees of hue; further colours land far from the ones before
const NAMED_UP_TO = 8; // clusters; more share one entry of the legend
const CLUSTERS_HINT =
  "The model cuts the image into patches, and groups those that it finds alike into clusters. " +
  "Click a patch with a dot to see where it looks.";
const UNPICKED_REMARK = "No cluster picked that patch.";
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const MOVES = { ...ARROWS, Enter: [0, 0], " ": [0, 0] };

export class Clusters {
  #maps = null;
  #chosen = null; // the outlined patch

  /** `show(view)` loads and draws a view, by default the present one. */
  constructor(root, show) {
    Object.assign(this, { show, canvas: $("canvas", root), layer: $(".layer", root), head: $(".head", root) });
    const { canvas } = this;
    canvas.onclick = (event) => this.#choose(this.#patchUnder(event));
    canvas.onmousemove = (event) => canvas.classList.toggle("clickable", this.#isClickable(this.#patchUnder(event)));
    canvas.onkeydown = (event) => this.#move(event);
    this.layer.onchange = this.head.onchange = () => show();
  }

  async load(explain, view) {
    const isCurrent = this.#maps?.layer === +this.layer.value && this.#maps.head === +this.head.value;
    if (!isCurrent) await this.#fetchMaps(explain);
    if (view !== "attention") return;
    this.#chosen ??= nearestClickable(this.#maps, this.#maps.token);
    if (this.#chosen !== this.#maps.token && this.#isClickable(this.#chosen)) await this.#fetchMaps(explain);
  }

  draw(pen, view) {
    const [maps, chosen] = [this.#maps, this.#chosen];
    // A patch with no attention would give an empty map, so the clusters stay in view.
    const hasAttention = view === "attention" && this.#isClickable(chosen);
    (hasAttention ? drawAttention : drawClusters)(pen, maps);
    drawDots(pen, maps);
    if (chosen !== null) drawOutline(pen, maps, chosen);
    if (hasAttention) return { hint: attentionHint(maps), legend: attentionLegend(maps) };
    const remark = view === "attention" ? UNPICKED_REMARK : "";
    return { hint: CLUSTERS_HINT, legend: clustersLegend(maps, chosen), remark };
  }

  chooseNearestClickable() {
    if (this.#chosen !== null) this.#chosen = nearestClickable(this.#maps, this.#chosen);
  }

  async #fetchMaps(explain) {
    const parameters = this.#maps ? { layer: this.layer.value, head: this.head.value } : {};
    const point = this.#chosen === null ? null : pointIn(this.#maps, this.#chosen);
    if (point) parameters.query = point.join();
    const { maps } = await explain(parameters);
    this.#maps = maps;
    fill(this.layer, maps.layers, maps.layer);
    fill(this.head, maps.heads, maps.head);
  }

  #choose(patch) {
    this.#chosen = patch;
    this.show("attention");
  }

  #move(event) {
    const move = MOVES[event.key];
    if (!move) return;
    event.preventDefault();
    if (this.#chosen === null) return this.show("attention");
    const [column, row] = placeOf(this.#maps, this.#chosen);
    const next = patchAt(this.#maps, column + move[0], row + move[1]);
    if (pointIn(this.#maps, next)) this.#choose(next);
  }

  #isClickable(patch) {
    return clickablePatches(this.#maps).includes(patch);
  }

  #patchUnder({ clientX, clientY }) {
    const { left, top, width, height } = this.canvas.getBoundingClientRect();
    return patchUnder(this.#maps, [(clientX - left) / width, (clientY - top) / height]);
  }
}

function fill(select, count, chosen) {
  while (select.length < count) select.add(new Option(select.length));
  select.value = chosen;
}

function colourOf(cluster) {
  return COLOURS[cluster] ?? `hsl(${(cluster * GOLDEN_ANGLE) % 360} 80% ${cluster % 2 ? 62 : 42}%)`;
}

/** Each patch in its cluster's colour. A patch of several clusters gets a stripe of each. */
function drawClusters(pen, maps) {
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
function drawAttention(pen, maps) {
  const peak = Math.max(...maps.attention);
  pen.fillStyle = colourOf(maps.picked_by[0]);
  for (const patch of new Set(maps.picked_by.flatMap((cluster) => maps.clusters[cluster].keys))) {
    pen.globalAlpha = 0.15 + (0.75 * maps.attention[patch]) / peak;
    pen.fillRect(...boxOf(pen, maps, patch));
  }
  pen.globalAlpha = 1;
}

function drawDots(pen, maps) {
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
function drawOutline(pen, maps, patch) {
  for (const [strokeStyle, lineWidth] of [["black", 10], ["white", 5]]) {
    Object.assign(pen, { strokeStyle, lineWidth });
    pen.strokeRect(...boxOf(pen, maps, patch));
  }
}

function attentionHint(maps) {
  const clusters = `cluster${maps.picked_by.length > 1 ? "s" : ""} ${maps.picked_by.join(" and ")}`;
  return (
    `The outlined patch is in ${clusters}. It draws on the coloured patches, wherever they lie: ` +
    "the stronger the colour, the more attention it pays to that patch."
  );
}

function clustersLegend(maps, chosen) {
  const colours = maps.clusters.map((_, cluster) => colourOf(cluster));
  const clusters =
    colours.length <= NAMED_UP_TO
      ? colours.map((colour, cluster) => legendEntry("", `Cluster ${cluster}`, colour))
      : [legendEntry("wide", `${colours.length} clusters, one colour each`, stripes(colours))];
  return [
    ...clusters,
    legendEntry("", "In several", stripes(colours.slice(0, 2))),
    legendEntry("", "In none", "#999"),
    ...marks(chosen !== null),
  ];
}

function attentionLegend(maps) {
  return [legendEntry("wide", "Less to more attention", ramp(colourOf(maps.picked_by[0]))), ...marks(true)];
}

function marks(hasOutline) {
  return [legendEntry("dot", "Can be clicked"), ...(hasOutline ? [legendEntry("outline", "Chosen patch")] : [])];
}

function stripes(colours) {
  const stops = colours.map((colour, index) => `${colour} 0 ${(100 * (index + 1)) / colours.length}%`);
  return `linear-gradient(to right, ${stops.join()})`;
}

/** For each patch, the clusters that picked it as a query: none, one or several. */
function clustersByPatch(maps) {
  const clusters = Array.from({ length: maps.grid ** 2 }, () => []);
  maps.clusters.forEach(({ queries }, cluster) => queries.forEach((patch) => clusters[patch].push(cluster)));
  return clusters;
}

/** The patches that have attention to show. */
function clickablePatches(maps) {
  return clustersByPatch(maps).flatMap((clusters, patch) => (clusters.length && pointIn(maps, patch) ? [patch] : []));
}

function nearestClickable(maps, patch) {
  const [column, row] = placeOf(maps, patch);
  const distance = (other) => {
    const [otherColumn, otherRow] = placeOf(maps, other);
    return Math.hypot(otherColumn - column, otherRow - row);
  };
  return clickablePatches(maps).sort((a, b) => distance(a) - distance(b))[0] ?? patch;
}
