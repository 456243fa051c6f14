// Several runs or trials: their curves on top of each other, and what differs between them.

import { remember } from "./address.js";
import { askRun, pauseFor, poll } from "./api.js";
import { Curves } from "./curves.js";
import { h, update } from "./dom.js";
import { duration, exact, flat, percent, steps, value } from "./format.js";
import { COLOURS, empty, nameIn, notice, runLink, stateBadge, swatch, table } from "./parts.js";

export function showComparison(root, query, signal) {
  const refs = [...new Set(query.getAll("name"))].slice(0, COLOURS);
  root.append(h("h1", "Compare"));
  if (!refs.length) {
    root.append(h("section.card", empty("Nothing to compare", "Tick two or more runs in the list of runs.")));
    return "Compare";
  }
  const [notices, summary, curves] = [h("div.stack"), h("section.card"), new Curves(query, () => lookNow())];
  root.append(notices, summary, curves.element);

  /** A search has no curves of its own, so its best trial stands for it. */
  async function read(ref, i) {
    try {
      const run = await askRun(ref, signal);
      if (ref !== run.ref) {
        refs[i] = run.ref;
        remember({ name: refs });
      }
      return run.ranking?.length ? await askRun(run.ranking[0].ref, signal) : run;
    } catch (error) {
      return { is_brief: true, is_gone: error.isGone, notice: `${nameIn(ref)} is left out: ${error.message}` };
    }
  }

  const lookNow = poll(signal, async () => {
    const all = await Promise.all(refs.map(read));
    const runs = all.filter((run) => !run.is_brief);
    const reasons = all.filter((run) => run.is_brief).map((run) => run.notice ?? `${run.name} is waiting for its pods.`);
    update(notices, reasons, () => reasons.map(notice));
    const answers = await curves.load(runs, signal);
    const ranked = runs.map((run, i) => ({ ...run, metric: answers[i].metric, best: answers[i].best }));
    update(summary, ranked, () => runs.length > 0 && differences(ranked));
    return pauseFor(all.filter((run) => !run.is_gone));
  });
  return "Compare";
}

function differences(runs) {
  const settings = runs.map((run) => new Map([...flat(run.hparams), ["Arguments", run.args.join(" ") || undefined], ["Seed", run.seed ?? undefined]]));
  const names = [...new Set(settings.flatMap((each) => [...each.keys()]))];
  const differing = names.filter((name) => new Set(settings.map((each) => JSON.stringify(each.get(name)))).size > 1);
  const metrics = [...new Set(runs.map((run) => run.metric).filter(Boolean))];
  const best = (run, metric) => (run.metric === metric ? run.best : null);
  const columns = [
    ["Run", (run, i) => [swatch(i), runLink(run.ref)]],
    ["State", stateBadge],
    ["Step", steps, "number"],
    ...metrics.map((metric) => [`Best ${metric}`, (run) => h("strong", value(best(run, metric))), "number"]),
    ...differing.map((name) => [name, (_, i) => exact(settings[i].get(name)), "number"]),
    ["Size", (run) => run.size, "number"],
    ["Restarts", (run) => run.restarts, "number"],
    ["Goodput", (run) => percent(run.goodput), "number"],
    ["Time", (run) => duration(run.wall_seconds), "number"],
  ];
  return table(columns, runs);
}
