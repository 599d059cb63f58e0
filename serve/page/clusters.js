// The Clusters and Attention views, and choosing their patch, layer and head.

import { $ } from "./dom.js";
import { attentionHint, attentionLegend, CLUSTERS_HINT, clustersLegend, UNPICKED_REMARK } from "./legend.js";
import { drawAttention, drawClusters, drawDots, drawOutline } from "./overlay.js";
import { clickablePatches, nearestClickable, patchAt, patchUnder, placeOf, pointIn } from "./patches.js";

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
