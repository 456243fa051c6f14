// The trials of a search: their ranking, and each hyperparameter against the searcher's metric.

import { FRAME, axes, onWidth } from "./chart.js";
import { fill, h, svg, update } from "./dom.js";
import { count, flat, value } from "./format.js";
import { COLOURS, badge, compareAddress, empty, runLink, swatch, table } from "./parts.js";
import { extent, linear, logarithmic } from "./scales.js";

const DRAWN_AT_FIRST = 6;

export class Trials {
  element = h("div.stack");
  #ranking = h("section.card");
  #scatters = h("div.charts");
  #chosen = null;
  #refresh;

  constructor(refresh) {
    this.#refresh = refresh;
  }

  /** Returns the trials whose curves are to be drawn: the best, until others are ticked. */
  show(search) {
    const trials = search.ranking.map((trial) => ({ ...trial, hparams: new Map(flat(trial.hparams)) }));
    const drawn = this.#chosen ?? trials.slice(0, DRAWN_AT_FIRST).map((trial) => trial.name);
    const names = [...new Set(trials.flatMap((trial) => [...trial.hparams.keys()]))];
    if (!this.element.firstChild) this.element.append(this.#ranking, this.#scatters);
    update(this.#ranking, [search.ranking, drawn], () => this.#table(trials, names, drawn, search.metric));
    const scored = trials.filter((trial) => typeof trial.value === "number");
    update(this.#scatters, [scored.map((trial) => [trial.name, trial.value]), drawn], () =>
      scored.length > 1 && names.map((name) => scatter(name, search.metric, scored, drawn)),
    );
    return drawn.map((name) => ({ name }));
  }

  #table(trials, names, drawn, metric) {
    const checkbox = ({ name }) => {
      const checked = drawn.includes(name);
      const onchange = ({ target }) => {
        const others = (this.#chosen ?? drawn).filter((each) => each !== name);
        this.#chosen = (target.checked ? [...others, name] : others).slice(-COLOURS);
        this.#refresh();
      };
      return h("input", { type: "checkbox", checked, onchange, "aria-label": `Draw ${name}`, "data-key": name });
    };
    const columns = [
      ["", checkbox, "narrow"],
      ["Trial", ({ name }) => [drawn.includes(name) ? swatch(drawn.indexOf(name)) : h("span.swatch"), runLink(name)]],
      ["State", state],
      ["Step", (trial) => count(trial.step), "number"],
      [metric, (trial) => h("strong", value(trial.value)), "number"],
      ...names.map((name) => [name, (trial) => value(trial.hparams.get(name)), "number"]),
    ];
    const compare = drawn.length > 1 && h("a.button", { href: compareAddress(drawn) }, `Compare ${drawn.length} trials`);
    return [
      h("div.toolbar", h("h2", "Trials", h("span.dim", "best first")), h("div.end", compare)),
      trials.length ? table(columns, trials) : empty("No trial has started", "The logs below say what the search is doing."),
    ];
  }
}

function state(trial) {
  if (trial.is_rejected) return badge("Suspended", "Rejected");
  if (trial.stopped_at_rung) return badge("Suspended", `Stopped at rung ${trial.stopped_at_rung}`);
  return h("span", { title: trial.cause }, badge(trial.state));
}

function scatter(name, metric, trials, drawn) {
  const plot = svg("svg", { height: FRAME.height, role: "img", "aria-label": `${metric} by ${name}` });
  const area = h("div.plot", plot);
  const given = trials.map((trial) => trial.hparams.get(name));
  const kinds = given.every((x) => typeof x === "number") ? null : [...new Set(given.map(value))].sort();
  const places = kinds ? given.map((x) => kinds.indexOf(value(x))) : given;
  const [low, high] = extent(places);
  onWidth(area, (width) => {
    const across = [FRAME.left, width - FRAME.right];
    const kind = low > 0 && high / low > 30 ? logarithmic : linear;
    const x = kind(kinds ? [-0.5, high + 0.5] : [low, high], across, { ticks: width / 90, pad: 0.05 });
    const down = [FRAME.height - FRAME.bottom, FRAME.top];
    const y = linear(extent(trials.map((trial) => trial.value)), down, { ticks: 4, pad: 0.08 });
    if (kinds) x.ticks = [];
    const label = (text, i) => svg("text.tick", { x: x(i), y: down[0] + 17, "text-anchor": "middle" }, text.slice(0, 16));
    const dot = (trial, i) =>
      svg(
        drawn.includes(trial.name) ? `circle.dot.c${drawn.indexOf(trial.name)}` : "circle.dot.other",
        { cx: x(places[i]), cy: y(trial.value), r: 5.5 },
        svg("title", `${trial.name}: ${value(trial.value)} with ${value(given[i])}`),
      );
    fill(plot, axes(x, y, width), kinds?.map(label), trials.map(dot).reverse());
  });
  return h("section.card.scatter", h("h2", metric, h("span.dim", `by ${name}`)), area);
}
