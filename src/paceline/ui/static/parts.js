// The small pieces that several views share.

import { h } from "./dom.js";
import { NONE, flat, value } from "./format.js";

export const COLOURS = 10;

export const runLink = (name) =>
  h("a.name", { href: `#/run?${new URLSearchParams({ name })}`, "data-key": `link ${name}` }, name);

export const compareAddress = (names) =>
  `#/compare?${new URLSearchParams(names.map((name) => ["name", name]))}`;

export const badge = (state, label = state) => h("span.badge", { "data-state": state }, label);
export const swatch = (index) => h(`span.swatch.c${index % COLOURS}`);
export const tag = (text) => h("span.tag", text);

/** Messages put commands in backticks, as they do on the command line. */
export const prose = (text) => text.split("`").map((part, i) => (i % 2 ? h("code", part) : part));
export const notice = (text) => h("p.notice", prose(text));
export const empty = (title, advice) => h("div.empty", h("strong", title), h("p", prose(advice)));

export const card = (title, ...content) => h("section.card", h("h2", title), content);

export function meter(share) {
  const width = `${Math.min(Math.max(share || 0, 0), 1) * 100}%`;
  return h("span.meter", h("span", { style: { width } }));
}

/** A column is [heading, cell of a row, class]. */
export function table(columns, rows) {
  const cell = (name, kind, content) => h(kind ? `${name}.${kind}` : name, content ?? NONE);
  return h(
    "div.scroll",
    h(
      "table",
      h("thead", h("tr", columns.map(([title, , kind]) => cell("th", kind, title)))),
      h("tbody", rows.map((row, i) => h("tr", columns.map(([, of, kind]) => cell("td", kind, of(row, i)))))),
    ),
  );
}

export function terms(pairs) {
  const known = pairs.filter(([, text]) => text != null && text !== "");
  return h("dl", known.map(([term, text]) => [h("dt", term), h("dd", text)]));
}

export function pairs(object) {
  const shown = flat(object).filter(([name]) => name !== "batches" && name !== "epochs");
  const one = ([name, x]) => h("span", h("span.dim", name), " ", value(x));
  return shown.length ? h("span.pairs", shown.map(one)) : null;
}
