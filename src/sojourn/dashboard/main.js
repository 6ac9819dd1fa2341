// Assembles the panels, and shows whether their data is live or stale.

import { chartPanel } from "./chart.js";
import { byId, html, setChildren, setText } from "./dom.js";
import { follow, pool, staleSeconds } from "./feed.js";
import { hostsPanel } from "./hosts.js";
import { decisionsPanel, movesPanel, tasksPanel } from "./lists.js";
import { clock, figure } from "./words.js";

const view = { host: null, touches: (move) => !view.host || move.source === view.host || move.destination === view.host };
const panels = [hostsPanel, chartPanel, tasksPanel, movesPanel, decisionsPanel].map((panel) => panel(pool, view, redraw));
let isRedrawPending = false;

function redraw() {
  if (isRedrawPending) return;
  isRedrawPending = true;
  requestAnimationFrame(() => {
    isRedrawPending = false;
    if (staleSeconds() === null) return;
    if (!pool.hosts.has(view.host)) view.host = null;
    drawSummary();
    drawStatus();
    for (const draw of panels) draw();
  });
}

function drawSummary() {
  const known = [...pool.hosts.values()].filter((host) => host.state !== "unknown");
  const sum = (name) => figure(known.reduce((total, host) => total + host[name], 0));
  const count = (...states) => figure([...pool.tasks.values()].filter((task) => states.includes(task.state)).length);
  const facts = [
    [`${figure(known.length)} of ${figure(pool.hosts.size)}`, "hosts answer"],
    [sum("load"), `load on ${sum("cpus")} cores`],
    [count("running", "moving"), "running"],
    [count("queued"), "queued"],
  ];
  setChildren(byId("summary"), facts.map(([value, words]) => html("span", {}, html("b", {}, value), ` ${words}`)));
}

function drawStatus() {
  const stale = staleSeconds();
  document.body.dataset.feed = stale === null ? "connecting" : stale ? "stale" : "live";
  const staleness = `Stale: no word from the balancer since ${clock(pool.time)}. Trying again.`;
  setText(byId("status"), stale === null ? "Connecting" : stale ? staleness : "Live");
}

addEventListener("resize", redraw);
addEventListener("keydown", ({ key }) => {
  if (key === "Escape") {
    view.host = null;
    redraw();
  }
});
setInterval(drawStatus, 1000);
follow(redraw);
