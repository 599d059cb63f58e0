// The page's entry point: it takes images in, and hands them to the list.

import { $, number } from "./dom.js";
import { chosenImages, droppedImages } from "./folders.js";
import { addImages, checkService } from "./list.js";

const MAX_IMAGES = 5000; // at a time

function tell(text) {
  Object.assign($("#intake"), { textContent: text, hidden: !text });
}

function add(images) {
  if (!images.length) return tell("That folder has no images in it.");
  if (images.length > MAX_IMAGES) return tell(`That is more than ${number(MAX_IMAGES)} images. Add them in parts.`);
  tell("");
  addImages(images);
}

function addFiles(files) {
  if (files.length) add([...files].map((file) => ({ file, name: file.name })));
}

async function addDropped(transfer) {
  if (!transfer.files.length) return tell("That was not a file. Save the image first, or copy it and paste it here.");
  const images = await droppedImages(transfer, MAX_IMAGES + 1).catch(() => null);
  if (!images) return tell("That folder cannot be read. Open it, and drop the images themselves.");
  add(images);
}

$("#limit").textContent = number(MAX_IMAGES);
$("#folder").onchange = ({ target }) => {
  add(chosenImages(target.files));
  target.value = "";
};
$("#files").onchange = ({ target }) => {
  addFiles(target.files);
  target.value = "";
};
$("#sample").onclick = () => add([{ name: "sample.jpg", url: new URL("page/sample.jpg", location) }]);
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
