// Shows the view that the address names.

import { chosen, currentPath, enter } from "./address.js";
import { tell } from "./api.js";
import { showComparison } from "./compare.js";
import { fill, h } from "./dom.js";
import { showModels } from "./models.js";
import { showRun } from "./run.js";
import { showRuns } from "./runs.js";

const VIEWS = new Map([
  ["#/run", showRun],
  ["#/compare", showComparison],
  ["#/models", showModels],
]);
let current = new AbortController();

function show() {
  current.abort();
  current = new AbortController();
  const path = currentPath();
  const section = path === "#/models" ? path : "#/runs";
  for (const link of document.querySelectorAll("nav a")) {
    link.setAttribute("aria-current", link.hash === section ? "page" : "false");
  }
  tell(null);
  const root = h("div.stack");
  fill(document.querySelector("main"), root);
  enter(current.signal);
  const title = (VIEWS.get(path) ?? showRuns)(root, chosen(), current.signal);
  document.title = `${title} · paceline`;
}

addEventListener("hashchange", show);
show();
