// Shorthands for the DOM. Names and labels come from users, so they are only ever set as text.

export const $ = (selector, root = document) => root.querySelector(selector);

export const number = (count) => count.toLocaleString("en");
export const percent = (score) => `${(100 * score).toFixed(1)}%`;

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** As `replaceChildren`, but a node that keeps its order stays put, and keeps the focus or a click that has begun. */
export function setChildren(parent, nodes) {
  const kept = new Set(nodes);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

/** Fill an `.error` notice, or hide it if `error` is null. It offers Retry unless the fault lies in the file. */
export function showError(notice, error, retry) {
  notice.hidden = !error;
  $("span", notice).textContent = error?.message;
  Object.assign($("button", notice), { hidden: error instanceof FileError, onclick: retry });
}

export function legendEntry(className, text, background = "") {
  const swatch = element("i", { className });
  swatch.style.background = background;
  return element("span", {}, swatch, text);
}

export function ramp(colour) {
  return `linear-gradient(to right, #bbb, ${colour})`;
}

/** A fault of the file, which trying again cannot mend. */
export class FileError extends Error {}
