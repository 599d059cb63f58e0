// Looking inside the model: a picture's three views, and choosing a patch, a layer and a head.

import { $ } from "./dom.js";
import { attentionHint, attentionLegend, CLUSTERS_HINT, clustersLegend, EMPTY_HINT, PHOTO_HINT } from "./legend.js";
import { drawAttention, drawClusters, drawDots, drawOutline } from "./overlay.js";
import { clickablePatches, patchAt, patchUnder, placeOf, pointIn } from "./patches.js";

const SIDE = 1000; // the canvas's longer side, in pixels: sharp on a dense screen
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const MOVES = { ...ARROWS, Enter: [0, 0], " ": [0, 0] };

export class Explorer {
  view = "clusters"; // or "attention", or "photo"
  chosen = null; // the outlined patch
  maps = null;
  latestRequest = 0;

  /** `ask(path, parameters)` sends the picture to the model whose `artifact` answered it. */
  constructor(root, ask, artifact, setError) {
    Object.assign(this, { root, ask, artifact, setError });
    this.canvas = $("canvas", root);
    this.selects = { layer: $(".layer", root), head: $(".head", root) };
    this.buttons = [...$(".views", root).children];
  }

  async open() {
    const { canvas, root } = this;
    const { naturalWidth: width, naturalHeight: height } = $(".frame img", root);
    const scale = SIDE / Math.max(width, height);
    Object.assign(canvas, { width: Math.ceil(width * scale), height: Math.ceil(height * scale) });

    canvas.onclick = (event) => this.choose(this.patchUnderMouse(event));
    canvas.onmousemove = (event) => canvas.classList.toggle("clickable", this.isClickable(this.patchUnderMouse(event)));
    canvas.onkeydown = (event) => this.move(event);
    for (const select of Object.values(this.selects)) select.onchange = () => this.fetchMaps();
    for (const button of this.buttons) button.onclick = () => this.switchTo(button.value);

    await this.fetchMaps();
    canvas.hidden = $(".inside", root).hidden = !this.maps;
  }

  isClickable(patch) {
    return clickablePatches(this.maps).includes(patch);
  }

  patchUnderMouse({ clientX, clientY }) {
    const { left, top, width, height } = this.canvas.getBoundingClientRect();
    return patchUnder(this.maps, [(clientX - left) / width, (clientY - top) / height]);
  }

  move(event) {
    const move = MOVES[event.key];
    if (!move) return;
    event.preventDefault();
    if (this.chosen === null) return this.switchTo("attention");
    const [column, row] = placeOf(this.maps, this.chosen);
    const next = patchAt(this.maps, column + move[0], row + move[1]);
    if (pointIn(this.maps, next)) this.choose(next);
  }

  switchTo(view) {
    if (view === "attention") return this.choose(this.nearestClickable(this.chosen ?? this.maps.token));
    this.view = view;
    this.draw();
  }

  nearestClickable(patch) {
    const [column, row] = placeOf(this.maps, patch);
    const distance = (other) => {
      const [otherColumn, otherRow] = placeOf(this.maps, other);
      return Math.hypot(otherColumn - column, otherRow - row);
    };
    return clickablePatches(this.maps).sort((a, b) => distance(a) - distance(b))[0] ?? patch;
  }

  choose(patch) {
    Object.assign(this, { chosen: patch, view: "attention" });
    if (this.isClickable(patch)) this.fetchMaps();
    else this.draw();
  }

  async fetchMaps() {
    const parameters = {};
    for (const [name, select] of Object.entries(this.selects)) if (select.value) parameters[name] = select.value;
    const point = this.chosen === null ? null : pointIn(this.maps, this.chosen);
    if (point) parameters.query = point.join();

    const request = ++this.latestRequest;
    this.canvas.ariaBusy = "true";
    const reply = await this.ask("explain", parameters).catch((error) => ({ error }));
    if (request !== this.latestRequest) return;
    this.canvas.ariaBusy = "false";
    if (reply.error) return this.setError(reply.error);
    if (reply.artifact !== this.artifact) return this.setError(new Error("The model has changed since this answer."));

    this.setError(null);
    this.maps = reply.maps;
    fill(this.selects.layer, this.maps.layers, this.maps.layer);
    fill(this.selects.head, this.maps.heads, this.maps.head);
    this.draw();
  }

  draw() {
    const { maps, chosen, root } = this;
    // A patch with no attention would give an empty picture, so the clusters stay in view.
    const isEmpty = this.view === "attention" && !(chosen === maps.token && this.isClickable(chosen));
    const view = isEmpty ? "clusters" : this.view;
    root.dataset.view = view;
    for (const button of this.buttons) button.ariaPressed = String(button.value === view);

    const pen = this.canvas.getContext("2d");
    pen.clearRect(0, 0, this.canvas.width, this.canvas.height);
    if (view === "photo") return this.explain(PHOTO_HINT, []);
    if (view === "clusters") {
      drawClusters(pen, maps);
      this.explain(isEmpty ? EMPTY_HINT : CLUSTERS_HINT, clustersLegend(maps, chosen));
    } else {
      drawAttention(pen, maps);
      this.explain(attentionHint(maps), attentionLegend(maps));
    }
    drawDots(pen, maps);
    if (chosen !== null) drawOutline(pen, maps, chosen);
  }

  explain(hint, legend) {
    $(".hint", this.root).textContent = hint;
    $(".legend", this.root).replaceChildren(...legend);
  }
}

function fill(select, count, chosen) {
  while (select.length < count) select.add(new Option(select.length));
  select.value = chosen;
}
