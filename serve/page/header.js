// The header: which of the service's models is chosen, and its facts.

import { call } from "./api.js";
import { $, element, number } from "./dom.js";

const OPEN_UP_TO = 20; // classes; a longer list starts folded
const choice = $("#choice select");
let shownState = "";

export let shownModel = null;
export let latestCheck; // what `checkModel` last returned

/** A reload or a restart may bring other weights under the same name. */
export const isFromShownModel = ({ model, artifact }) => model === shownModel.name && artifact === shownModel.artifact;

/** Ask the service which models it has now. Resolves to the chosen one. */
export function checkModel() {
  return (latestCheck = call("models").then(showChosen, keepShown));
}

function showChosen(models) {
  const model = models.find(({ name }) => name === choice.value) ?? models[0];
  const names = models.map(({ name }) => name);
  const state = JSON.stringify([names, model]);
  if (state !== shownState) describe(model, names);
  shownState = state;
  return (shownModel = { ...model, isOnlyModel: models.length === 1 });
}

function keepShown(error) {
  if (shownModel) choice.value = shownModel.name;
  else $("#name").textContent = "Not connected";
  throw error;
}

function describe({ name, inputs, classes, parameters, lacks }, names) {
  choice.replaceChildren(...names.map((other) => new Option(other, other, false, other === name)));
  $("#choice").hidden = names.length === 1;

  const [, height, width] = inputs[0].shape;
  const { backend, device, precision, trained } = parameters;
  document.title = `${name} · bplat`;
  $("#name").textContent = name;
  $("#facts").textContent = `${width}×${height} px input · ${backend} on ${device} · ${precision}`;
  $("#untrained").hidden = trained;

  $("#classes summary").textContent = `It knows only these ${number(classes.length)} classes`;
  $("#classes p").replaceChildren();
  for (const label of classes) $("#classes p").append(element("span", {}, label), " ");
  Object.assign($("#classes"), { hidden: false, open: classes.length <= OPEN_UP_TO });
  $("#has-check").hidden = Boolean(lacks.unfamiliar);
  $("#no-check").hidden = !lacks.unfamiliar;
  $("#no-check span").textContent = lacks.unfamiliar;
}
