// One image's panel: a row with its top class, which opens on the whole answer.

import { call, curlLine, download, needsKey } from "./api.js";
import { $, element, FileError, percent, showError } from "./dom.js";
import { Explorer } from "./explorer.js";
import { isFromShownModel, latestCheck, shownModel } from "./header.js";

export class Panel {
  state = "waiting"; // then "answered", "failed", or "refused" if the fault lies in the file
  answer = null; // /preview's reply. It stays until another takes its place.
  error = null;
  explorer = null;
  #image;
  #list;
  #details;
  #model; // /models' entry for `answer`
  #attempt; // aborted when its answer is no longer wanted
  #revealing = false;

  /** `image` is `{ name, file }`, `{ name, open }` in a dropped folder, or `{ name, url }` if the service holds it. */
  constructor(image, list) {
    this.#image = image;
    this.#list = list;
    this.name = image.name;
    this.article = $("#panel").content.firstElementChild.cloneNode(true);
    this.#details = Object.assign($("details", this.article), { ontoggle: () => this.#complete() });
    $("h2", this.article).textContent = image.name;
    Object.assign($(".remove", this.article), { ariaLabel: `Remove ${image.name}`, onclick: () => list.remove([this]) });
  }

  get isOpen() {
    return this.#details.open;
  }

  get isOutdated() {
    return this.answer !== null && !isFromShownModel(this.answer);
  }

  /** What the summary counts it under. */
  get tags() {
    if (!this.answer) return this.error ? ["with no answer"] : [];
    if (this.isOutdated) return ["from another model"];
    return [this.answer.predictions[0].label, ...(this.answer.unfamiliar ? ["marked unfamiliar"] : [])];
  }

  /** Scroll to the panel, and scroll again once it has its answer. */
  reveal() {
    this.#revealing = true;
    this.article.scrollIntoView({ block: "nearest" });
  }

  setOpen(open) {
    this.#details.open = open;
    this.#revealing = false;
  }

  /** Free the service from its answer and its map. The panel can still be put back. */
  cancel() {
    this.#attempt?.abort();
    this.explorer?.show("photo");
  }

  /** Wait for the list to call `classify`. */
  queue() {
    this.#attempt?.abort();
    this.#setState("waiting", "In the queue");
  }

  async classify() {
    const { signal } = (this.#attempt = new AbortController());
    this.#setState("waiting", element("span", { className: "waiting" }, "Waiting for the service…"));
    try {
      this.answer = await this.#ask(signal);
      this.#model = shownModel;
      this.#setState("answered");
      this.#showAnswer();
      this.#complete();
    } catch (error) {
      if (signal.aborted) return;
      this.#setState(error instanceof FileError ? "refused" : "failed", "No answer", error);
    }
    if (this.#revealing) requestAnimationFrame(() => this.article.scrollIntoView({ block: "nearest" }));
    this.#revealing = false;
  }

  async #ask(signal) {
    const { open, url } = this.#image;
    const file = (this.#image.file ??= await (url ? download(url, signal) : open()));
    await checkReadable(file);
    const { name } = await latestCheck;
    const parameters = { model: name, thumbnail: !this.isOpen, repeated: this.answer !== null && !this.isOutdated };
    const answer = await call("preview", parameters, { file, signal }).catch((error) => {
      if (!signal.aborted && !(error instanceof FileError)) this.#list.checkService();
      throw error;
    });
    if (!isFromShownModel(answer)) await this.#list.checkService();
    // The service's preview, not the browser's own decoding: only that is sure to be what the model saw.
    if (answer.input) await (answer.preview = element("img", { src: answer.image, alt: "What the model sees" })).decode();
    signal.throwIfAborted();
    return answer;
  }

  /** A closed row is sent only a thumbnail, so that thousands fit in memory. Once it is open, it asks for the rest. */
  #complete() {
    if (!this.isOpen || !this.answer || this.answer.input) return;
    this.#showAnswer();
    if (this.state === "answered") this.#list.askAgain([this]);
  }

  #setState(state, verdict, error = null) {
    Object.assign(this, { state, error });
    if (!this.answer) $(".verdict", this.article).replaceChildren(verdict);
    showError($(":scope > .error", this.article), error, () => this.#list.retry([this]));
  }

  #showAnswer() {
    const { article, answer } = this;
    const [{ label, score }] = answer.predictions;
    $(".verdict", article).textContent = `${label} ${percent(score)}${answer.unfamiliar ? " · unfamiliar" : ""}`;
    $(".thumbnail", article).style.backgroundImage = `url("${answer.image}")`;
    this.explorer?.show("photo");
    this.explorer = null;
    $(".result", article).replaceWith(element("div", { className: "result" }));
    if (this.isOpen || answer.input) this.#showResult($(".result", article), answer, this.#model);
  }

  #showResult(root, answer, model) {
    root.append(document.importNode($("#result").content, true));
    $(".unfamiliar", root).hidden = !answer.unfamiliar;
    $("ol", root).append(...answer.predictions.map(scoreBar));
    $(".answered-by", root).textContent = `answered by ${answer.model}, artifact ${answer.artifact}`;
    $(".no-clusters", root).hidden = !model.lacks.clusters;
    $(".no-clusters span", root).textContent = model.lacks.clusters;

    const { name, url } = this.#image;
    $("pre", root).textContent = curlLine(url ?? name, model.isOnlyModel ? {} : { model: model.name });
    $(".needs-key", root).hidden = !needsKey();
    $(".copy", root).onclick = ({ target }) => copy($("pre", root), target);

    $(".image", root).hidden = $(".notes", root).hidden = !answer.input;
    if (!answer.input) return;
    const [left, top] = answer.view;
    $(".cropped", root).hidden = left === 0 && top === 0;
    $(".frame", root).prepend(answer.preview);
    this.explorer = new Explorer(root, { answer, model, retry: () => this.#list.retry([this]) });
  }
}

/** To `fetch`, a file that cannot be read looks like a network fault. */
async function checkReadable(file) {
  const firstByte = await file?.slice(0, 1).arrayBuffer().catch(() => null);
  if (!firstByte) throw new FileError("This file cannot be read. It may be a folder, or have been moved.");
  if (!file.size) throw new FileError("This file is empty.");
}

function scoreBar({ label, score }) {
  return element(
    "li",
    {},
    element("span", {}, label),
    element("span", {}, percent(score)),
    element("progress", { value: score, ariaHidden: "true" }),
  );
}

/** `navigator.clipboard` does not exist on a plain http:// address, where a service is often reached. */
function copy(source, button) {
  getSelection().selectAllChildren(source);
  if (!document.execCommand("copy")) return; // the text stays selected, to be copied by hand
  getSelection().removeAllRanges();
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}
