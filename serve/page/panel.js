// One picture's panel: waiting, then its classes and its picture, or an error.

import { call, curlLine, download } from "./api.js";
import { $, element, FileError, showError } from "./dom.js";
import { Explorer } from "./explorer.js";
import { currentModel } from "./header.js";

export class Panel {
  #picture;
  #result; // replaced at each attempt, so that a late reply to an earlier one changes nothing on the page
  #revealing = false;

  /** `picture` is `{ name, file }`, or `{ name, url }` for one that the service holds. */
  constructor(picture) {
    this.#picture = picture;
    this.article = $("#panel").content.firstElementChild.cloneNode(true);
    $("h2", this.article).textContent = picture.name;
  }

  /** Scroll to the panel, and again once it has its answer. */
  reveal() {
    this.#revealing = true;
    this.article.scrollIntoView({ block: "nearest" });
  }

  wait() {
    this.#result = element("div", { className: "result", ariaLive: "polite" });
    $(".result", this.article).replaceWith(this.#result);
    $(".answered-by", this.article).textContent = "";
    $(".error", this.article).hidden = true;
    $(".waiting", this.article).hidden = false;
  }

  async classify() {
    this.wait();
    const result = this.#result;
    const setError = (error) => {
      if (!result.isConnected) return;
      $(".waiting", this.article).hidden = true;
      showError($(".error", this.article), error, () => this.classify());
    };
    try {
      const file = (this.#picture.file ??= await download(this.#picture.url));
      await checkReadable(file);
      const model = await currentModel();
      const ask = (path, parameters) => call(path, { model: model.name, ...parameters }, file);
      const reply = await ask("classify");
      if (!result.isConnected) return;
      this.#showAnswer(reply, model);
      await showPreview(result, await ask("preview"));
      if (model.parameters.clusters) await new Explorer(result, ask, reply.artifact, setError).open();
    } catch (error) {
      setError(error);
    }
  }

  #showAnswer(reply, model) {
    const result = this.#result;
    result.append($("#result").content.cloneNode(true));
    $(".waiting", this.article).hidden = true;
    $(".answered-by", this.article).textContent = `answered by ${reply.model}`;
    $(".unfamiliar", result).hidden = !reply.unfamiliar;
    $("ol", result).append(...reply.predictions.map(scoreBar));

    const { name, url } = this.#picture;
    $("pre", result).textContent = curlLine(url ?? name, model.isOnlyModel ? {} : { model: model.name });
    $(".copy", result).onclick = ({ target }) => copy($("pre", result), target);

    if (this.#revealing) $(".answer", result).scrollIntoView({ block: "nearest" });
    this.#revealing = false;
  }
}

/** To `fetch`, a file that cannot be read looks like a network fault. */
async function checkReadable(file) {
  const firstByte = await file.slice(0, 1).arrayBuffer().catch(() => null);
  if (!firstByte) throw new FileError("This file cannot be read. It may be a folder, or have been moved.");
  if (!file.size) throw new FileError("This file is empty.");
}

function scoreBar({ label, score }) {
  return element(
    "li",
    {},
    element("span", {}, label),
    element("span", {}, `${(100 * score).toFixed(1)}%`),
    element("progress", { value: score, ariaHidden: "true" }),
  );
}

/** The service's preview, not the browser's own decoding: only that is sure to be what the model saw. */
async function showPreview(result, { image, view }) {
  const preview = Object.assign($(".frame img", result), { src: image });
  await preview.decode();
  $(".frame", result).style.setProperty("--aspect", preview.naturalWidth / preview.naturalHeight);
  const [left, top] = view;
  $("figcaption", result).hidden = left === 0 && top === 0;
  $(".picture", result).hidden = false;
}

/** `navigator.clipboard` does not exist on a plain http:// address, where a service is often reached. */
function copy(source, button) {
  getSelection().selectAllChildren(source);
  if (!document.execCommand("copy")) return; // the text stays selected, to be copied by hand
  getSelection().removeAllRanges();
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}
