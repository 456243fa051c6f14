// The small pieces that several views share.

import { addressOf } from "./address.js";
import { h } from "./dom.js";
import { NONE, flat } from "./format.js";

export const COLOURS = 10;

/** A ref is NAME@STAMP, and means one run for ever. A trial has the stamp of its search. */
export const nameIn = (ref) => ref.replace(/@[0-9a-f]+$/, "");
export const relative = (run, name) => name + run.ref.slice(run.name.length);

export const runLink = (ref) => h("a.name", { href: addressOf("#/run", { name: ref }), "data-key": `link ${ref}` }, nameIn(ref));
export const compareAddress = (refs) => addressOf("#/compare", { name: refs });

export const badge = (state, label = state) => h("span.badge", { "data-state": state }, label);

/** A trial that was stopped early or rejected is not shown in the colour of success. */
export const stateBadge = ({ state, state_text: text }) => badge(text === state ? state : "Suspended", text);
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

/** A column is [heading, cell of a row, class]. What `below` gives for a row gets the whole width. */
export function table(columns, rows, below) {
  const cell = (name, kind, content) => h(kind ? `${name}.${kind}` : name, content ?? NONE);
  const line = (row, i) => {
    const more = below?.(row);
    return [
      h("tr", columns.map(([, of, kind]) => cell("td", kind, of(row, i)))),
      more && h("tr.below", h("td", { colspan: columns.length }, more)),
    ];
  };
  const head = h("thead", h("tr", columns.map(([title, , kind]) => cell("th", kind, title))));
  return h("div.scroll", h("table", head, h("tbody", rows.map(line))));
}

export function terms(pairs) {
  const known = pairs.filter(([, text]) => text != null && text !== "");
  return h("dl", known.map(([term, text]) => [h("dt", term), h("dd", text)]));
}

export function pairs(object, format) {
  const shown = flat(object).map(([name, x]) => h("span", h("span.dim", name), " ", format(x)));
  return shown.length ? h("span.pairs", shown) : null;
}
