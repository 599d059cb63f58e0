// The list of pictures: whose turn it is, the summary above them, and the banner for a service that fails.

import { $, element, showError } from "./dom.js";
import { currentModel } from "./header.js";
import { Panel } from "./panel.js";

let panels = []; // in the page's order
let isWorking = false;
let serviceError = null;
let filter = null; // the one tag whose pictures are shown
let shownCounts = "";

/** The newest come first, and only the first of them is open. */
export function addPictures(pictures) {
  const added = pictures.map((picture) => new Panel(picture, { changed: update, remove }));
  panels.unshift(...added);
  $("#results").prepend(...added.map((panel) => panel.article));
  for (const panel of panels) panel.setOpen(panel === added[0]);
  filter = null;
  update();
  if (added.length === 1) added[0].reveal();
  else $("#summary").scrollIntoView({ block: "nearest" });
}

export function classifyAll() {
  checkService();
  for (const panel of panels) panel.queue();
}

export async function checkService() {
  serviceError = await currentModel().then(() => null, (error) => error);
  update();
}

function retryAll() {
  checkService();
  for (const panel of panels) panel.retry();
}

function remove(...removed) {
  const shown = panels.filter((panel) => !panel.article.hidden);
  const place = shown.indexOf(removed[0]);
  const neighbour = [shown[place + 1], shown[place - 1]].find((panel) => panel && !removed.includes(panel));
  panels = panels.filter((panel) => !removed.includes(panel));
  for (const panel of removed) panel.close();
  update();
  (neighbour ? $(".remove", neighbour.article) : $("#files")).focus(); // so that the keyboard keeps its place
}

function update() {
  summarise();
  showBanner();
  work();
}

/** One picture at a time, so that a folder does not fill the service's queue. */
async function work() {
  const next = panels.find((panel) => panel.state === "waiting");
  if (isWorking || !next) return;
  isWorking = true;
  await next.classify();
  isWorking = false;
  if (next.state === "answered") serviceError = null;
  update();
}

function showBanner() {
  const failed = panels.filter((panel) => panel.state === "failed");
  const several = failed.length > 1 ? { message: `${failed.length} pictures got no answer.` } : null;
  showError($("#problem"), serviceError ?? several, retryAll);
}

function summarise() {
  const counts = new Map();
  for (const tag of panels.flatMap((panel) => panel.tags)) counts.set(tag, (counts.get(tag) ?? 0) + 1);
  if (!counts.has(filter) || panels.length < 2) filter = null;
  for (const panel of panels) panel.article.hidden = filter !== null && !panel.tags.includes(filter);

  const waiting = panels.filter((panel) => panel.state === "waiting").length;
  $("#summary").hidden = panels.length < 2;
  $("#summary p").textContent = `${panels.length} pictures${waiting ? `, ${waiting} waiting` : ""}`;
  showCounts([...counts].sort(([, a], [, b]) => b - a));
  for (const button of $("#summary div").children) button.ariaPressed = String(button.value === filter);
}

/** The buttons are replaced only if they differ, or a click that had begun would be lost. */
function showCounts(counts) {
  if (JSON.stringify(counts) === shownCounts) return;
  shownCounts = JSON.stringify(counts);
  const focused = $("#summary div :focus")?.value;
  const buttons = counts.map(([tag, count]) => element("button", { value: tag }, element("b", {}, count), " ", tag));
  for (const button of buttons) button.onclick = () => toggleFilter(button.value);
  $("#summary div").replaceChildren(...buttons);
  buttons.find(({ value }) => value === focused)?.focus({ preventScroll: true });
}

function toggleFilter(tag) {
  filter = filter === tag ? null : tag;
  summarise();
}

$("#clear").onclick = () => remove(...panels);
