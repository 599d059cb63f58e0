// The Evidence view: which parts of the image support the chosen class.

import { $ } from "./dom.js";
import { evidenceHint, evidenceLegend } from "./legend.js";
import { drawEvidence } from "./overlay.js";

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
    return { hint: evidenceHint(evidence, share), legend: evidenceLegend() };
  }
}
