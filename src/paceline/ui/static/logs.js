// The end of a run's logs, or of the lines that fit a filter. It follows them while scrolled to the bottom.

import { remember } from "./address.js";
import { ask } from "./api.js";
import { fill, h, update } from "./dom.js";
import { bytes, clock, counted } from "./format.js";
import { empty, prose } from "./parts.js";

export class Logs {
  #source = h("select", { "aria-label": "Source of the logs" });
  #filter = h("input", { type: "search", placeholder: "Filter lines", "aria-label": "Filter lines", maxlength: 500 });
  #note = h("span.dim");
  #box = h("div.log", { tabindex: 0 });
  #rows = new Map();
  #chosen;
  isSearching = false;

  constructor(query, refresh) {
    this.#chosen = query.get("source") ?? "";
    this.#filter.value = query.get("find") ?? "";
    this.#source.onchange = () => {
      remember({ source: (this.#chosen = this.#source.value) });
      refresh();
    };
    this.#filter.oninput = () => {
      remember({ find: this.#filter.value });
      refresh();
    };
    const controls = h("div.end", this.#note, this.#source, this.#filter);
    this.element = h("section.card", h("div.toolbar", h("h2", "Logs"), controls), this.#box);
  }

  async load(ref, signal) {
    const word = this.#filter.value;
    const { lines, sources, is_cut, bytes_left } = await ask("logs", { name: ref, source: this.#chosen, word }, signal);
    this.isSearching = bytes_left > 0;
    update(this.#source, [...new Set([...sources, this.#chosen])].filter(Boolean), (listed) => [
      h("option", { value: "" }, "All sources"),
      listed.map((source) => h("option", { value: source, selected: source === this.#chosen }, source)),
    ]);
    const cut = `The last ${counted(lines.length, "line")}${word ? " that fit" : ""}. \`paceline logs\` has all.`;
    update(this.#note, this.isSearching ? `Searching, with ${bytes(bytes_left)} to go…` : is_cut ? cut : "", prose);
    this.#draw(lines, word);
  }

  #draw(lines, word) {
    const box = this.#box;
    const isFollowing = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
    const keyOf = (line) => `${line.id} ${line.text}`; // a long line is cut around what was found
    this.#rows = new Map(lines.map((line) => [keyOf(line), this.#rows.get(keyOf(line)) ?? row(line)]));
    if (!lines.length) {
      const advice = word ? "Clear the filter." : "What the ranks and pods print appears here.";
      return void fill(box, !this.isSearching && empty(word ? "No line fits" : "Nothing printed", advice));
    }
    // Rows that stay are not touched, so that a selection outlives new lines.
    const kept = new Set(this.#rows.values());
    for (const child of [...box.children]) if (!kept.has(child)) child.remove();
    let next = box.firstChild;
    for (const each of kept) {
      if (each === next) next = next.nextSibling;
      else box.insertBefore(each, next);
    }
    if (isFollowing) box.scrollTop = box.scrollHeight;
  }
}

function row({ time, source, text }) {
  return h("div.entry", h("time", clock(time)), h("span.source", { title: source }, source), h("span.text", text));
}
