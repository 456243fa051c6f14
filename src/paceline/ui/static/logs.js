// The end of a run's logs. It follows new lines for as long as it is scrolled to the bottom.

import { ask } from "./api.js";
import { fill, h, update } from "./dom.js";
import { clock, counted } from "./format.js";
import { empty, prose } from "./parts.js";

const TERMINAL_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

export class Logs {
  #source = h("select", { "aria-label": "Source of the logs" });
  #filter = h("input", { type: "search", placeholder: "Filter lines", "aria-label": "Filter lines" });
  #note = h("span.dim");
  #box = h("div.log", { tabindex: 0 });
  #rows = new Map();
  #lines = [];

  constructor(refresh) {
    this.#source.onchange = refresh;
    this.#filter.oninput = () => this.#draw();
    const controls = h("div.end", this.#note, this.#source, this.#filter);
    this.element = h("section.card", h("div.toolbar", h("h2", "Logs"), controls), this.#box);
  }

  async load(name, signal) {
    const { lines, sources, is_cut } = await ask("logs", { name, source: this.#source.value }, signal);
    const chosen = this.#source.value;
    update(this.#source, sources, () => [
      h("option", { value: "" }, "All sources"),
      sources.map((source) => h("option", { value: source, selected: source === chosen }, source)),
    ]);
    const note = is_cut ? `The last ${counted(lines.length, "line")}. \`paceline logs\` has all.` : "";
    update(this.#note, note, prose);
    this.#lines = lines;
    this.#draw();
  }

  #draw() {
    const box = this.#box;
    const isFollowing = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
    const word = this.#filter.value.toLowerCase();
    const lines = this.#lines.filter((line) => line.text.toLowerCase().includes(word));
    this.#rows = new Map(lines.map((line) => [line.id, this.#rows.get(line.id) ?? row(line)]));
    if (!lines.length) {
      const advice = word ? "Clear the filter." : "What the ranks and pods print appears here.";
      return void fill(box, empty(word ? "No line fits" : "Nothing printed", advice));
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
  const plain = text.replace(TERMINAL_CODES, "");
  return h("div.entry", h("time", clock(time)), h("span.source", { title: source }, source), h("span.text", plain));
}
