// The charts of one run or of several: one for each metric, all over the same steps.

import { remember } from "./address.js";
import { ask, isActive } from "./api.js";
import { Chart } from "./chart.js";
import { fill, h, update } from "./dom.js";
import { count } from "./format.js";
import { empty } from "./parts.js";
import { extent } from "./scales.js";

const PAGE = 24;
const MARKS = { failed: "restart", abandoned: "restart", preempted: "preempted", resized: "resized" };

export class Curves {
  #charts = new Map();
  #grid = h("div.charts");
  #note = h("span.dim");
  #reset = h("button", { onclick: () => this.#zoom(null) }, "Reset zoom");
  #filter = h("input", { type: "search", placeholder: "Filter metrics", "aria-label": "Filter metrics" });
  #log = h("input", { type: "checkbox" });
  #more = h("button", { hidden: true });
  #most;
  #span;
  #runs = [];
  #key;
  #refresh;

  constructor(query, refresh) {
    this.#refresh = refresh;
    const [first, last] = ["from", "to"].map((end) => parseInt(query.get(end)));
    this.#span = Number.isSafeInteger(last - first) && first < last ? { first, last } : null;
    this.#reset.hidden = !this.#span;
    this.#filter.value = query.get("metric") ?? "";
    this.#log.checked = query.has("log");
    this.#most = Math.max(Number(query.get("charts")) || 0, PAGE);
    this.#filter.oninput = () => this.#change({ metric: this.#filter.value });
    this.#log.onchange = () => this.#change({ log: this.#log.checked && 1 });
    this.#more.onclick = () => this.#change({ charts: (this.#most += 4 * PAGE) });
    const controls = h("div.end", this.#note, this.#reset, h("label", this.#log, "Log scale"), this.#filter);
    this.element = h("div.stack.tight", h("div.toolbar", h("h2", "Metrics"), controls), this.#grid, this.#more);
  }

  /** Each run has its name and ref, and its attempts if they are known. Returns the server's answers. */
  async load(runs, signal) {
    const answers = await Promise.all(runs.map(({ ref }) => ask("curves", { name: ref, ...this.#span }, signal)));
    this.#runs = runs.map((run, i) => ({ name: run.name, marks: marksOf(run), ...answers[i] }));
    const key = JSON.stringify([this.#runs, this.#span]);
    if (key !== this.#key) this.#draw();
    this.#key = key;
    return answers;
  }

  #change(values) {
    remember(values);
    this.#draw();
  }

  #zoom(span) {
    this.#span = span;
    this.#reset.hidden = !span;
    remember({ from: span?.first, to: span?.last });
    this.#refresh();
  }

  #draw() {
    const isAlone = this.#runs.length === 1;
    const metrics = new Map();
    this.#runs.forEach((run, colour) => {
      for (const curve of run.curves) {
        const key = `${curve.group} ${curve.name}${curve.fit ? ` ${curve.fit}` : ""}`;
        const own = isAlone ? { colour: curve.group === "training" ? 0 : 1 } : { colour, label: run.name };
        own.ranks = curve.group === "validation" && curve.name === run.metric;
        metrics.set(key, [...(metrics.get(key) ?? []), { ...curve, ...own }]);
      }
    });
    const marks = this.#runs
      .flatMap((run, colour) => run.marks.map((mark) => ({ ...mark, colour: isAlone ? null : colour })))
      .sort((a, b) => a.step - b.step);
    const all = [...metrics.values()].flat();
    const wanted = [...metrics].filter(([key]) => key.toLowerCase().includes(this.#filter.value.toLowerCase()));
    const shown = inTurns(wanted, this.#most);
    for (const [key, lines] of shown) {
      const { name, group, fit } = lines[0];
      const where = fit > 0 ? `${group}, fit ${fit + 1}` : group;
      if (!this.#charts.has(key)) this.#charts.set(key, new Chart(name, where, (span) => this.#zoom(span)));
      const ends = all.filter((line) => line.fit === fit).flatMap((line) => [line.first[0], line.steps.at(-1)]);
      const steps = this.#span ? [this.#span.first, this.#span.last] : extent([0, ...ends, ...marks.map((m) => m.step)]);
      this.#charts.get(key).show({ lines, marks, steps, isLog: this.#log.checked });
    }
    this.#more.hidden = wanted.length === shown.length;
    this.#more.textContent = `Show more charts (${count(wanted.length - shown.length)} left)`;
    const hasGaps = all.some((line) => line.not_finite.length);
    fill(this.#note, hasGaps && h("span.bad", "Red ticks mark NaN or infinity. "), shown.length > 0 && "Drag to zoom");
    update(this.#grid, [shown.map(([key]) => key), metrics.size], () =>
      shown.length ? shown.map(([key]) => this.#charts.get(key).element) : h("section.card", nothing(metrics.size)),
    );
  }
}

/** Groups take turns for the places, so none is crowded out. A loss and the ranking metric come first. */
function inTurns(charts, most) {
  const isMain = ([, lines]) => lines.some((line) => line.ranks || line.name === "loss");
  const groups = Map.groupBy(charts, ([, [{ group, fit }]]) => `${group} ${fit}`);
  const turns = [...groups.values()].flatMap((own) => own.toSorted((a, b) => isMain(b) - isMain(a)).map((chart, turn) => ({ chart, turn })));
  const kept = new Set(turns.sort((a, b) => a.turn - b.turn).slice(0, most).map(({ chart }) => chart));
  return charts.filter((chart) => kept.has(chart));
}

/** An attempt's end is marked if another follows it, or is about to. In a new launch, the user has resumed. */
function marksOf(run) {
  const marks = (run.attempts ?? []).map(({ step, outcome, cause, launch }, i) => {
    const next = run.attempts[i + 1] ?? (isActive(run) ? run : null);
    const label = next && (next.launch === launch ? MARKS[outcome] : "resumed");
    const detail = cause ? `${label}: ${cause.split("\n")[0]}` : `${label} at step ${count(step)}`;
    return step != null && label && { step, label, detail };
  });
  const { parent } = run;
  const fork = parent && { step: parent.step, label: "forked", detail: `forked from ${parent.run} at step ${count(parent.step)}` };
  return [fork, ...marks].filter(Boolean);
}

function nothing(metrics) {
  if (metrics) return empty("No metric fits", "Clear the filter.");
  return empty("No metrics", "They appear when a Trainer, a Loop or the Core API reports some. For any other script, read the logs.");
}
