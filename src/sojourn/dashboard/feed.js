// The page's copy of the pool, kept up to date from the balancer's events. It reconnects by itself.

const KEPT = 200;
const RETRY_MS = 1000;
const SILENT_RETRY_MS = 10000;

export const pool = { hosts: new Map(), tasks: new Map(), moves: [], decisions: [], time: 0, periodSeconds: 1 };
let receivedAt = null;
let source, openedAt;

// Return the seconds since the last message if the data is stale, 0 if it is current, and null if none has arrived.
export function staleSeconds() {
  if (receivedAt === null) return null;
  const seconds = (Date.now() - receivedAt) / 1000;
  return seconds > 2 * pool.periodSeconds + 3 ? seconds : 0;
}

function applyUpdate(map, key, { records, removed }) {
  for (const record of records) map.set(record[key], record);
  for (const name of removed) map.delete(name);
}

const handlers = {
  snapshot({ hosts, tasks, moves, decisions }) {
    pool.hosts = new Map(hosts.map((host) => [host.host, host]));
    pool.tasks = new Map(tasks.map((task) => [task.task, task]));
    Object.assign(pool, { moves, decisions });
  },
  hosts: (message) => applyUpdate(pool.hosts, "host", message),
  tasks: (message) => applyUpdate(pool.tasks, "task", message),
  moves: ({ records }) => (pool.moves = pool.moves.concat(records).slice(-KEPT)),
  decisions: ({ records }) => (pool.decisions = pool.decisions.concat(records).slice(-KEPT)),
};

export function follow(changed) {
  function open() {
    source?.close();
    source = new EventSource("api/v1/events");
    openedAt = Date.now();
    source.addEventListener("error", () => source.close());
    for (const [topic, handle] of Object.entries(handlers)) {
      source.addEventListener(topic, (event) => {
        const message = JSON.parse(event.data);
        handle(message);
        Object.assign(pool, { time: message.time, periodSeconds: message.period_seconds });
        receivedAt = Date.now();
        changed();
      });
    }
  }
  open();
  // Reconnect after silence too, because a connection to a host that has lost power reports no error.
  setInterval(() => {
    const silent = staleSeconds() !== 0 && Date.now() - openedAt > SILENT_RETRY_MS;
    if (source.readyState === EventSource.CLOSED || silent) open();
  }, RETRY_MS);
}

export async function history(hosts, seconds) {
  const query = new URLSearchParams([["seconds", seconds], ...hosts.map((host) => ["host", host])]);
  const response = await fetch(`api/v1/history?${query}`, { signal: AbortSignal.timeout(SILENT_RETRY_MS) });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}
