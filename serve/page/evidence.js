// The Evidence view: which parts of the image support the chosen class.

import { $, legendEntry, percent, ramp } from "./dom.js";
import { boxOf, edge, placeOf } from "./patches.js";

const FULL_GRID = 8; // cells a side
const THIRDS = [
  ["top left", "top", "top right"],
  ["left", "centre", "right"],
  ["bottom left", "bottom", "bottom right"],
];
const FAINTEST = 0.2; // of the best class's colour: that of a class that scores nothing
const CLEAR_FALL = Math.LN2; // halves the odds. A map that stays below it may be noise, and is drawn fainter.
const EVIDENCE_COLOUR = "#ff5a00";

export class Evidence {
  #byLabel = new Map(); // a map takes many passes through the model, so it is asked for once
  #labels;
  #select;
  #topScore;

  /** `show()` loads and draws the view again. */
  constructor(root, predictions, classes, show) {
    this.#labels = new Set([...predictions.map(({ label }) => label), ...classes]); // the likeliest first
    this.#topScore = predictions[0].score;
    this.#select = Object.assign($(".class", root), { onchange: () => show() });
  }

  async load(explain) {
    // Filled only now, since there may be thousands of classes for each image.
    if (!this.#select.length) for (const label of this.#labels) this.#select.add(new Option(label, label));
    const label = this.#select.value;
    if (!this.#byLabel.has(label)) this.#byLabel.set(label, (await explain({ view: "evidence", label })).evidence);
  }

  draw(pen) {
    const evidence = this.#byLabel.get(this.#select.value);
    const share = Math.min(1, evidence.score / this.#topScore);
    drawEvidence(pen, evidence, share);
    return { hint: evidenceHint(evidence, share), legend: [legendEntry("wide", "Less to more support", ramp(EVIDENCE_COLOUR))] };
  }
}

/** The cells that support the class: the stronger, the more they do. `share` is its score over the best class's. */
function drawEvidence(pen, evidence, share) {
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

/** It says where the peak is, for someone who cannot see the colours. */
function evidenceHint(evidence, share) {
  const { label, score, grid, values } = evidence;
  const peak = Math.max(...values);
  if (peak <= 0) return `No part of this image supports “${label}”.`;
  const [across, down] = placeOf(evidence, values.indexOf(peak)).map((line, axis) => {
    const middle = edge(evidence, axis, line + 0.5);
    return middle < 1 / 3 ? 0 : middle < 2 / 3 ? 1 : 2;
  });
  const faint = share < 0.5 ? ` They are faint, since it scores only ${percent(score)}.` : "";
  const coarse = grid < FULL_GRID ? " The map is coarse, since a finer one would pass the service's deadline." : "";
  return `The orange parts support “${label}”, most of all at the ${THIRDS[down][across]}.${faint}${coarse}`;
}
