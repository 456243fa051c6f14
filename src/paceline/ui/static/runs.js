// The list of runs.

import { remember } from "./address.js";
import { ask, isActive, poll } from "./api.js";
import { h, update } from "./dom.js";
import { NONE, age, count, duration, moment, percent, steps } from "./format.js";
import { COLOURS, compareAddress, empty, meter, nameIn, notice, runLink, stateBadge, table } from "./parts.js";

const PAGE = 100;
const STATES = ["All", "Active", "Succeeded", "Failed", "Suspended"];

const isIn = (state, run) => state === "All" || (state === "Active" ? isActive(run) : run.state === state);
const place = (run) => run.cluster ?? "local";

export function showRuns(root, query, signal) {
  const view = {
    q: query.get("q") ?? "",
    state: STATES.find((state) => state === query.get("state")) ?? "All",
    sort: query.get("sort") ?? "-created",
    rows: Math.max(Number(query.get("rows")) || 0, PAGE),
    tick: [...new Set(query.getAll("tick"))],
  };
  let answer;
  const [notices, tabs, action, list] = [h("div.stack"), h("div.tabs"), h("div.end.ticked"), h("section.card")];
  const filter = h("input", {
    type: "search",
    value: view.q,
    placeholder: "Filter by name, place or cause",
    "aria-label": "Filter runs",
    oninput: () => change({ q: filter.value, rows: PAGE }),
  });
  root.append(h("h1", "Runs"), notices, h("div.toolbar", filter, tabs, action), list);

  function change(changes) {
    Object.assign(view, changes);
    remember(changes);
    draw();
  }

  function heading(title, key) {
    const arrow = { [key]: " ↑", [`-${key}`]: " ↓" }[view.sort] ?? "";
    const onclick = () => change({ sort: view.sort === `-${key}` ? key : `-${key}` });
    return h("button.plain", { onclick, "data-key": key }, title, arrow);
  }

  const toggle = (ref) => change({ tick: view.tick.includes(ref) ? view.tick.filter((each) => each !== ref) : [...view.tick, ref] });

  function checkbox({ name, ref }) {
    const label = `Compare ${name}`;
    const checked = view.tick.includes(ref);
    return h("input", { type: "checkbox", checked, onchange: () => toggle(ref), "aria-label": label, "data-key": label });
  }

  /** Every tick is listed here, since a filter may hide its row. */
  function ticked(refs) {
    const chip = (ref) => h("button.chip", { onclick: () => toggle(ref), "aria-label": `Untick ${nameIn(ref)}` }, nameIn(ref), " ×");
    return [h("div.chips", refs.map(chip)), refs.length > 1 && h("button", { onclick: () => change({ tick: [] }) }, "Clear"), compareButton(refs)];
  }

  function rows(runs, more) {
    const columns = [
      ["", checkbox, "narrow"],
      [heading("Name", "name"), (run) => [runLink(run.ref), reason(run)]],
      [heading("State", "state"), stateBadge],
      [heading("Progress", "step"), progress],
      ["Size", (run) => run.size],
      [heading("On", "cluster"), place],
      [heading("Restarts", "restarts"), (run) => run.restarts || NONE, "number"],
      [heading("Goodput", "goodput"), (run) => percent(run.goodput), "number"],
      [heading("Time", "wall_seconds"), (run) => duration(run.wall_seconds), "number"],
      [heading("Created", "created"), (run) => h("span.dim", { title: moment(run.created) }, age(run.created)), "number"],
    ];
    const onclick = () => change({ rows: view.rows + 5 * PAGE });
    return [table(columns, runs), more > 0 && h("button.more", { onclick }, `Show more (${count(more)} left)`)];
  }

  function draw() {
    if (!answer) return;
    const words = view.q.toLowerCase().split(/\s+/);
    const fitting = answer.runs.filter((run) => {
      const text = `${run.name} ${run.state_text} ${place(run)} ${run.why}`.toLowerCase();
      return words.every((word) => text.includes(word));
    });
    const runs = fitting.filter((run) => isIn(view.state, run)).sort(order(view.sort));
    const counts = STATES.map((state) => fitting.filter((run) => isIn(state, run)).length);
    update(notices, answer.notices.slice(0, 5), (texts) => texts.map(notice));
    update(tabs, [counts, view.state], () =>
      STATES.map((state, i) => {
        const own = { "aria-pressed": String(state === view.state), "data-key": state };
        return h("button", own, { onclick: () => change({ state, rows: PAGE }) }, state, h("span.dim", count(counts[i])));
      }),
    );
    update(action, view.tick, ticked);
    const shown = runs.slice(0, view.rows);
    const minute = Math.floor(Date.now() / 60000);
    update(list, [shown, runs.length, view.sort, view.tick, answer.is_waiting, answer.runs.length, minute], () =>
      runs.length ? rows(shown, runs.length - view.rows) : nothing(answer),
    );
  }

  poll(signal, async () => {
    answer = await ask("runs", {}, signal);
    document.getElementById("store").textContent = answer.store;
    const tick = view.tick.filter((ref) => answer.runs.some((run) => run.ref === ref));
    const isWhole = !answer.is_waiting && !answer.notices.length;
    if (isWhole && tick.length < view.tick.length) change({ tick });
    draw();
    return answer.is_waiting ? 300 : 2000;
  });
  return "Runs";
}

function order(sort) {
  const [key, sign] = sort.startsWith("-") ? [sort.slice(1), -1] : [sort, 1];
  const { compare } = new Intl.Collator("en", { numeric: true });
  return ({ [key]: a }, { [key]: b }) =>
    sign * (typeof (a ?? b) === "string" ? compare(a ?? "", b ?? "") : (a ?? -1) - (b ?? -1));
}

function reason(run) {
  const matters = run.why && (run.state === "Failed" || (isActive(run) && run.state !== "Running"));
  return matters ? h("div.why", { title: run.why }, run.why) : null;
}

const progress = (run) => h("span.progress", meter(run.total_steps && run.step / run.total_steps), steps(run));

function compareButton(names) {
  if (names.length < 2) return h("span.dim", "Tick runs to compare them");
  if (names.length > COLOURS) return h("span.dim", `Tick at most ${COLOURS} runs`);
  return h("a.button", { href: compareAddress(names) }, `Compare ${names.length} runs`);
}

function nothing(answer) {
  if (answer.is_waiting) return empty("Reading the store", `${answer.store} has not answered yet.`);
  if (answer.runs.length) return empty("No run fits", "Clear the filter, or choose another state.");
  if (answer.notices.length) return empty("No run can be read", "The notice above says why.");
  return empty("No runs yet", "Start one with `paceline run train.py`, or look at another store with `--store`.");
}
