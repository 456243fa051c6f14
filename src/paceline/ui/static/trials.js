// The trials of a search: their ranking, and each hyperparameter against the searcher's metric.

import { remember } from "./address.js";
import { FLOOR, FRAME, across, axes, labelsBelow, onWidth, widthOf } from "./chart.js";
import { fill, h, svg, update } from "./dom.js";
import { count, exact, flat, value } from "./format.js";
import { COLOURS, compareAddress, empty, runLink, stateBadge, swatch, table } from "./parts.js";
import { extent, linear, logarithmic } from "./scales.js";

const DRAWN_AT_FIRST = 6;
const NO_TRIAL = "none";

export class Trials {
  element = h("div.stack");
  #ranking = h("section.card");
  #scatters = h("div.charts");
  #chosen;
  #refresh;

  constructor(query, refresh) {
    this.#chosen = query.has("draw") ? query.getAll("draw").slice(0, COLOURS) : null;
    this.#refresh = refresh;
  }

  /** Returns the trials whose curves are to be drawn: the best, until others are ticked. */
  show(search) {
    const trials = search.ranking.map((trial) => ({ ...trial, hparams: new Map(flat(trial.hparams)) }));
    const byName = new Map(trials.map((trial) => [trial.name, trial]));
    const drawn = this.#chosen?.filter((name) => byName.has(name)) ?? trials.slice(0, DRAWN_AT_FIRST).map((trial) => trial.name);
    const names = [...new Set(trials.flatMap((trial) => [...trial.hparams.keys()]))];
    if (!this.element.firstChild) this.element.append(this.#ranking, this.#scatters);
    update(this.#ranking, [search.ranking, drawn], () => this.#table(trials, names, drawn, search.metric));
    const scored = trials.filter((trial) => typeof trial.value === "number");
    update(this.#scatters, [scored.map((trial) => [trial.name, trial.value]), drawn], () =>
      scored.length > 1 && names.map((name) => scatter(name, search.metric, scored, drawn)),
    );
    return drawn.map((name) => byName.get(name));
  }

  #table(trials, names, drawn, metric) {
    const checkbox = ({ name }) => {
      const checked = drawn.includes(name);
      const onchange = ({ target }) => {
        const others = (this.#chosen ?? drawn).filter((each) => each !== name && each !== NO_TRIAL);
        this.#chosen = (target.checked ? [...others, name] : others).slice(-COLOURS);
        remember({ draw: this.#chosen.length ? this.#chosen : NO_TRIAL });
        this.#refresh();
      };
      return h("input", { type: "checkbox", checked, onchange, "aria-label": `Draw ${name}`, "data-key": name });
    };
    const columns = [
      ["", checkbox, "narrow"],
      ["Trial", ({ name, ref }) => [drawn.includes(name) ? swatch(drawn.indexOf(name)) : h("span.swatch"), runLink(ref)]],
      ["State", (trial) => h("span", { title: trial.cause }, stateBadge(trial))],
      ["Step", (trial) => count(trial.step), "number"],
      [metric, (trial) => h("strong", value(trial.value)), "number"],
      ...names.map((name) => [name, (trial) => exact(trial.hparams.get(name)), "number"]),
    ];
    const refs = drawn.map((name) => trials.find((trial) => trial.name === name).ref);
    const compare = drawn.length > 1 && h("a.button", { href: compareAddress(refs) }, `Compare ${drawn.length} trials`);
    return [
      h("div.toolbar", h("h2", "Trials", h("span.dim", "best first")), h("div.end", compare)),
      trials.length ? table(columns, trials) : empty("No trial has started", "The logs below say what the search is doing."),
    ];
  }
}

function scatter(name, metric, trials, drawn) {
  const plot = svg("svg", { height: FRAME.height, role: "img", "aria-label": `${metric} by ${name}` });
  const area = h("div.plot", plot);
  const key = h("p.remark");
  const given = trials.map((trial) => trial.hparams.get(name));
  const kinds = given.every((x) => typeof x === "number") ? null : [...new Set(given.map(exact))].sort();
  const places = kinds ? given.map((x) => kinds.indexOf(exact(x))) : given;
  const [low, high] = extent(places);
  onWidth(area, (width) => {
    const y = linear(extent(trials.map((trial) => trial.value)), [FLOOR, FRAME.top], { ticks: 4, pad: 0.08 });
    const kind = low > 0 && high / low > 30 ? logarithmic : linear;
    const x = kind(kinds ? [-0.5, high + 0.5] : [low, high], across(y, width), { ticks: width / 90, pad: 0.05 });
    if (kinds) x.ticks = [];
    // Names that do not fit are numbered and listed below, since cut ones may all look alike.
    const isCrowded = kinds?.some((text) => widthOf(text) + 6 > x(1) - x(0));
    const labels = kinds?.map((text, i) => [x(i), isCrowded ? `#${i + 1}` : text]) ?? [];
    fill(key, isCrowded && kinds.map((text, i) => h("span", h("strong", `#${i + 1} `), text)));
    const dot = (trial, i) =>
      svg(
        drawn.includes(trial.name) ? `circle.dot.c${drawn.indexOf(trial.name)}` : "circle.dot.other",
        { cx: x(places[i]), cy: y(trial.value), r: 5.5 },
        svg("title", `${trial.name}: ${value(trial.value)} with ${exact(given[i])}`),
      );
    fill(plot, axes(x, y, width), labelsBelow(labels, width), trials.map(dot).reverse());
  });
  return h("section.card.scatter", h("h2", metric, h("span.dim", `by ${name}`)), area, key);
}
