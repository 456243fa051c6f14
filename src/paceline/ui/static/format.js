// Numbers and times, for people.

export const NONE = "–";

const grouped = new Intl.NumberFormat("en");
export const count = (n) => (n == null ? NONE : grouped.format(n));
export const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const percent = (share) => (share == null ? NONE : `${Math.round(share * 100)}%`);

/** A setting, such as a hyperparameter. It is never rounded. */
export function exact(x) {
  if (x === undefined) return NONE;
  return typeof x === "object" || x === "" ? JSON.stringify(x) : String(x);
}

/** A metric, with the digits that the log and the command line give it. */
export function value(x) {
  if (typeof x !== "number" || Number.isSafeInteger(x)) return exact(x ?? undefined);
  const size = Math.abs(x);
  return size >= 1e-3 && size < 1e6 ? x.toFixed(4) : x.toExponential(3);
}

/** Which steps a metric's value is of. */
export const ofSteps = (first, last) => (first < last ? `mean of steps ${count(first)}–${count(last)}` : `at step ${count(last)}`);

export function duration(seconds) {
  if (seconds == null) return NONE;
  const s = Math.max(Math.round(seconds), 0);
  if (s < 1) return "<1s";
  if (s < 60) return `${s}s`;
  if (s < 3600) return `${Math.floor(s / 60)}m ${s % 60}s`;
  if (s < 86400) return `${Math.floor(s / 3600)}h ${Math.floor((s % 3600) / 60)}m`;
  return `${Math.floor(s / 86400)}d ${Math.floor((s % 86400) / 3600)}h`;
}

export function age(time) {
  const seconds = Date.now() / 1000 - time;
  return seconds < 60 ? "just now" : `${duration(seconds).split(" ")[0]} ago`;
}

const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
export const moment = (time) => dates.format(time * 1000);
export const clock = (time) => new Date(time * 1000).toTimeString().slice(0, 8);

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function steps(run) {
  if (run.step == null) return NONE;
  const total = run.total_steps ? ` / ${count(run.total_steps)}` : "";
  return `${count(run.step)}${total}${run.trials ? " trials" : ""}`;
}

/** Nested hyperparameters, by dotted names. */
export function flat(object, prefix = "") {
  return Object.entries(object ?? {}).flatMap(([name, x]) =>
    x?.constructor === Object && Object.keys(x).length ? flat(x, `${prefix}${name}.`) : [[prefix + name, x]],
  );
}
