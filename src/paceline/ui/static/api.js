// Asks the server, once or for as long as a view is shown.

import { update } from "./dom.js";
import { notice } from "./parts.js";
import { isIdle, untilReleased } from "./user.js";

const token = new URLSearchParams(location.search).get("token");
const RETRY_MS = 3000;
const WHILE_USED_MS = 10_000;

export async function ask(topic, query, signal) {
  const url = `/api/${topic}?${new URLSearchParams({ ...query, ...(isIdle() && { idle: 1 }) })}`;
  for (;;) {
    const response = await fetch(url, { signal, headers: { Authorization: `Bearer ${token}` } }).catch(() => {
      throw new Error("The dashboard's server does not answer. Start it again with `paceline ui`.");
    });
    const isJson = response.headers.get("Content-Type") === "application/json";
    const answer = isJson ? await response.json() : { error: await response.text() };
    await untilReleased();
    signal.throwIfAborted();
    if (!response.ok) throw Object.assign(new Error(answer.error), { isGone: response.status === 404 });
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

/** Calls `look` again after the milliseconds that it returns or, for null, only while the page is in use. */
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
      if (error.isGone) pause = null;
    }
    isBusy = false;
    if (isWanted) now();
    else wait(pause);
  }
  function wait(pause) {
    const goOn = () => (pause == null && isIdle() ? wait(null) : now());
    timer = setTimeout(() => signal.aborted || document.hidden || goOn(), pause ?? WHILE_USED_MS);
  }
  document.addEventListener("visibilitychange", () => document.hidden || now(), { signal });
  now();
  return now;
}

export const isActive = (run) => ["Created", "Running", "Restarting"].includes(run.state);

/** A run at rest on a cluster is left alone while the page is, or its helper pod would never end. */
export function pauseFor(runs) {
  if (runs.some((run) => run.is_pending)) return 100;
  if (runs.some((run) => run.notice || (isActive(run) && run.cluster))) return 2500;
  if (runs.some(isActive)) return 1000;
  return runs.some((run) => run.cluster) ? null : 4000;
}
