// One chart. A line is a bucket's mean, and the band around it reaches to the bucket's extremes.

import { fill, h, svg } from "./dom.js";
import { ofSteps, value } from "./format.js";
import { swatch } from "./parts.js";
import { extent, linear, logarithmic, tickLabel } from "./scales.js";

export const FRAME = { height: 216, left: 52, right: 16, top: 20, bottom: 26 };
export const FLOOR = FRAME.height - FRAME.bottom;
const FEW_POINTS = 40;

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `11px ${getComputedStyle(document.body).fontFamily}`;
export const widthOf = (text) => ruler.measureText(text).width;

/** The pixels across that are left for the plot beside the labels of the y axis. */
export const across = (y, width) => [Math.max(FRAME.left, ...y.ticks.map((tick) => widthOf(tickLabel(tick)) + 16)), width - FRAME.right];

export function axes(x, y, width) {
  const [left, right] = across(y, width);
  return [
    y.ticks.map((tick) => [
      svg("line.grid", { x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text.tick.y", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, tickLabel(tick)),
    ]),
    labelsBelow(x.ticks.map((tick) => [x(tick), tickLabel(tick)]), width),
  ];
}

/** Each is [pixel, text]. One that would be clipped, or touch the one before, is left out. */
export function labelsBelow(labels, width) {
  let taken = 0;
  return labels.map(([at, text]) => {
    const half = widthOf(text) / 2 + 2;
    if (at - half < taken || at + half > width) return null;
    taken = at + half;
    return svg("text.tick.x", { x: at, y: FLOOR + 17, "text-anchor": "middle" }, text);
  });
}

/** Calls `draw` with the width that the element has, now and whenever it changes. */
export function onWidth(element, draw) {
  let width = 0;
  new ResizeObserver(([entry]) => {
    if (entry.contentRect.width && entry.contentRect.width !== width) draw((width = entry.contentRect.width));
  }).observe(element);
}

export class Chart {
  #plot = svg("svg", { height: FRAME.height, role: "img" });
  #cursor = svg("g");
  #tip = h("div.tip", { hidden: true });
  #last = h("span.last");
  #steps = h("span.dim.of-steps");
  #remark = h("p.remark");
  #width = 0;
  #data;
  #x;
  #y;
  #isDrawn;
  #dragStart = null;
  #pointer = null;

  constructor(name, group, onZoom) {
    const area = h("div.plot", this.#plot, this.#tip);
    this.element = h("section.card.chart", h("h2", name, h("span.dim", group), h("span.latest", this.#last, this.#steps)), area, this.#remark);
    this.#plot.setAttribute("aria-label", `${group} ${name} by step`);
    onWidth(area, (width) => {
      this.#width = width;
      this.#draw();
    });
    const at = (event) => event.clientX - area.getBoundingClientRect().left;
    area.onpointermove = (event) => this.#point(at(event));
    area.onpointerleave = () => this.#point((this.#dragStart = null));
    area.onpointerdown = (event) => (this.#dragStart = at(event));
    area.ondblclick = () => onZoom(null);
    area.onpointerup = (event) => {
      const [from, to] = extent([this.#dragStart ?? at(event), at(event)]);
      this.#dragStart = null;
      if (to - from > 8) onZoom({ first: Math.floor(this.#x.invert(from)), last: Math.ceil(this.#x.invert(to)) });
    };
  }

  /** `lines` are curves with a label and a colour, `marks` the restarts, and `steps` the x range. */
  show(data) {
    this.#data = data;
    const report = data.lines.length === 1 && data.lines[0].report;
    this.#last.textContent = report ? value(report.value) : "";
    this.#steps.textContent = report ? ofSteps(report.first, report.step) : "";
    this.#draw();
  }

  #draw() {
    if (!this.#width || !this.#data) return;
    const { lines, marks, steps, isLog } = this.#data;
    const values = lines.flatMap((line) => [...line.low, ...line.mean, ...line.high]).filter((v) => v != null);
    const positive = values.filter((v) => v > 0);
    const [kind, shown] = isLog && positive.length ? [logarithmic, positive] : [linear, values];
    this.#isDrawn = (mean) => mean != null && (kind === linear || mean > 0);
    const remark = positive.length ? "The log scale leaves out values of 0 or less." : "No value is above 0, so this scale is linear.";
    this.#remark.textContent = isLog && positive.length < values.length ? remark : "";
    const y = (this.#y = kind(extent(shown), [FLOOR, FRAME.top], { ticks: 4, pad: 0.05 }));
    const x = (this.#x = linear(steps, across(y, this.#width), { ticks: this.#width / 90, whole: true }));
    const inside = marks.filter(({ step }) => step >= steps[0] && step <= steps[1]);
    fill(
      this.#plot,
      axes(x, y, this.#width),
      lines.map((line) => curve(line, x, y, this.#isDrawn)).reverse(),
      markers(inside, x, this.#width),
      this.#cursor,
    );
    this.#point(this.#pointer);
  }

  #point(pixel) {
    this.#pointer = pixel;
    const lines = this.#data?.lines.filter((line) => line.steps.length) ?? [];
    this.#tip.hidden = pixel == null || !lines.length || !this.#x;
    if (this.#tip.hidden) return void fill(this.#cursor);
    const [x, y] = [this.#x, this.#y];
    const distance = (step) => Math.abs(x(step) - pixel);
    const nearest = lines.map((line) => {
      const i = line.steps.reduce((best, step, j) => (distance(step) < distance(line.steps[best]) ? j : best), 0);
      return { line, i };
    });
    const [from, to] = extent([this.#dragStart ?? pixel, pixel]);
    fill(
      this.#cursor,
      svg("rect.cursor", { x: from, width: Math.max(to - from, 1), y: FRAME.top, height: FLOOR - FRAME.top }),
      nearest.map(({ line, i }) =>
        this.#isDrawn(line.mean[i]) && svg(`circle.dot.c${line.colour}`, { cx: x(line.steps[i]), cy: y(line.mean[i]), r: 4 }),
      ),
    );
    const near = this.#data.marks.filter((mark) => distance(mark.step) < 6);
    fill(this.#tip, nearest.map(reading), near.slice(0, 3).map((mark) => h("div.why", mark.detail)));
    const isLeft = pixel < this.#width / 2;
    Object.assign(this.#tip.style, { left: isLeft ? "" : `${FRAME.left}px`, right: isLeft ? "8px" : "" });
  }
}

function reading({ line, i }) {
  const isBucket = line.first[i] < line.steps[i];
  const where = ofSteps(line.first[i], line.steps[i]);
  const range = isBucket && line.mean[i] != null ? `, from ${value(line.low[i])} to ${value(line.high[i])}` : "";
  const mean = line.mean[i] == null ? "not finite" : value(line.mean[i]);
  return h("div", swatch(line.colour), line.label, h("strong", mean), h("span.dim", where, range));
}

function curve(line, x, y, isDrawn) {
  const stretches = [[]]; // a bucket whose mean has no place on the scale leaves a gap
  line.mean.forEach((mean, i) => (isDrawn(mean) ? stretches.at(-1).push(i) : stretches.push([])));
  const middle = (i) => x((line.first[i] + line.steps[i]) / 2);
  const through = (values, indexes) => indexes.map((i) => `${middle(i).toFixed(1)},${y(values[i]).toFixed(1)}`);
  const drawn = stretches.filter((each) => each.length);
  const band = drawn.map((each) => `M${through(line.high, each)} ${through(line.low, each).reverse()}Z`);
  const dotted = drawn.filter((each) => each.length === 1 || line.steps.length <= FEW_POINTS).flat();
  return svg(
    `g.c${line.colour}`,
    line.points > line.steps.length && svg("path.band", { d: band.join("") }),
    svg("path.line", { d: drawn.map((each) => `M${through(line.mean, each)}`).join("") }),
    dotted.map((i) => svg("circle.dot", { cx: middle(i), cy: y(line.mean[i]), r: 3 })),
    line.not_finite.length > 0 &&
      svg("path.not-finite", { d: line.not_finite.map((step) => `M${x(step)},${FLOOR}v-7`).join("") }),
  );
}

/** A label that would touch the one before goes into a second row, inside the plot. */
function markers(marks, x, width) {
  const taken = [-Infinity, -Infinity];
  return marks.map((mark) => {
    const [at, half] = [x(mark.step), widthOf(mark.label) * 0.6]; // it is bold
    const middle = Math.min(at, width - half);
    const row = taken.findIndex((end) => middle - half > end);
    if (row >= 0) taken[row] = middle + half;
    return svg(
      mark.colour == null ? "g.mark" : `g.mark.c${mark.colour}`,
      svg("line", { x1: at, x2: at, y1: FRAME.top - 4, y2: FLOOR }),
      row >= 0 && svg("text", { x: middle, y: FRAME.top - 9 + 14 * row, "text-anchor": "middle" }, mark.label),
    );
  });
}
