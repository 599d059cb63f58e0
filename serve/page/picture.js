// One picture, with the cluster and attention of a chosen position laid over it.

import { call } from "./api.js";

const SIDE = 460;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1], Enter: [0, 0], " ": [0, 0] };

export async function showPicture(article, file) {
  const [canvas, hint, controls, layer, head, show] = ["canvas", ".hint", ".controls", ".layer", ".head", ".show"].map(
    (selector) => article.querySelector(selector),
  );
  const image = await createImageBitmap(file).catch(() => null);
  const [width, height] = image ? [image.width, image.height] : [1, 1];
  canvas.width = Math.max(1, (SIDE * width) / Math.max(width, height));
  canvas.height = Math.max(1, (SIDE * height) / Math.max(width, height));
  if (!image) hint.textContent = "This browser cannot show the format. Click to see the maps alone.";
  let point = [0.5, 0.5];
  let maps = null;
  let latest = 0;

  function draw() {
    const pen = canvas.getContext("2d");
    pen.clearRect(0, 0, canvas.width, canvas.height);
    if (image) pen.drawImage(image, 0, 0, canvas.width, canvas.height);
    if (!maps) return;
    const [left, top, right, bottom] = maps.view;
    const x = (column) => Math.round((left + ((right - left) * column) / maps.grid) * canvas.width);
    const y = (row) => Math.round((top + ((bottom - top) * row) / maps.grid) * canvas.height);
    const square = (token) => {
      const [column, row] = [token % maps.grid, Math.floor(token / maps.grid)];
      return [x(column), y(row), x(column + 1) - x(column), y(row + 1) - y(row)];
    };
    const members = new Set(maps.picked_by.flatMap((cluster) => maps.clusters[cluster].keys));
    const peak = Math.max(...maps.attention);
    maps.attention.forEach((weight, token) => {
      const member = members.has(token);
      pen.fillStyle = member ? `rgb(255 190 0 / ${show.value === "cluster" ? 0 : (0.7 * weight) / peak})` : "rgb(0 0 0 / .7)";
      pen.fillRect(...square(token));
    });
    pen.strokeStyle = "red";
    pen.lineWidth = 3;
    pen.strokeRect(...square(maps.token));
  }

  async function explain() {
    const query = new URLSearchParams({ query: point.map((share) => share.toFixed(4)).join() });
    if (layer.value) query.set("layer", layer.value);
    if (head.value) query.set("head", head.value);
    const turn = ++latest;
    const answer = await call(`explain?${query}`, file).catch((error) => ({ error }));
    if (turn !== latest) return;
    maps = answer.maps ?? null;
    if (maps) {
      fill(layer, maps.layers, maps.layer);
      fill(head, maps.heads, maps.head);
      controls.hidden = false;
      hint.textContent = maps.picked_by.length
        ? `Cluster ${maps.picked_by.join(" and ")} picked this spot. Its keys are lit; more amber is more attention.`
        : "No cluster picked this spot, so this head gives it nothing.";
    } else {
      hint.textContent = `No maps: ${answer.error.message}.`;
    }
    draw();
  }

  canvas.onclick = (event) => {
    const box = canvas.getBoundingClientRect();
    point = [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height].map(within);
    explain();
  };
  canvas.onkeydown = (event) => {
    const move = ARROWS[event.key];
    if (!move) return;
    event.preventDefault();
    if (maps) point = point.map((share, axis) => within(share + (move[axis] * (maps.view[axis + 2] - maps.view[axis])) / maps.grid));
    else point = [0.5, 0.5];
    explain();
  };
  layer.onchange = head.onchange = explain;
  show.onchange = draw;
  draw();
}

function within(share) {
  return Math.min(1, Math.max(0, share));
}

function fill(select, count, chosen) {
  if (select.length !== count) select.replaceChildren(...Array.from({ length: count }, (_, index) => new Option(index)));
  select.value = chosen;
}
