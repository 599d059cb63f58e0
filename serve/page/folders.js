// Finding the images in what was dropped or chosen, which may be a folder.

const IMAGE = /\.(jpe?g|jfif|png|webp|avif|hei[cf]|gif|bmp|tiff?|p[gp]m)$/i;
const collator = new Intl.Collator(undefined, { numeric: true });
const byName = (a, b) => collator.compare(a.name, b.name);

/** Resolves to at most `limit` images, as a Panel takes them. A file dropped by itself is taken whatever its name. */
export async function droppedImages(transfer, limit) {
  // The browser empties `transfer` at the first await, so it is read at once.
  const items = [...transfer.items].filter(({ kind }) => kind === "file");
  const dropped = items.map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }));
  const images = [];
  for (const { entry, file } of dropped) {
    const found = entry?.isDirectory ? imagesIn(entry) : [{ file, name: file.name }];
    for await (const image of found) {
      if (images.push(image) === limit) return images;
    }
  }
  return images;
}

/** The same, for the files of a folder that was chosen in a dialogue. */
export function chosenImages(files) {
  const found = [...files].map((file) => ({ file, name: file.webkitRelativePath }));
  return found.filter(({ name }) => IMAGE.test(name) && !name.includes("/.")).sort(byName);
}

async function* imagesIn(folder) {
  for (const entry of await entriesOf(folder)) {
    if (entry.name.startsWith(".")) continue;
    if (entry.isDirectory) {
      yield* imagesIn(entry);
    } else if (IMAGE.test(entry.name)) {
      // The file is opened in its turn: thousands would hold up the first answer.
      yield { name: entry.fullPath.slice(1), open: () => new Promise((resolve) => entry.file(resolve, () => resolve())) };
    }
  }
}

async function entriesOf(folder) {
  const reader = folder.createReader();
  const entries = [];
  for (;;) {
    const more = await new Promise((resolve, reject) => reader.readEntries(resolve, reject)); // 100 at a time
    if (!more.length) return entries.sort(byName);
    entries.push(...more);
  }
}
