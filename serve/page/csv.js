// The answers as the table that `bplat classify --format csv` writes.

import { element } from "./dom.js";
import { shownModel } from "./header.js";

const TOP_K = 5; // the default of both /classify and the command
const UNWRITABLE = /[\x00-\x1f\x7f-\x9f]|^\s|\s$/g;

/** The table does not name a model, so an answer from another one is left out. */
export function saveCsv(panels) {
  const ranks = [...Array(Math.min(TOP_K, shownModel?.classes.length ?? TOP_K)).keys()];
  const header = ["file", ...ranks.flatMap((rank) => [`label_${rank + 1}`, `score_${rank + 1}`]), "error", "unfamiliar"];
  const rows = panels.map(({ name, answer, error, isOutdated }) => {
    const { predictions = [], unfamiliar } = (!isOutdated && answer) || {};
    const ranked = ranks.flatMap((rank) => [predictions[rank]?.label, predictions[rank]?.score]);
    return [name, ...ranked, predictions.length ? "" : (error?.message ?? "This model has not answered yet."), unfamiliar];
  });
  const text = [header, ...rows].map((row) => `${row.map(cell).join()}\n`).join("");
  const mark = /[^\0-\x7f]/.test(text) ? "\ufeff" : ""; // without it, Excel garbles UTF-8
  const href = URL.createObjectURL(new Blob([mark, text], { type: "text/csv" }));
  element("a", { href, download: `${shownModel?.name ?? "bplat"}-answers.csv` }).click();
}

function cell(value) {
  const text = typeof value === "string" ? guarded(value) : String(value ?? "");
  return /[",]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** As in bplat/data/tables/spreadsheet.py: an apostrophe keeps a spreadsheet from running the text as a formula. */
function guarded(text) {
  if (!/^'*[=+\-@]|^'.*\\/.test(text) && !text.match(UNWRITABLE)) return text;
  const escaped = (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
  };
  return `'${text.replaceAll("\\", "\\\\").replace(UNWRITABLE, escaped)}`;
}
