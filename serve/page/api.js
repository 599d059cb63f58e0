// Calls to the service. The API key is kept only for as long as the page is open.

const form = document.querySelector("#key");
let key = "";
let asking = null;

function askForKey(wrong) {
  asking ??= new Promise((resolve) => {
    const input = form.querySelector("input");
    form.querySelector("label").firstChild.textContent = wrong
      ? "That API key was refused. Try another "
      : "This service needs an API key ";
    form.hidden = false;
    input.value = "";
    input.focus();
    form.onsubmit = (event) => {
      event.preventDefault();
      key = input.value.trim().replace(/[^!-~]/g, "?"); // a header cannot carry anything else
      form.hidden = true;
      asking = null;
      resolve();
    };
  });
  return asking;
}

export async function call(path, body) {
  for (;;) {
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const reply = await fetch(path, { method: body ? "POST" : "GET", body, headers }).catch(() => {
      throw new Error("the service cannot be reached");
    });
    if (reply.status !== 401) {
      const answer = await reply.json().catch(() => ({ error: `the service answered ${reply.status}` }));
      if (answer.error) throw new Error(answer.error);
      return answer;
    }
    await askForKey(Boolean(key));
  }
}

export function curlLine(filename) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const authorization = key ? ' -H "Authorization: Bearer $BPLAT_API_KEY"' : "";
  return `curl${authorization} --data-binary ${quote(`@./${filename}`)} ${quote(new URL("classify", location).href)}`;
}
