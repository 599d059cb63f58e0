// The list of images: whose turn it is, the summary above them, and the banners for what needs asking again.

import { saveCsv } from "./csv.js";
import { $, element, number, setChildren, showError } from "./dom.js";
import { checkModel } from "./header.js";
import { Panel } from "./panel.js";

const ROWS = 200; // shown at first, and added by "Show more"; thousands would make the page slow
const DRAW_EVERY_MS = 200; // while answers arrive

let panels = []; // in the page's order
let beforeRemoval = null; // the panels as they were, for Undo
let isWorking = false;
let serviceError = null;
let filter = null; // the one tag whose images are shown
let shownRows = ROWS;
let drawnAt = 0;

const matching = () => panels.filter((panel) => filter === null || panel.tags.includes(filter));
const outdated = () => panels.filter((panel) => panel.isOutdated && panel.state !== "waiting");

/** The newest come first, and only the first of them is open. */
export function addImages(images) {
  const added = images.map((image) => new Panel(image, { askAgain, checkService, remove, retry }));
  panels = [...added, ...panels];
  for (const panel of panels) panel.setOpen(panel === added[0]);
  filter = null;
  askAgain(added);
  if (added.length === 1) added[0].reveal();
  else $("#summary").scrollIntoView({ block: "nearest" });
}

export async function checkService() {
  serviceError = await checkModel().then(() => null, (error) => error);
  draw();
}

async function chooseModel() {
  await checkService();
  if (!serviceError) askAgain(panels.filter((panel) => !panel.answer || panel.isOutdated));
}

function askAgain(chosen) {
  checkService();
  for (const panel of chosen) panel.queue();
  draw();
  work();
}

/** Ask again for whatever failed: an answer or a map. If the model has changed, a map needs a new answer. */
async function retry(chosen) {
  const explorers = chosen.map((panel) => panel.explorer).filter((explorer) => explorer?.hasFailed);
  for (const explorer of explorers) explorer.wait();
  await checkService();
  const lacksAnswer = (panel) => panel.state === "failed" || (panel.isOutdated && explorers.includes(panel.explorer));
  askAgain(chosen.filter(lacksAnswer));
  for (const explorer of explorers) explorer.show();
}

/** One image at a time, so that a folder does not fill the service's queue. An open one goes first. */
async function work() {
  if (isWorking) return;
  isWorking = true;
  for (let next = nextInTurn(); next; next = nextInTurn()) {
    await next.classify();
    if (performance.now() - drawnAt > DRAW_EVERY_MS) draw();
  }
  isWorking = false;
  draw();
}

function nextInTurn() {
  const waiting = panels.filter((panel) => panel.state === "waiting");
  return waiting.find((panel) => panel.article.isConnected && panel.isOpen) ?? waiting[0];
}

function remove(chosen) {
  const [shown, removed] = [matching(), new Set(chosen)];
  const place = shown.indexOf(chosen[0]);
  const neighbour = [shown[place + 1], shown[place - 1]].find((panel) => panel && !removed.has(panel));
  beforeRemoval = panels;
  panels = panels.filter((panel) => !removed.has(panel));
  for (const panel of removed) panel.cancel();
  $("#removed span").textContent = `Removed ${chosen.length > 1 ? `${number(chosen.length)} images` : chosen[0].name}.`;
  draw();
  // The keyboard keeps its place.
  (neighbour?.article.isConnected ? $(".remove", neighbour.article) : $("#removed button")).focus();
}

function undoRemoval() {
  const restored = new Set(beforeRemoval);
  panels = [...panels.filter((panel) => !restored.has(panel)), ...restored];
  beforeRemoval = null;
  askAgain([]);
}

function draw() {
  const counts = new Map();
  for (const tag of panels.flatMap((panel) => panel.tags)) counts.set(tag, (counts.get(tag) ?? 0) + 1);
  if (!counts.has(filter) || panels.length < 2) filter = null;
  const chosen = matching();
  const shown = chosen.slice(0, shownRows);
  setChildren($("#results"), shown.map((panel) => panel.article));
  for (const panel of shown) panel.article.classList.toggle("outdated", panel.isOutdated);
  $("#more").hidden = chosen.length === shown.length;
  $("#more").textContent = `Show more: ${number(chosen.length - shown.length)} are not shown`;

  const waiting = panels.filter((panel) => panel.state === "waiting").length;
  const which = filter === null ? "all" : `these ${number(chosen.length)}`;
  $("#summary").hidden = panels.length < 2;
  $("#summary p").textContent = `${number(panels.length)} images${waiting ? `, ${number(waiting)} waiting` : ""}`;
  $("#save").textContent = `Save ${which} as CSV`;
  $("#clear").textContent = `Remove ${which}`;
  drawCounts([...counts].sort(([, a], [, b]) => b - a));
  drawBanners();
  drawnAt = performance.now();
}

function drawCounts(counts) {
  const existing = new Map([...$("#summary div").children].map((button) => [button.value, button]));
  const buttons = counts.map(([tag, count]) => {
    const button = existing.get(tag) ?? element("button", { value: tag }, element("b"), " ", tag);
    $("b", button).textContent = number(count);
    return Object.assign(button, { ariaPressed: String(tag === filter), onclick: () => toggleFilter(tag) });
  });
  setChildren($("#summary div"), buttons);
}

function drawBanners() {
  const failed = panels.filter((panel) => panel.state === "failed").length;
  const several = failed > 1 ? { message: `${number(failed)} images got no answer.` } : null;
  showError($("#problem"), serviceError ?? several, () => retry(panels));
  $("#outdated").hidden = !outdated().length;
  $("#removed").hidden = !beforeRemoval;
}

function toggleFilter(tag) {
  filter = filter === tag ? null : tag;
  shownRows = ROWS;
  draw();
}

$("#choice select").onchange = chooseModel;
$("#save").onclick = () => saveCsv(matching());
$("#clear").onclick = () => remove(matching());
$("#removed button").onclick = undoRemoval;
$("#dismiss").onclick = () => {
  beforeRemoval = null;
  draw();
};
// Only when asked: behind a balancer whose replicas differ, asking by itself would never end.
$("#outdated button").onclick = () => askAgain(outdated());
$("#more").onclick = () => {
  shownRows += ROWS;
  draw();
};
