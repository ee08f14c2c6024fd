// Hands the trace to Perfetto's UI in a frame, by its postMessage interface. The bytes never leave the browser.
/* global document, window, fetch, URL, setInterval, clearInterval */

const PING_PERIOD_MS = 50;

/**
 * @param {string} path
 * @returns {Promise<Response>}
 */
async function get(path) {
  const response = await fetch(path);
  if (!response.ok) throw new Error(`${path}: ${response.statusText}`);
  return response;
}

/**
 * The UI drops messages until it has loaded, and from then on answers a ping.
 * @param {Window} ui
 * @param {string} origin
 * @returns {Promise<void>}
 */
function ready(ui, origin) {
  return new Promise((resolve) => {
    const timer = setInterval(() => ui.postMessage("PING", origin), PING_PERIOD_MS);
    window.addEventListener("message", (event) => {
      if (event.source !== ui || event.data !== "PONG") return;
      clearInterval(timer);
      resolve();
    });
  });
}

const [notice] = document.getElementsByTagName("p");
const [frame] = document.getElementsByTagName("iframe");
try {
  /** @type {{ title: string, ui: string }} */
  const about = await (await get("about.json")).json();
  document.title = about.title;
  frame.src = about.ui;
  const [ui, origin] = [/** @type {Window} */ (frame.contentWindow), new URL(frame.src).origin];
  const [buffer] = await Promise.all([(await get("trace.pftrace")).arrayBuffer(), ready(ui, origin)]);
  // `localOnly` takes away the UI's button for sharing, which uploads.
  ui.postMessage({ perfetto: { buffer, title: about.title, localOnly: true } }, origin, [buffer]);
  notice.hidden = true;
  frame.focus();
} catch (error) {
  notice.textContent = `Cannot load the trace (${error}). Is ptagent view still running?`;
}

export {};
