// The models: each version, with the data, code, run and checkpoint that it came from.

import { remember } from "./address.js";
import { ask, poll } from "./api.js";
import { h, update } from "./dom.js";
import { age, bytes, count, counted, exact, moment, value } from "./format.js";
import { empty, notice, pairs, runLink, tag, terms } from "./parts.js";

export function showModels(root, query, signal) {
  let models = null;
  const [notices, list] = [h("div.stack"), h("div.stack")];
  const filter = h("input", { type: "search", placeholder: "Filter by name, alias or run", "aria-label": "Filter models" });
  filter.value = query.get("q") ?? "";
  const folds = new Map(["open", "shut"].flatMap((how) => query.getAll(how).map((key) => [key, how])));
  root.append(h("h1", "Models"), notices, h("div.toolbar", filter), list);

  /** A model's newest version is open, until the user says otherwise. */
  function fold(key, isNewest) {
    const onclick = ({ target, currentTarget }) => {
      if (!target.closest("summary")) return;
      folds.set(key, currentTarget.open ? "shut" : "open");
      const that = (how) => [...folds.keys()].filter((each) => folds.get(each) === how);
      remember({ open: that("open"), shut: that("shut") });
    };
    return { open: folds.has(key) ? folds.get(key) === "open" : isNewest, onclick, "data-key": key };
  }

  function draw() {
    if (!models) return;
    const word = filter.value.toLowerCase();
    const fitting = models.filter((each) => [each.name, each.about.run, ...each.aliases].join(" ").toLowerCase().includes(word));
    update(list, [fitting, models.length, fitting.map((each) => age(each.time))], () => {
      const byName = new Map();
      for (const each of fitting.toSorted((a, b) => b.time - a.time)) {
        const key = `${each.name} ${each.store}`;
        byName.set(key, [...(byName.get(key) ?? []), each]);
      }
      if (byName.size) return [...byName.values()].map((versions) => model(versions, fold));
      if (models.length) return h("section.card", empty("No model fits", "Clear the filter."));
      return h("section.card", empty("No models yet", "Register one with `paceline models register NAME --from RUN`."));
    });
  }

  filter.oninput = () => {
    remember({ q: filter.value });
    draw();
  };
  poll(signal, async () => {
    const answer = await ask("models", {}, signal);
    models = answer.models;
    update(notices, [answer.notices, answer.waiting], () => [
      answer.notices.map(notice),
      answer.waiting.map((store) => h("p.dim", `Reading the models in ${store}…`)),
    ]);
    draw();
    return answer.waiting.length ? 500 : 3000;
  });
  return "Models";
}

function model(versions, fold) {
  const { name, store } = versions[0];
  const shown = versions.map((each, i) => version(each, fold([name, each.number, store].filter(Boolean).join(":"), i === 0)));
  return h("section.card", h("h2", name, h("span.dim", `${counted(versions.length, "version")} · ${store ?? "local"}`)), shown);
}

function version(each, fold) {
  const { about } = each;
  const reference = `${each.name}:${each.number}`;
  const store = each.store ? ` --store ${each.store.split(" in ")[0]}` : "";
  const when = h("span.dim.end", { title: moment(each.time) }, `${bytes(each.size)} · ${age(each.time)}`);
  return h(
    "details.version",
    fold,
    h("summary", h("strong", `v${each.number}`), each.aliases.map(tag), pairs(about.metrics, value), when),
    lineage(each, reference),
    terms([
      ["Hyperparameters", pairs(about.hparams, exact)],
      ["Arguments", about.args?.join(" ")],
      ["Seed", about.seed],
      ["Get it", h("code", `paceline models pull ${reference} DIR${store}`)],
      ...serving(each, `${each.name}:${each.aliases[0] ?? each.number}${store}`),
    ]),
  );
}

function serving({ name, about: { signature } }, reference) {
  if (!signature) return [["Serve it", h("span", "It has no checked signature. ", h("code", `paceline serve ${reference}`), " says what it needs.")]];
  const specs = (list) => (list.length ? list.map((spec) => h("div", h("code", `${spec.name} ${spec.datatype} [${spec.shape.join(", ")}]`), spec.optional && " (optional)")) : "unknown");
  const text = request(name, signature.inputs);
  const copy = h("button", { onclick: () => navigator.clipboard.writeText(text).then(() => (copy.textContent = "Copied")) }, "Copy");
  return [
    ["Inputs", specs(signature.inputs)],
    ["Outputs", specs(signature.outputs)],
    ["Notes", signature.notes.length ? signature.notes.map((note) => h("div", note)) : null],
    ["Serve it", h("code", `paceline serve ${reference}`)],
    ["Call it", signature.inputs.length ? h("div.request", h("pre", text), copy) : null],
  ];
}

/** In Python, since an image's numbers would not fit a command line. */
function request(name, inputs) {
  const tensors = inputs.filter((spec) => !spec.optional).map((spec) => {
    const shape = spec.shape.map((size, axis) => (size >= 0 ? size : (spec.example?.[axis] ?? 1)));
    const item = { BYTES: '"some text"', BOOL: "True" }[spec.datatype] ?? 1;
    const data = `[${item}] * ${shape.reduce((a, b) => a * b, 1)}`;
    return `    {"name": ${JSON.stringify(spec.name)}, "datatype": ${JSON.stringify(spec.datatype)}, "shape": ${JSON.stringify(shape)}, "data": ${data}},`;
  });
  const url = JSON.stringify(`http://127.0.0.1:8000/v2/models/${name}/infer`);
  return ["import requests", "", "inputs = [", ...tensors, "]", `print(requests.post(${url}, json={"inputs": inputs}).json())`].join("\n");
}

function lineage({ about, digest, run_ref, files }, reference) {
  const node = (kind, title, detail) => h("div.node", h("span.dim", kind), h("strong", title), detail && h("span.dim", detail));
  const short = (text) => h("span.id", { title: text }, text);
  const inputs = [
    ...(about.data ?? []).map((data) => node("Data", data.source, short(data.digest))),
    ...(about.code ? [node("Code", short(about.code))] : []),
  ];
  const stages = [
    inputs.length > 0 && inputs,
    about.run && node("Run", run_ref ? runLink(run_ref) : about.run, !run_ref && "not among this store's runs"),
    about.checkpoint && node("Checkpoint", about.step == null ? "saved" : `step ${count(about.step)}`, short(about.checkpoint)),
    !about.checkpoint && about.source && node("Source", about.source),
    node("Model", reference, [counted(files, "file"), " · ", short(digest)]),
  ];
  return h("div.lineage", stages.filter(Boolean).map((stage) => h("div.stage", stage)));
}
