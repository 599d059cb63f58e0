// An image's views: switching between them, asking for their maps, and showing a wait or an error on the image.

import { call } from "./api.js";
import { Clusters } from "./clusters.js";
import { $, showError } from "./dom.js";
import { Evidence } from "./evidence.js";

const SIDE = 1000; // the canvas's longer side, in pixels: sharp on a dense screen
const PHOTO_HINT = "This is the image as the service read it. Choose Evidence to see why it got its class.";
const PHOTO = { load() {}, draw: () => ({ hint: PHOTO_HINT }) };

export class Explorer {
  hasFailed = false;
  #view = "photo";
  #views; // by name. Each has `load(explain, view)`, and `draw(pen, view)`, whose result goes to `#describe`.
  #request = new AbortController(); // the latest

  /** `answer` is /preview's reply, and `model` is /models' entry. */
  constructor(root, { answer, model, retry }) {
    Object.assign(this, { root, answer, retry, canvas: $("canvas", root), buttons: [...$(".views", root).children] });
    const { naturalWidth, naturalHeight } = $(".frame img", root);
    this.aspect = naturalWidth / naturalHeight;
    $(".frame", root).style.setProperty("--aspect", this.aspect);

    const show = (view) => this.show(view);
    const clusters = model.parameters.clusters ? new Clusters(root, show) : null;
    const evidence = new Evidence(root, answer.predictions, model.classes, show);
    this.#views = { photo: PHOTO, evidence, clusters, attention: clusters };
    for (const button of this.buttons) {
      button.hidden = !this.#views[button.value];
      button.onclick = () => {
        if (button.value === "attention") clusters.chooseNearestClickable();
        show(button.value);
      };
    }
    this.show();
  }

  wait() {
    this.#setStatus(true, null);
  }

  /** The old map goes, since it is not the one that the controls name. */
  #fail(error) {
    this.#clear();
    this.#setStatus(false, error);
    const { top, bottom } = $(".image", this.root).getBoundingClientRect();
    if (bottom > 0 && top < innerHeight) $(".stage .error", this.root).scrollIntoView({ block: "nearest" });
  }

  async show(view = this.#view) {
    this.#request.abort();
    const { signal } = (this.#request = new AbortController());
    if (this.#views[view] !== this.#views[this.#view]) this.#clear();
    this.#view = view;
    for (const button of this.buttons) button.ariaPressed = String(button.value === view);
    for (const part of this.root.querySelectorAll("[data-views]")) part.hidden = !part.dataset.views.includes(view);

    this.wait();
    try {
      await this.#views[view].load((parameters) => this.#explain(parameters, signal), view);
      signal.throwIfAborted();
      this.#draw(view);
      this.#setStatus(false, null);
    } catch (error) {
      if (!signal.aborted) this.#fail(error);
    }
  }

  /** Sends the model's input, which is small, in the file's place. It fits only the model that made it. */
  async #explain(parameters, signal) {
    const { model, artifact, input } = this.answer;
    const png = Uint8Array.from(atob(input.image.split(",")[1]), (byte) => byte.charCodeAt(0));
    const query = { model, fitted: input.view.join(), ...parameters };
    const reply = await call("explain", query, { file: new Blob([png]), signal }).catch((error) => {
      if (error.status !== 400) throw error; // a 400 is for a size, class or layer that the model no longer has
    });
    if (reply?.artifact !== artifact) throw new Error("The model has changed since this answer.");
    return reply;
  }

  #draw(view) {
    const { canvas, aspect } = this;
    const side = view === "photo" ? 0 : SIDE; // an empty canvas takes no memory
    canvas.width = Math.ceil(side * Math.min(1, aspect)); // which also clears it
    canvas.height = Math.ceil(side / Math.max(1, aspect));
    canvas.inert = view === "photo" || view === "evidence";
    $(".frame", this.root).classList.toggle("mapped", view !== "photo");
    this.#describe(this.#views[view].draw(canvas.getContext("2d"), view));
  }

  #clear() {
    this.#draw("photo");
    this.#describe({});
  }

  /** A remark answers a click, so it lies on the image. */
  #describe({ hint = "", legend = [], remark = "" }) {
    Object.assign($(".remark", this.root), { textContent: remark, hidden: !remark });
    $(".hint", this.root).textContent = hint;
    $(".legend", this.root).replaceChildren(...legend);
  }

  #setStatus(isWaiting, error) {
    this.hasFailed = error !== null;
    this.canvas.ariaBusy = String(isWaiting);
    $(".stage .waiting", this.root).hidden = !isWaiting;
    showError($(".stage .error", this.root), error, this.retry);
  }
}
