// The Evidence view: which parts of the picture support the chosen class.

import { $ } from "./dom.js";
import { evidenceHint, evidenceLegend } from "./legend.js";
import { drawEvidence } from "./overlay.js";

export class Evidence {
  #byLabel = new Map(); // a map takes many passes through the model, so it is asked for once
  #labels;
  #select;

  /** `show()` loads and draws the view again. */
  constructor(root, predictions, classes, show) {
    this.#labels = new Set([...predictions.map(({ label }) => label), ...classes]); // the likeliest first
    this.#select = Object.assign($(".class", root), { onchange: () => show() });
  }

  async load(explain) {
    // Filled only now, since there may be thousands of classes for each picture.
    if (!this.#select.length) for (const label of this.#labels) this.#select.add(new Option(label, label));
    const label = this.#select.value;
    if (!this.#byLabel.has(label)) this.#byLabel.set(label, (await explain({ view: "evidence", label })).evidence);
  }

  draw(pen) {
    const evidence = this.#byLabel.get(this.#select.value);
    drawEvidence(pen, evidence);
    return { hint: evidenceHint(evidence), legend: evidenceLegend() };
  }
}
