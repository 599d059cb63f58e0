// Finding the pictures in what was dropped, which may hold folders.

const PICTURE = /\.(jpe?g|jfif|png|webp|avif|hei[cf]|gif|bmp|tiff?|p[gp]m)$/i;

/** Resolves to at most `limit` of `{ file, name }`. A file dropped by itself is taken whatever its name. */
export async function droppedPictures(transfer, limit) {
  // The browser empties `transfer` at the first await, so it is read at once.
  const items = [...transfer.items].filter(({ kind }) => kind === "file");
  const dropped = items.map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }));
  const pictures = [];
  for (const { entry, file } of dropped) {
    const found = entry?.isDirectory ? picturesIn(entry) : [{ file, name: file.name }];
    for await (const picture of found) {
      if (pictures.push(picture) === limit) return pictures;
    }
  }
  return pictures;
}

async function* picturesIn(folder) {
  for (const entry of await entriesOf(folder)) {
    if (entry.name.startsWith(".")) continue;
    if (entry.isDirectory) {
      yield* picturesIn(entry);
    } else if (PICTURE.test(entry.name)) {
      const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
      yield { file, name: entry.fullPath.slice(1) };
    }
  }
}

async function entriesOf(folder) {
  const reader = folder.createReader();
  const entries = [];
  for (;;) {
    const more = await new Promise((resolve, reject) => reader.readEntries(resolve, reject)); // 100 at a time
    if (!more.length) return entries.sort((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }));
    entries.push(...more);
  }
}
