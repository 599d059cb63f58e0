// The page's entry point: it takes pictures in, and hands them to the list.

import { $ } from "./dom.js";
import { droppedPictures } from "./folders.js";
import { addPictures, checkService, classifyAll } from "./list.js";

const MAX_PICTURES = 50; // at a time

function tell(text) {
  Object.assign($("#intake"), { textContent: text, hidden: !text });
}

function add(pictures) {
  if (!pictures.length) return;
  const tooMany = pictures.length > MAX_PICTURES;
  tell(tooMany ? `Only the first ${MAX_PICTURES} pictures are shown. For more, use the command bplat classify.` : "");
  addPictures(pictures.slice(0, MAX_PICTURES));
}

function addFiles(files) {
  add([...files].map((file) => ({ file, name: file.name })));
}

async function addDropped(transfer) {
  if (!transfer.files.length) return tell("That was not a file. Save the picture first, or copy it and paste it here.");
  const pictures = await droppedPictures(transfer, MAX_PICTURES + 1).catch(() => null);
  if (!pictures) return tell("That folder cannot be read. Open it, and drop the pictures themselves.");
  if (!pictures.length) return tell("That folder has no pictures in it.");
  add(pictures);
}

$("#files").onchange = ({ target }) => {
  addFiles(target.files);
  target.value = "";
};
$("#sample").onclick = () => add([{ name: "sample.jpg", url: new URL("page/sample.jpg", location) }]);
$("#choice select").onchange = classifyAll;
document.addEventListener("paste", (event) => addFiles(event.clipboardData.files));
document.addEventListener("dragenter", (event) => event.preventDefault());
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  addDropped(event.dataTransfer);
});
window.addEventListener("focus", checkService);
checkService();
