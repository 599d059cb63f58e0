// The page: the model's facts, taking pictures in, and their classes. Names and labels are only ever set as text.

import { call, curlLine } from "./api.js";
import { showPicture } from "./picture.js";

const $ = (selector, root = document) => root.querySelector(selector);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

function warn(target, text) {
  target.textContent = text;
  target.hidden = false;
}

async function describeModel() {
  const { name, inputs, classes, parameters: facts } = await call("model");
  const [, height, width] = inputs[0].shape;
  $("#name").textContent = name;
  $("#facts").textContent = `${width}×${height} px input · ${facts.backend} on ${facts.device} · ${facts.precision}`;
  $("#classes summary").textContent = `${classes.length} classes`;
  $("#classes p").textContent = classes.join(", ");
  Object.assign($("#classes"), { hidden: false, open: classes.length <= 20 });
  $("#untrained").hidden = facts.trained;
}

async function classify(article, file) {
  try {
    const { predictions } = await call("classify", file);
    for (const { label, score } of predictions) {
      const row = $("ol", article).appendChild(element("li"));
      row.append(
        element("span", { textContent: label }),
        element("span", { textContent: `${(100 * score).toFixed(1)}%` }),
        element("progress", { value: score, ariaHidden: "true" }),
      );
    }
    await showPicture(article, file);
  } catch (error) {
    $(".picture", article).hidden = true;
    warn($(".warning", article), `Not classified: ${error.message}.`);
  }
  $("pre", article).textContent = curlLine(file.name);
}

async function take(files) {
  const articles = files.map((file) => {
    const article = $("#result").content.firstElementChild.cloneNode(true);
    $("h2", article).textContent = file.name;
    return article;
  });
  $("#results").prepend(...articles);
  for (const [index, file] of files.entries()) await classify(articles[index], file);
}

$("#files").onchange = ({ target }) => {
  take([...target.files]);
  target.value = "";
};
document.addEventListener("paste", (event) => take([...event.clipboardData.files]));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  take([...event.dataTransfer.files]);
});
describeModel().catch((error) => warn($("#problem"), `The model's details are missing: ${error.message}.`));
