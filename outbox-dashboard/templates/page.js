// @ts-check
// The pages work without this. It refreshes them and sends their forms in place, so that the reader keeps their
// scroll, focus, selection and typing.

const REFRESH_MS = 3000;
const AWAITED_REFRESH_MS = 500;
/** The server gives a search 30 s. */
const TIMEOUT_MS = 40000;
/** A slow page rests this many times as long as it took, so that an open tab does not keep the database busy. */
const REST_FACTOR = 4;
/** A list stands still for this long after the pointer has moved over it, or a button might slip away. */
const POINTER_MS = 2000;
/** A second press within this long of an action would land on whatever has taken the button's place. */
const SETTLE_MS = 400;

const root = document.documentElement;
/** @type {number | undefined} */
let timer;
/** Rises with each request, so that a late answer is dropped. */
let turn = 0;
let updatedAt = new Date();
let pointedAt = -Infinity;
let lastRefreshMs = 0;

/** @param {Element} element */
function isInUse(element) {
  const selection = getSelection();
  return element.querySelector(":checked, details[open]") !== null ||
    (selection?.type === "Range" && element.contains(selection.anchorNode)) ||
    (element.matches(":hover") && performance.now() - pointedAt < POINTER_MS);
}

/** @param {Node | null} node */
function idOf(node) {
  return node instanceof Element ? node.getAttribute("id") : null;
}

/**
 * Makes `old` like `next`, and keeps every node that both have.
 * @param {ChildNode} old
 * @param {ChildNode} next
 * @param {boolean} isForced
 */
function morph(old, next, isForced) {
  if (!(old instanceof Element && next instanceof Element) || old.tagName !== next.tagName) {
    if (!old.isEqualNode(next)) old.replaceWith(next);
    return;
  }
  // A count to confirm must stay what the reader has read.
  if (!isForced && (old.hasAttribute("data-fixed") || old.hasAttribute("data-steady") && isInUse(old))) return;
  if (!isForced && old.hasAttribute("open")) next.setAttribute("open", "");
  for (const { name } of [...old.attributes]) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  const wanted = [...next.childNodes];
  const wantedIds = new Set(wanted.map(idOf));
  for (const child of [...old.children]) if (idOf(child) && !wantedIds.has(idOf(child))) child.remove();
  const byId = new Map([...old.children].map((child) => [idOf(child), child]));
  let at = old.firstChild;
  const dropNext = () => {
    const dropped = at;
    at = at?.nextSibling ?? null;
    dropped?.remove();
  };
  for (const child of wanted) {
    const match = idOf(child) ? byId.get(idOf(child)) : !idOf(at) && at;
    // To move a node would take the focus from it.
    while (match && at && at !== match && !idOf(at)) dropNext();
    if (match && match === at) at = match.nextSibling;
    else old.insertBefore(match || child, at);
    if (match) morph(match, child, isForced);
  }
  while (at) dropNext();
}

/** @param {string} text What only the script knows, or nothing. */
function raiseAlarm(text) {
  const notice = Object.assign(document.createElement("p"), { className: "notice bad", textContent: text });
  const alarm = document.getElementById("alarm");
  if (alarm && alarm.textContent !== text) alarm.replaceChildren(...(text ? [notice] : []));
}

/** @param {ParentNode} page */
function dropFallbacks(page) {
  for (const fallback of page.querySelectorAll("noscript")) fallback.remove();
}

/**
 * Returns whether the answer was one of our pages.
 * @param {string} html
 * @param {boolean} isForced
 */
function show(html, isForced) {
  const next = new DOMParser().parseFromString(html, "text/html");
  const [page, nextPage] = [document.getElementById("page"), next.getElementById("page")];
  if (!page || !nextPage || !next.getElementById("alarm")) return false;
  const focused = document.activeElement;
  const around = focused?.closest("[tabindex]");
  const own = `job-${new URLSearchParams(location.search).get("done")}`;
  const isForgotten = document.getElementById(own) && !next.getElementById(own) && !next.getElementById("notice");
  dropFallbacks(next);
  // What stands still for one user must not stay on the screen for the next, or for a visitor.
  const hasAnotherUser = document.getElementById("user")?.textContent !== next.getElementById("user")?.textContent;
  morph(page, nextPage, isForced || hasAnotherUser);
  if (!focused?.isConnected || focused.closest("details:not([open]) > :not(summary)")) {
    const heir = around?.isConnected ? around : document.getElementById("main");
    if (heir instanceof HTMLElement) heir.focus({ preventScroll: true });
  }
  document.title = next.title;
  updatedAt = new Date();
  if (isForced || root.classList.contains("offline")) raiseAlarm("");
  if (isForgotten) raiseAlarm("The dashboard has lost track of your action, which may have stopped early. The audit trail has its count.");
  root.classList.remove("offline");
  return true;
}

function schedule() {
  clearTimeout(timer);
  const isAwaited = document.querySelector("[data-awaited]") !== null;
  const delay = isAwaited ? AWAITED_REFRESH_MS : Math.max(REFRESH_MS, REST_FACTOR * lastRefreshMs);
  if (isAwaited || document.querySelector("#live :checked")) timer = setTimeout(refresh, delay);
}

async function refresh() {
  if (document.hidden || root.classList.contains("busy")) return schedule();
  const own = ++turn;
  const began = performance.now();
  // The reader has a page to look at, so this one can wait for slow queries.
  const url = new URL(location.href);
  url.searchParams.set("wait", "true");
  const html = await fetch(url, { headers: { accept: "text/html" }, signal: AbortSignal.timeout(TIMEOUT_MS) })
    .then((response) => response.text()).catch(() => "");
  if (own !== turn) return;
  lastRefreshMs = html ? performance.now() - began : 0;
  if (!show(html, false)) {
    root.classList.add("offline");
    raiseAlarm(`The dashboard does not answer. This is how things stood at ${updatedAt.toLocaleTimeString()}. Trying again…`);
  }
  schedule();
}

/**
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 */
async function send(form, button) {
  const body = new URLSearchParams([...new FormData(form, button)].map(([name, value]) => [name, String(value)]));
  turn++;
  root.classList.add("busy");
  try {
    const response = await fetch(location.href, { method: "POST", body, headers: { accept: "text/html" } });
    const text = await response.text();
    if (response.redirected && show(text, true)) {
      history.replaceState(null, "", location.pathname + new URL(response.url).search);
      form.reset();
    } else {
      const isOurs = response.headers.get("content-type")?.startsWith("text/plain");
      raiseAlarm(isOurs ? text : `The answer was ${response.status}. The audit trail says whether the action was taken.`);
    }
  } catch {
    raiseAlarm("The dashboard did not answer. The audit trail says whether the action was taken.");
  }
  setTimeout(() => root.classList.remove("busy"), body.get("action") === "unlock" ? 0 : SETTLE_MS);
  schedule();
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement) || form.method !== "post") return;
  event.preventDefault();
  if (!root.classList.contains("busy")) send(form, event.submitter);
});

document.addEventListener("click", (event) => {
  const target = event.target instanceof Element ? event.target : root;
  if (target.closest("button") && event.detail > 1) event.preventDefault();
  if (target.closest("#alarm")) raiseAlarm("");
  if (target instanceof HTMLAnchorElement && target.matches(".dismiss")) {
    event.preventDefault();
    history.replaceState(null, "", target.href);
    refresh();
  }
});

document.addEventListener("change", ({ target }) => {
  if (!(target instanceof HTMLInputElement) || target.type !== "checkbox") return;
  if (target.closest("#live")) return schedule();
  const boxes = [...document.querySelectorAll("#rows input")].filter((box) => box instanceof HTMLInputElement)
    .filter((box) => box.type === "checkbox");
  if (target.matches(".all")) for (const box of boxes) box.checked = target.checked;
  const count = boxes.filter((box) => box.checked && !box.matches(".all")).length;
  for (const box of boxes.filter((box) => box.matches(".all"))) box.checked = count === boxes.length - 1;
  for (const output of document.querySelectorAll("#selection output")) output.textContent = String(count);
});

document.addEventListener("reset", () => {
  for (const box of document.querySelectorAll(".all")) if (box instanceof HTMLInputElement) box.checked = false;
});

document.addEventListener("toggle", ({ target }) => {
  if (target instanceof HTMLDetailsElement && target.open) target.lastElementChild?.scrollIntoView({ block: "nearest" });
}, true);

document.addEventListener("keydown", (event) => {
  const target = event.target instanceof Element ? event.target : root;
  if (event.key === "Enter" && target.matches("[type=checkbox]")) {
    // It would press the selection's first button.
    event.preventDefault();
    const reason = document.querySelector("#selection [name=reason]");
    if (reason instanceof HTMLElement) reason.focus();
  }
  if (event.key !== "Escape") return;
  raiseAlarm("");
  target.closest("#confirm")?.querySelector("a")?.click();
  for (const details of document.querySelectorAll("details")) {
    if (details.open && details.contains(document.activeElement)) details.querySelector("summary")?.focus();
    details.open = false;
  }
});

document.addEventListener("pointermove", () => pointedAt = performance.now());
document.addEventListener("visibilitychange", () => document.querySelector("#live :checked") && refresh());
root.classList.add("scripted");
dropFallbacks(document);
schedule();
