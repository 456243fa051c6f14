// Several runs or trials: their curves on top of each other, and what differs between them.

import { askRun, pauseFor, poll } from "./api.js";
import { Curves } from "./curves.js";
import { h, update } from "./dom.js";
import { duration, flat, percent, steps, value } from "./format.js";
import { COLOURS, badge, empty, notice, runLink, swatch, table } from "./parts.js";

export function showComparison(root, query, signal) {
  const names = [...new Set(query.getAll("name"))].slice(0, COLOURS);
  root.append(h("h1", "Compare"));
  if (!names.length) {
    root.append(h("section.card", empty("Nothing to compare", "Tick two or more runs in the list of runs.")));
    return "Compare";
  }
  const [notices, summary, curves] = [h("div.stack"), h("section.card"), new Curves(() => lookNow())];
  root.append(notices, summary, curves.element);

  /** A search has no curves of its own, so its best trial stands for it. */
  async function read(name) {
    try {
      const run = await askRun(name, signal);
      return run.ranking?.length ? await read(run.ranking[0].name) : run;
    } catch (error) {
      return { name, is_brief: true, notice: `${name} is left out: ${error.message}` };
    }
  }

  const lookNow = poll(signal, async () => {
    const all = await Promise.all(names.map(read));
    const runs = all.filter((run) => !run.is_brief);
    const reasons = all.filter((run) => run.is_brief).map((run) => run.notice ?? `${run.name} is waiting for its pods.`);
    update(notices, reasons, () => reasons.map(notice));
    update(summary, runs, () => runs.length > 0 && differences(runs));
    await curves.load(runs, signal);
    return pauseFor(all);
  });
  return "Compare";
}

function differences(runs) {
  const settings = runs.map((run) => new Map([...flat(run.hparams), ["Arguments", run.args.join(" ") || null], ["Seed", run.seed]]));
  const names = [...new Set(settings.flatMap((each) => [...each.keys()]))];
  const differing = names.filter((name) => new Set(settings.map((each) => JSON.stringify(each.get(name)))).size > 1);
  const metrics = [...new Set(runs.map((run) => run.metric).filter(Boolean))];
  const best = (run, metric) => run.checkpoints.find((each) => each.best)?.validation?.[metric];
  const columns = [
    ["Run", (run, i) => [swatch(i), runLink(run.name)]],
    ["State", (run) => badge(run.state)],
    ["Step", steps, "number"],
    ...metrics.map((metric) => [`Best ${metric}`, (run) => h("strong", value(best(run, metric))), "number"]),
    ...differing.map((name) => [name, (_, i) => value(settings[i].get(name)), "number"]),
    ["Size", (run) => run.size, "number"],
    ["Restarts", (run) => run.restarts, "number"],
    ["Goodput", (run) => percent(run.goodput), "number"],
    ["Time", (run) => duration(run.wall_seconds), "number"],
  ];
  return table(columns, runs);
}
