// The list of runs.

import { ask, isActive, poll } from "./api.js";
import { h, update } from "./dom.js";
import { NONE, age, count, duration, moment, percent, steps } from "./format.js";
import { COLOURS, badge, compareAddress, empty, meter, notice, runLink, table } from "./parts.js";

const PAGE = 100;
const STATES = ["All", "Active", "Succeeded", "Failed", "Suspended"];
const chosen = new Set();

const isIn = (state, run) => state === "All" || (state === "Active" ? isActive(run) : run.state === state);
const place = (run) => run.cluster ?? "local";

export function showRuns(root, query, signal) {
  const view = { q: "", state: "All", sort: "-created", ...Object.fromEntries(query) };
  let answer;
  let limit = PAGE;
  const [notices, tabs, action, list] = [h("div.stack"), h("div.tabs"), h("div.end"), h("section.card")];
  const filter = h("input", {
    type: "search",
    value: view.q,
    placeholder: "Filter by name, place or cause",
    "aria-label": "Filter runs",
    oninput: () => change({ q: filter.value }),
  });
  root.append(h("h1", "Runs"), notices, h("div.toolbar", filter, tabs, action), list);

  function change(changes) {
    Object.assign(view, changes);
    limit = PAGE;
    history.replaceState(null, "", `#/runs?${new URLSearchParams(view)}`);
    draw();
  }

  function heading(title, key) {
    const arrow = { [key]: " ↑", [`-${key}`]: " ↓" }[view.sort] ?? "";
    const onclick = () => change({ sort: view.sort === `-${key}` ? key : `-${key}` });
    return h("button.plain", { onclick, "data-key": key }, title, arrow);
  }

  function checkbox({ name }) {
    const onchange = () => {
      if (!chosen.delete(name)) chosen.add(name);
      draw();
    };
    const label = `Compare ${name}`;
    return h("input", { type: "checkbox", checked: chosen.has(name), onchange, "aria-label": label, "data-key": label });
  }

  function rows(runs, more) {
    const columns = [
      ["", checkbox, "narrow"],
      [heading("Name", "name"), (run) => [runLink(run.name), reason(run)]],
      [heading("State", "state"), (run) => badge(run.state)],
      [heading("Progress", "step"), progress],
      ["Size", (run) => run.size],
      [heading("On", "cluster"), place],
      [heading("Restarts", "restarts"), (run) => run.restarts || NONE, "number"],
      [heading("Goodput", "goodput"), (run) => percent(run.goodput), "number"],
      [heading("Time", "wall_seconds"), (run) => duration(run.wall_seconds), "number"],
      [heading("Created", "created"), (run) => h("span.dim", { title: moment(run.created) }, age(run.created)), "number"],
    ];
    const onclick = () => {
      limit += 5 * PAGE;
      draw();
    };
    return [table(columns, runs), more > 0 && h("button.more", { onclick }, `Show more (${count(more)} left)`)];
  }

  function draw() {
    if (!answer) return;
    const words = view.q.toLowerCase().split(/\s+/);
    const fitting = answer.runs.filter((run) => {
      const text = `${run.name} ${run.state} ${place(run)} ${run.why}`.toLowerCase();
      return words.every((word) => text.includes(word));
    });
    const runs = fitting.filter((run) => isIn(view.state, run)).sort(order(view.sort));
    const counts = STATES.map((state) => fitting.filter((run) => isIn(state, run)).length);
    update(notices, answer.notices.slice(0, 5), (texts) => texts.map(notice));
    update(tabs, [counts, view.state], () =>
      STATES.map((state, i) => {
        const own = { "aria-pressed": String(state === view.state), "data-key": state };
        return h("button", own, { onclick: () => change({ state }) }, state, h("span.dim", count(counts[i])));
      }),
    );
    update(action, [...chosen], compareButton);
    const shown = runs.slice(0, limit);
    const minute = Math.floor(Date.now() / 60000);
    update(list, [shown, runs.length, view.sort, answer.is_waiting, answer.runs.length, minute], () =>
      runs.length ? rows(shown, runs.length - limit) : nothing(answer),
    );
  }

  poll(signal, async () => {
    answer = await ask("runs", {}, signal);
    document.getElementById("store").textContent = answer.store;
    for (const name of chosen) if (!answer.runs.some((run) => run.name === name)) chosen.delete(name);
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
  return empty("No runs yet", "Start one with `paceline run train.py`, or look at another store with `--store`.");
}
