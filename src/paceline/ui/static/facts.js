// The cards that tell of one run.

import { isActive } from "./api.js";
import { h } from "./dom.js";
import { bytes, count, counted, duration, exact, flat, moment, percent, value } from "./format.js";
import { badge, card, empty, meter, notice, pairs, prose, relative, runLink, stateBadge, table, tag, terms } from "./parts.js";

const MOST_ROWS = 200;
const OUTCOMES = { succeeded: "Succeeded", failed: "Failed", abandoned: "Failed" };
const sentence = (word) => word[0].toUpperCase() + word.slice(1);

export function heading(run) {
  const where = [run.size, run.cluster ?? "local", moment(run.created)].join("  ·  ");
  const { parent } = run;
  return [
    h("h1", run.name),
    stateBadge(run),
    run.search && h("span.dim", "trial of ", runLink(relative(run, run.search))),
    parent && h("span.dim.parent", "Forked from ", parent.ref ? runLink(parent.ref) : parent.run, ` at step ${count(parent.step)}`),
    h("span.dim.end", where),
  ];
}

export function tiles(run) {
  const tile = (label, figure, ...below) => h("div.card.tile", h("span.dim", label), h("strong", figure), below);
  const total = run.total_steps ? h("small", ` / ${count(run.total_steps)}`) : null;
  const kept = run.goodput == null ? "no training time is recorded" : `${duration(run.train_seconds)} on steps that were kept`;
  const best = run.ranking?.[0];
  return [
    tile(run.trials ? "Trials ended" : "Step", [count(run.step), total], meter(run.total_steps && run.step / run.total_steps)),
    best
      ? tile(`Best ${best.metric}`, value(best.value), h("span.dim", runLink(best.ref)))
      : tile("Goodput", percent(run.goodput), h("span.dim", kept)),
    tile("Restarts", count(run.restarts), h("span.dim", counted(run.preemptions, "preemption"))),
    tile("Time", duration(run.wall_seconds), timeline(run)),
  ];
}

function timeline(run) {
  const lastOpen = isActive(run) ? Date.now() / 1000 : 0;
  const piece = (attempt) => {
    const seconds = Math.max((attempt.ended ?? lastOpen) - attempt.started, 0.01);
    const title = `Attempt ${attempt.number}: ${attempt.outcome ?? "open"}, ${duration(seconds)}`;
    return h("span", { title, "data-state": stateOf(attempt, run), style: { flexGrow: seconds * 100 } });
  };
  return h("span.timeline", (run.attempts ?? []).slice(-40).map(piece));
}

const stateOf = ({ outcome }, run) => OUTCOMES[outcome] ?? (outcome ? "Suspended" : run.state);

export function trouble({ name, state, cause, gave_up, problems, notice: lastSeen, is_brief }) {
  const isWaiting = is_brief && !lastSeen && !problems.length;
  return [
    lastSeen && notice(lastSeen),
    isWaiting && notice("Its pods have not started yet. Metrics and logs appear when they do."),
    problems.map((problem) => notice(`Held up: ${problem.reason.replace(/\.$/, "")}. ${problem.remedy}.`)),
    state === "Suspended" && notice(`Continue it with \`paceline resume ${name}\`.`),
    cause && failure(cause, state === "Failed", gave_up, name),
  ];
}

function failure(cause, isFinal, gaveUp, name) {
  const label = isFinal ? "Cause of failure" : cause.kind === "rejection" ? "Rejected" : "Latest failure";
  const stacks = Object.entries(cause.stacks).map(([rank, stack]) => `Stack of rank ${rank}:\n${stack}`);
  const more = [cause.traceback, ...stacks, ...cause.consequences.map((each) => `Consequence: ${each}`)].filter(Boolean);
  const line = [h("strong", label), h("span.message", cause.message)];
  const advice = `${gaveUp ? `${sentence(gaveUp)}. ` : ""}When the cause is mended, \`paceline resume ${name}\` tries again.`;
  return h(
    isFinal ? "section.cause.final" : "section.cause",
    more.length ? h("details", { open: isFinal, "data-key": label }, h("summary", line), h("pre.scroll", more.join("\n"))) : h("div", line),
    isFinal && h("p", prose(advice)),
  );
}

export function attempts(run) {
  const outcome = (each) =>
    each === run.attempts.at(-1) && run.state === "Succeeded"
      ? stateBadge(run)
      : badge(stateOf(each, run), each.outcome ? sentence(each.outcome) : run.state);
  const columns = [
    ["#", (each) => each.number, "narrow"],
    ["Outcome", (each) => outcome(each)],
    ["Ranks", (each) => each.ranks, "number"],
    ["To step", (each) => count(each.step), "number"],
    ["Time", (each) => duration(each.ended && each.ended - each.started), "number"],
  ];
  const listed = run.attempts.slice(-MOST_ROWS).reverse();
  return listed.length > 0 && card(headed("Attempts", run.attempts), table(columns, listed, causeOf));
}

const headed = (title, rows) => [title, rows.length > MOST_ROWS && h("span.dim", `the last ${MOST_ROWS} of ${count(rows.length)}`)];

function causeOf({ number, outcome, cause, traceback }) {
  if (!cause) return outcome === "abandoned" && "All of its processes ended before one could record a cause.";
  return traceback ? h("details", { "data-key": `attempt ${number}` }, h("summary", cause), h("pre", traceback)) : cause;
}

export function ranks({ ranks: listed }) {
  const ending = ({ is_running, exit_code: code }) => {
    if (is_running) return badge("Running");
    if (code == null) return badge("Suspended", "Ended");
    return badge(code ? "Failed" : "Succeeded", code < 0 ? `Signal ${-code}` : `Exit ${code}`);
  };
  const columns = [
    ["#", (each) => each.rank, "narrow"],
    ["Pod", (each) => each.pod],
    ["State", ending],
    ["Step", (each) => count(each.step), "number"],
  ];
  if (listed.some((each) => each.pid)) columns.push(["PID", (each) => each.pid, "number"]);
  return listed.length > 0 && card("Ranks", table(columns, listed));
}

export function pods(run) {
  const listed = run.pods.filter((pod) => pod.phase);
  const columns = [
    ["Name", (pod) => pod.name],
    ["Phase", (pod) => badge(pod.phase)],
    ["Node", (pod) => pod.node],
    ["Restarts", (pod) => pod.restarts, "number"],
    ["Exit", (pod) => pod.exit_code, "number"],
  ];
  return listed.length > 0 && card("Pods", table(columns, listed));
}

export function checkpoints(run) {
  const marks = (each) => [each.best && tag("best"), each.latest && !each.trial && tag("latest")];
  const withoutCounters = ({ batches, epochs, ...metrics }) => metrics;
  const score = ({ validation }) => (run.metric ? value(validation?.[run.metric]) : pairs(withoutCounters(validation ?? {}), value));
  const columns = [
    run.trials ? ["Trial", (each) => runLink(relative(run, each.trial))] : ["ID", (each) => h("span.id", { title: each.path }, each.id)],
    ["Step", (each) => count(each.step), "number"],
    [run.metric ?? "Validation", score, "number"],
    ["Size", (each) => bytes(each.size), "number"],
    ["", marks],
  ];
  const listed = run.checkpoints.toReversed().slice(0, MOST_ROWS);
  const none = empty("No checkpoints", "A Trainer or a Loop saves them, as often as `checkpoint_period` says.");
  return card(headed("Checkpoints", run.checkpoints), listed.length ? table(columns, listed) : none);
}

export function setup(run) {
  const hparams = flat(run.hparams).map(([name, x]) => [name, exact(x)]);
  const rows = [
    ["Target", h("code", [run.target, ...run.args].join(" "))],
    ["Seed", run.seed],
    ...run.data.map((each) => ["Data", `${each.source} (${each.digest.slice(0, 12)})`]),
    ["Folder", h("code", run.path)],
    ["ID", run.number || null],
  ];
  return [hparams.length > 0 && card("Hyperparameters", terms(hparams)), card("Setup", terms(rows))];
}
