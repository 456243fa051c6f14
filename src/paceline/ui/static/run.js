// One run, one trial or one search.

import { askRun, pauseFor, poll } from "./api.js";
import { Curves } from "./curves.js";
import { h, update } from "./dom.js";
import * as facts from "./facts.js";
import { Logs } from "./logs.js";
import { Trials } from "./trials.js";

export function showRun(root, query, signal) {
  const name = query.get("name") ?? "";
  const [title, tiles, trouble] = [h("div.title", h("h1", name)), h("div.tiles"), h("div.stack")];
  const [cards, setup] = [h("div.cards"), h("div.cards")];
  const refresh = () => lookNow();
  const [trials, curves, logs] = [new Trials(refresh), new Curves(refresh), new Logs(refresh)];
  const stored = h("div.stack", { hidden: true }, trials.element, curves.element, cards, logs.element, setup);
  root.append(title, tiles, trouble, stored);

  const lookNow = poll(signal, async () => {
    const run = await askRun(name, signal);
    update(title, [run.name, run.state, run.size, run.cluster], () => facts.heading(run));
    update(tiles, run, facts.tiles);
    update(trouble, [run.state, run.cause, run.problems, run.notice, run.is_brief], () => facts.trouble(run));
    if (!run.is_brief) {
      stored.hidden = false;
      update(cards, [run.state, run.attempts, run.ranks, run.pods, run.checkpoints], () => [
        !run.trials && facts.attempts(run),
        facts.ranks(run),
        facts.checkpoints(run),
        facts.pods(run),
      ]);
      update(setup, [run.hparams, run.args, run.data, run.path], () => facts.setup(run));
      const drawn = run.ranking ? trials.show(run) : [run];
      await Promise.all([curves.load(drawn, signal), logs.load(run.name, signal)]);
    }
    return pauseFor([run]);
  });
  return name;
}
