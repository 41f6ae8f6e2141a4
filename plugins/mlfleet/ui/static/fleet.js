"use strict";

const REFRESH_MS = 5000;
const WHILE_PENDING_MS = 1000;
const PATIENCE_MS = 20000;
const LOGGED_OUT = "Logged out: reload to log in";

/** Airflow's window, if the page is inside it. */
const airflow = window.frameElement ? window.parent : null;
const unfolded = new Set(new URLSearchParams(location.search).getAll("all"));
let timer;
let latest = 0;

function followTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const root = airflow?.document.documentElement;
  const apply = () => document.documentElement.classList.toggle("dark", root ? root.classList.contains("dark") : system.matches);
  system.addEventListener("change", apply);
  if (root) new MutationObserver(apply).observe(root, { attributeFilter: ["class"] });
  apply();
}

function say(tone, text) {
  const pulse = document.getElementById("pulse");
  pulse.className = `key ${tone}`;
  if (pulse.textContent !== text) pulse.textContent = text;
  document.querySelector("main").classList.toggle("stale", tone === "bad");
}

function show(html) {
  const main = document.querySelector("main");
  const fresh = new DOMParser().parseFromString(html, "text/html").querySelector("main");
  const focused = main.contains(document.activeElement) && document.activeElement;
  const identity = (link) => link.dataset.fold ?? link.getAttribute("href");
  main.replaceWith(fresh);
  if (focused) [...fresh.querySelectorAll("a")].find((link) => identity(link) === identity(focused))?.focus({ preventScroll: true });
}

function schedule() {
  clearTimeout(timer);
  const asked = document.querySelector("main").dataset;
  timer = setTimeout(refresh, "pending" in asked ? WHILE_PENDING_MS : Number(asked.every ?? REFRESH_MS));
}

async function refresh() {
  if (document.hidden) return;
  const turn = ++latest;
  try {
    const kept = [...new URLSearchParams(location.search)].filter(([name]) => name !== "all");
    const query = new URLSearchParams([...kept, ...[...unfolded].map((key) => ["all", key])]);
    const response = await fetch(`?${query}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const html = await response.text();
    if (turn !== latest) return;
    if (response.status === 401 || response.status === 403) {
      say("bad", LOGGED_OUT);
    } else if (!response.ok) {
      say("bad", `Not updating: Airflow answered ${response.status}`);
    } else if (getSelection().toString()) {
      say("warn", "Paused while text is selected");
    } else {
      show(html);
      say("good", "Live");
    }
  } catch {
    say("bad", "Not updating: Airflow is not answering");
  }
  schedule();
}

function openInAirflow(address) {
  // A plain link would load all of Airflow inside this frame. Its router listens for popstate.
  airflow.history.pushState(null, "", address);
  airflow.dispatchEvent(new airflow.PopStateEvent("popstate"));
}

/** A report has no origin, so its clicks cannot be seen. A page of Airflow's that it has led to can. */
function leaveDialog({ target: frame }) {
  const address = frame.contentDocument?.location;
  if (!address?.host || address.pathname === new URL("report", location).pathname) return;
  const { href, pathname } = address;
  document.querySelector("dialog").close();
  frame.replaceWith(Object.assign(frame.cloneNode(), { src: "about:blank" }));
  if (pathname.includes("/auth/")) say("bad", LOGGED_OUT);
  else if (airflow) openInAirflow(href);
  else location.assign(href);
}

function follow(link) {
  if ("fold" in link.dataset) {
    if (!unfolded.delete(link.dataset.fold)) unfolded.add(link.dataset.fold);
    getSelection().removeAllRanges();
    refresh();
  } else if ("report" in link.dataset) {
    // A new frame each time, so that reports stay out of the Back button's history.
    const frame = document.querySelector("dialog iframe");
    frame.replaceWith(Object.assign(frame.cloneNode(), { src: link.href, onload: leaveDialog }));
    document.querySelector("dialog").showModal();
  } else if ("airflow" in link.dataset && airflow) {
    openInAirflow(link.href);
  } else {
    return false;
  }
  return true;
}

document.documentElement.classList.toggle("embedded", airflow !== null);
followTheme();
document.addEventListener("DOMContentLoaded", schedule);
document.addEventListener("visibilitychange", refresh);
document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (event.target.matches("dialog, dialog button")) document.querySelector("dialog").close();
  else if (link && !(event.ctrlKey || event.metaKey || event.shiftKey) && follow(link)) event.preventDefault();
});
