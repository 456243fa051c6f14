// One run, one trial or one search.

import { addressOf, remember } from "./address.js";
import { askRun, pauseFor, poll } from "./api.js";
import { Curves } from "./curves.js";
import { h, update } from "./dom.js";
import * as facts from "./facts.js";
import { Logs } from "./logs.js";
import { nameIn } from "./parts.js";
import * as performance from "./performance.js";
import { Trials } from "./trials.js";

export function showRun(root, query, signal) {
  let ref = query.get("name") ?? "";
  const name = nameIn(ref);
  const [title, tiles, trouble] = [h("div.title", h("h1", name)), h("div.tiles"), h("div.stack")];
  const [cards, setup] = [h("div.cards"), h("div.cards")];
  const [slow, measured] = [h("div.stack"), h("div.cards")];
  const refresh = () => lookNow();
  const [trials, curves, logs] = [Trials, Curves, Logs].map((Part) => new Part(query, refresh));
  const stored = h("div.stack", { hidden: true }, slow, trials.element, curves.element, measured, cards, logs.element, setup);
  root.append(title, tiles, trouble, stored);

  /** Nothing of a removed run stays on its page. */
  function showAsGone(error) {
    if (error.isGone) {
      tiles.hidden = stored.hidden = true;
      update(title, null, () => h("h1", name));
      const other = h("a.name", { href: addressOf("#/run", { name }) }, `Look for a run that is named ${name} now`);
      update(trouble, null, () => ref !== name && h("p", other));
    }
    throw error;
  }

  const lookNow = poll(signal, async () => {
    const run = await askRun(ref, signal).catch(showAsGone);
    if (ref !== run.ref) remember({ name: (ref = run.ref) });
    tiles.hidden = false;
    update(title, [run.ref, run.state_text, run.size, run.cluster, run.search, run.parent], () => facts.heading(run));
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
      update(slow, run.performance?.bottlenecks, () => performance.bottlenecks(run));
      update(measured, run.performance, () => [performance.pace(run), performance.resources(run)]);
      update(setup, [run.hparams, run.args, run.data, run.path], () => facts.setup(run));
      const drawn = run.ranking ? trials.show(run) : [run];
      await Promise.all([curves.load(drawn, signal), logs.load(ref, signal)]);
      if (logs.isSearching) return 0;
    }
    return pauseFor([run]);
  });
  return name;
}
