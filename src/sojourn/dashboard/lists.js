// The three lists: the tasks with their paths, the moves with their phases, and the decisions with their reasons.

import { badge, byId, html, pager, setChildren, setList, setText } from "./dom.js";
import { clock, duration, inOrder, origin, size } from "./words.js";

// A decision is timed by the balancer's clock, and its move by the source's clock, which may differ.
const MAX_SKEW_SECONDS = 60;

const hasEnded = (task) => task.state === "exited";
const nothing = (what, view) => `No ${what} ${view.host ? `on ${view.host}` : "yet"}.`;

function alarm(task) {
  if (task.held) return html("b", { class: "alarm" }, "held for its files");
  return task.unsaved_since ? html("b", { class: "alarm" }, `no checkpoint since ${clock(task.unsaved_since)}`) : "";
}

function taskCells(task) {
  const hops = task.path.map((host, index) => html("span", { class: index === task.path.length - 1 ? "here" : null }, host));
  return [
    html("td", { class: "task" }, html("code", {}, task.task), " ", task.name && html("bdi", {}, task.name)),
    html("td", { class: "wide" }, html("bdi", {}, task.user)),
    html("td", {}, badge(task.state), task.exit_code ? ` ${task.exit_code}` : "", alarm(task)),
    html("td", { class: "number" }, hasEnded(task) ? "" : `${Math.round(100 * task.cpu)}%`),
    html("td", { class: "number wide" }, hasEnded(task) ? "" : size(task.memory_bytes)),
    html(
      "td",
      { class: "path" },
      task.moves >= task.path.length && html("span", {}, "…"),
      hops,
      task.destination && html("span", { class: "next" }, task.destination),
    ),
  ];
}

export function tasksPanel(pool, view, redraw) {
  const filter = byId("task-filter");
  const page = pager(byId("more-tasks"), 12, redraw);
  filter.addEventListener("input", redraw);
  return () => {
    const text = filter.value.trim().toLowerCase();
    const found = [...pool.tasks.values()]
      .filter((task) => !view.host || task.host === view.host)
      .filter((task) => !text || `${task.task} ${task.name ?? ""} ${task.user} ${task.state}`.toLowerCase().includes(text))
      .sort((one, other) => hasEnded(one) - hasEnded(other) || other.started_at - one.started_at || inOrder(one.task, other.task));
    setList(byId("task-rows"), page(found), (task) => task.task, () => html("tr"), (row, task) => setChildren(row, taskCells(task)));
    setText(byId("task-note"), found.length ? "" : text ? "No task matches." : nothing("task", view));
  };
}

function moveRow(move) {
  const phases = move.phases.map((phase) => ({ ...phase, kind: phase.frozen ? "frozen" : "running" }));
  const frozen = move.freeze_seconds === null ? "" : `${duration(move.freeze_seconds)} frozen`;
  const total = move.total_seconds === null ? "" : ` in ${duration(move.total_seconds)}`;
  return html(
    "details",
    {},
    html(
      "summary",
      {},
      html("time", {}, clock(move.started_at)),
      html("span", { class: "route" }, html("code", {}, move.task), ` ${origin(move)} → ${move.destination}`),
      html(
        "span",
        { class: "bar" },
        phases.map(({ name, seconds, kind }) =>
          html("i", { class: kind, title: `${name}: ${duration(seconds)}`, style: { flexGrow: 1000 * seconds } }),
        ),
      ),
      move.outcome === "moved" ? html("b", {}, frozen) : badge(move.outcome),
    ),
    html("p", {}, move.why, move.reasons.length ? ` Causes: ${move.reasons.join(", ")}.` : ""),
    html("p", {}, `${size(move.bytes_sent)}${total}, by ${move.mode}.`),
    html("ol", { class: "legend" }, phases.map(({ name, seconds, kind }) => html("li", { class: kind }, `${name}: ${duration(seconds)}`))),
  );
}

export function movesPanel(pool, view, redraw) {
  const page = pager(byId("more-moves"), 8, redraw);
  return () => {
    const found = pool.moves.filter(view.touches).reverse();
    setList(byId("move-rows"), page(found), (move) => move.move, moveRow);
    setText(byId("move-note"), found.length ? "" : nothing("move", view));
  };
}

const decisionRow = ({ time, kind, dry_run, sentence }) =>
  html("li", {}, html("time", {}, clock(time)), badge(dry_run ? "dry run" : kind), html("span", {}, sentence));

// Return the move that a decision ordered: that of its task to its host which began closest to it in time.
function orderedMove({ kind, dry_run, task, host, time }, moves) {
  if (kind !== "move" || dry_run) return undefined;
  const gap = (move) => Math.abs(move.started_at - time);
  const candidates = moves.filter((move) => move.task === task && move.destination === host && gap(move) < MAX_SKEW_SECONDS);
  return candidates.sort((one, other) => gap(one) - gap(other))[0];
}

export function decisionsPanel(pool, view, redraw) {
  const page = pager(byId("more-decisions"), 6, redraw);
  return () => {
    const left = (decision) => orderedMove(decision, pool.moves)?.source === view.host;
    const found = pool.decisions.filter((one) => !view.host || one.host === view.host || left(one)).reverse();
    setList(byId("decision-rows"), page(found), (one) => `${one.time} ${one.task} ${one.kind}`, decisionRow);
    setText(byId("decision-note"), found.length ? "" : nothing("decision", view));
  };
}
