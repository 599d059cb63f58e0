// One picture's panel: a row with its top class, which opens on the whole answer.

import { call, curlLine, download, needsKey } from "./api.js";
import { $, element, FileError, showError } from "./dom.js";
import { Explorer } from "./explorer.js";
import { currentModel } from "./header.js";

export class Panel {
  state = "waiting"; // then "answered", "failed", or "refused" if the fault lies in the file
  tags = []; // what the summary counts it under
  #picture;
  #changed;
  #attempt; // aborted when its answer is no longer wanted
  #explorer;
  #revealing = false;

  /** `picture` is `{ name, file }`, or `{ name, url }` for one that the service holds. */
  constructor(picture, { changed, remove }) {
    this.#picture = picture;
    this.#changed = changed;
    this.article = $("#panel").content.firstElementChild.cloneNode(true);
    $("h2", this.article).textContent = picture.name;
    Object.assign($(".remove", this.article), { ariaLabel: `Remove ${picture.name}`, onclick: () => remove(this) });
    this.#reset();
  }

  /** Scroll to the panel, and scroll again once it has its answer. */
  reveal() {
    this.#revealing = true;
    this.article.scrollIntoView({ block: "nearest" });
  }

  setOpen(open) {
    $("details", this.article).open = open;
    this.#revealing = false;
  }

  close() {
    this.#attempt.abort();
    this.article.remove();
  }

  /** Forget the answer, and wait for the list to call `classify`. */
  queue() {
    this.#attempt.abort();
    this.#reset();
    this.#changed();
  }

  /** Ask again for whatever failed: the answer or a map. If the model has changed, the map needs a new answer. */
  async retry() {
    if (this.state === "failed") return this.queue();
    const explorer = this.#explorer;
    if (!explorer?.hasFailed) return;
    explorer.wait();
    const model = await currentModel().catch((error) => explorer.fail(error));
    if (!model) return;
    if (model.name === explorer.answer.model && model.artifact === explorer.answer.artifact) explorer.refresh();
    else this.queue();
  }

  async classify() {
    const { signal } = this.#attempt;
    const waiting = element("span", { className: "waiting" }, "Waiting for the service…");
    $(".verdict", this.article).replaceChildren(waiting);
    try {
      const file = (this.#picture.file ??= await download(this.#picture.url, signal));
      await checkReadable(file);
      const model = await currentModel();
      const answer = await call("preview", { model: model.name }, { file, signal });
      // The service's preview, not the browser's own decoding: only that is sure to be what the model saw.
      const result = document.importNode($("#result").content, true);
      await Object.assign($(".frame img", result), { src: answer.image }).decode();
      signal.throwIfAborted();
      $(".result", this.article).append(result);
      this.#showAnswer(answer, model);
      this.#explorer = new Explorer($(".result", this.article), { answer, model, signal, retry: () => this.retry() });
    } catch (error) {
      if (signal.aborted) return;
      this.#setState(error instanceof FileError ? "refused" : "failed", "No answer", ["with no answer"]);
      showError($(":scope > .error", this.article), error, () => this.retry());
    }
    if (this.#revealing) requestAnimationFrame(() => this.article.scrollIntoView({ block: "nearest" }));
    this.#revealing = false;
  }

  #reset() {
    this.#attempt = new AbortController();
    this.#explorer = null;
    this.#setState("waiting", "In the queue", []);
    $(".result", this.article).replaceWith(element("div", { className: "result" }));
    $(":scope > .error", this.article).hidden = true;
  }

  #setState(state, verdict, tags) {
    Object.assign(this, { state, tags });
    $(".verdict", this.article).textContent = verdict;
  }

  #showAnswer(answer, model) {
    const { article } = this;
    const [{ label, score }] = answer.predictions;
    const verdict = `${label} ${percent(score)}${answer.unfamiliar ? " · unfamiliar" : ""}`;
    this.#setState("answered", verdict, answer.unfamiliar ? [label, "marked unfamiliar"] : [label]);
    $(".thumbnail", article).style.backgroundImage = `url("${answer.image}")`;
    $(".unfamiliar", article).hidden = !answer.unfamiliar;
    $("ol", article).append(...answer.predictions.map(scoreBar));
    $(".answered-by", article).textContent = `answered by ${answer.model}`;

    const [left, top] = answer.view;
    $(".cropped", article).hidden = left === 0 && top === 0;
    for (const lack of ["clusters", "unfamiliar"]) {
      $(`.no-${lack}`, article).hidden = !model.lacks[lack];
      $(`.no-${lack} span`, article).textContent = model.lacks[lack];
    }

    const { name, url } = this.#picture;
    $("pre", article).textContent = curlLine(url ?? name, model.isOnlyModel ? {} : { model: model.name });
    $(".needs-key", article).hidden = !needsKey();
    $(".copy", article).onclick = ({ target }) => copy($("pre", article), target);
  }
}

/** To `fetch`, a file that cannot be read looks like a network fault. */
async function checkReadable(file) {
  const firstByte = await file.slice(0, 1).arrayBuffer().catch(() => null);
  if (!firstByte) throw new FileError("This file cannot be read. It may be a folder, or have been moved.");
  if (!file.size) throw new FileError("This file is empty.");
}

function percent(score) {
  return `${(100 * score).toFixed(1)}%`;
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
