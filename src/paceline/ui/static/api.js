// Asks the server, once or for as long as a view is shown.

import { update } from "./dom.js";
import { notice } from "./parts.js";

const token = new URLSearchParams(location.search).get("token");
const RETRY_MS = 3000;

export async function ask(topic, query, signal) {
  const url = `/api/${topic}?${new URLSearchParams(query)}`;
  for (;;) {
    const response = await fetch(url, { signal, headers: { Authorization: `Bearer ${token}` } }).catch(() => {
      throw new Error("The dashboard's server does not answer. Start it again with `paceline ui`.");
    });
    const isJson = response.headers.get("Content-Type") === "application/json";
    const answer = isJson ? await response.json() : { error: await response.text() };
    if (!response.ok) throw new Error(answer.error);
    if (response.status === 200) return answer;
    tell("The store is slow to answer. Still waiting for it."); // the server has waited a while
  }
}

const answered = new Set();

/** A cluster that has answered before gets some more time, or a slow one would flicker. */
export async function askRun(name, signal) {
  let run = await ask("run", { name }, signal);
  for (let tries = 0; run.is_pending && answered.has(name) && tries < 4; tries++) {
    run = await ask("run", { name }, signal);
  }
  if (run.is_pending) answered.delete(name);
  else answered.add(name);
  return run;
}

export function tell(message) {
  update(document.getElementById("trouble"), message, () => message && notice(message));
}

/** Calls `look` again after the milliseconds that it returns, unless that is null. */
export function poll(signal, look) {
  let timer;
  let isBusy = false;
  let isWanted = false;
  async function now() {
    clearTimeout(timer);
    if (signal.aborted) return;
    isWanted = isBusy;
    if (isBusy) return;
    isBusy = true;
    let pause = RETRY_MS;
    try {
      pause = await look();
      if (!signal.aborted) tell(null);
    } catch (error) {
      if (!signal.aborted) tell(error.message);
    }
    isBusy = false;
    if (isWanted) now();
    else if (pause != null) timer = setTimeout(() => document.hidden || now(), pause);
  }
  document.addEventListener("visibilitychange", () => document.hidden || now(), { signal });
  now();
  return now;
}

export const isActive = (run) => ["Created", "Running", "Restarting"].includes(run.state);

/** A run at rest on a cluster is left alone, or its helper pod would never end. */
export function pauseFor(runs) {
  if (runs.some((run) => run.is_pending)) return 100;
  if (runs.some((run) => run.notice || (isActive(run) && run.cluster))) return 2500;
  if (runs.some(isActive)) return 1000;
  return runs.some((run) => run.cluster) ? null : 4000;
}
