// The header: which of the service's models is chosen, and its facts.

import { call } from "./api.js";
import { $, element } from "./dom.js";

const OPEN_UP_TO = 20; // classes; a longer list starts folded
const choice = $("#choice select");
let shown = "";

/** Ask the service which models it has now, since it may have restarted with others. Resolves to the chosen one. */
export async function currentModel() {
  const models = await call("models").catch((error) => {
    if (!shown) $("#name").textContent = "Not connected";
    throw error;
  });
  const model = models.find(({ name }) => name === choice.value) ?? models[0];
  const names = models.map(({ name }) => name);
  const state = JSON.stringify([names, model]);
  if (state !== shown) describe(model, names);
  shown = state;
  return { ...model, isOnlyModel: models.length === 1 };
}

function describe({ name, inputs, classes, parameters }, names) {
  choice.replaceChildren(...names.map((other) => new Option(other, other, false, other === name)));
  $("#choice").hidden = names.length === 1;

  const [, height, width] = inputs[0].shape;
  const { backend, device, precision, trained } = parameters;
  document.title = `${name} · bplat`;
  $("#name").textContent = name;
  $("#facts").textContent = `${width}×${height} px input · ${backend} on ${device} · ${precision}`;
  $("#untrained").hidden = trained;

  $("#classes summary").textContent = `${classes.length} classes`;
  $("#classes p").replaceChildren();
  for (const label of classes) $("#classes p").append(element("span", {}, label), " ");
  Object.assign($("#classes"), { hidden: false, open: classes.length <= OPEN_UP_TO });
}
