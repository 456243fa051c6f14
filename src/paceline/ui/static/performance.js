// A run's pace, waits and resources, and what holds it back.

import { h } from "./dom.js";
import { NONE, bytes, count, duration, moment, percent } from "./format.js";
import { card, meter, notice, table, terms } from "./parts.js";

const MOST_ROWS = 200;
const WAITS = { data: "Waiting for data", ranks: "Waiting for other ranks", saves: "Waiting for saves" };

const rate = (x, unit) => x && `${x >= 100 ? count(Math.round(x)) : Number(x.toPrecision(3))} ${unit}/s`;
const used = (size, limit) => (size == null ? NONE : `${bytes(size)}${limit ? ` of ${bytes(limit)}` : ""}`);
const headed = (title, { is_live, attempt }) => [title, h("span.dim", is_live ? "now" : `over attempt ${attempt}`)];

export function bottlenecks({ performance }) {
  return (performance?.bottlenecks ?? []).map(({ kind, message }) => notice(`Slow ${kind}: ${message}`));
}

export function pace({ performance }) {
  if (!performance?.steps_per_second) return null;
  const { rows_per_second: rows, steps_per_second: steps, seconds_left: left, waits } = performance;
  const share = (x) => (x == null ? null : h("span.progress", meter(x), percent(x)));
  return card(
    headed("Pace", performance),
    terms([
      ["Throughput", [rate(rows, "rows"), rate(steps, "steps")].filter(Boolean).join(", ")],
      ["Time left", left == null ? null : `${duration(left)}, until ${moment(Date.now() / 1000 + left)}`],
      ...Object.entries(WAITS).map(([key, label]) => [label, share(waits[key])]),
    ]),
  );
}

export function resources({ performance }) {
  if (!performance?.nodes.length) return null;
  const nodes = performance.nodes.slice(0, MOST_ROWS);
  const peak = performance.is_live ? "" : "peak ";
  const columns = [
    ["Pod", (node) => node.pod],
    ["CPU cores", ({ resources: own }) => `${own.cpu_cores.toFixed(1)} of ${own.cpu_limit}`, "number"],
    [peak ? "Peak memory" : "Memory", ({ resources: own }) => used(own.memory_bytes, own.memory_limit), "number"],
  ];
  const ofGpu = (gpu) => h("div.dim", `GPU ${gpu.device}: ${percent(gpu.utilization)} busy, ${peak}${used(gpu.memory_bytes, gpu.memory_limit)}`);
  const gpus = ({ resources: own }) => own.gpus.length > 0 && own.gpus.map(ofGpu);
  return card(headed("Resources", performance), table(columns, nodes, gpus));
}
