"use strict";
// Names reach the page only through textContent and fillText, so they stay text.
const reports = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const ROW = 24, BAR = 20, DEEPEST_BAR = 200;
const COLORS = {
  data: "#e9b44c", forward: "#7fb2e5", backward: "#ef9a8a", optimizer: "#8fcb9b",
  callbacks: "#c3a6e1", comm: "#d9cf73", other: "#c2c8d0",
};
const UNITS = { memory: "B", FLOPs: "" };
const state = { report: null, nodes: [], roots: [], shown: [], bars: [], sort: "total", ascending: false, zoom: null, chosen: null };
// Whether the user opened or closed a row, by path, so that it stays so in other epochs and ranks.
const opened = new Map();

function element(tag, className, text) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  if (text !== undefined) made.textContent = text;
  return made;
}

function figure(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  return value.toFixed(size >= 1000 || !size ? 0 : size >= 10 ? 1 : size >= 0.1 ? 2 : 3);
}

function quantity(value, unit) {
  if (!value) return "";
  const power = Math.max(0, Math.min(5, Math.floor(Math.log10(Math.abs(value) / 0.9995) / 3)));
  return `${+(value / 1000 ** power).toPrecision(3)} ${["", "k", "M", "G", "T", "P"][power]}${unit}`;
}

function setOptions(select, options, wanted) {
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  select.value = options.some(([value]) => String(value) === String(wanted)) ? wanted : options[0]?.[0];
}

const unique = (values) => [...new Set(values)].sort((a, b) => a - b);
// A phase has a worker tree for each of its loaders.
const treeKey = (tree) => `${tree.phase}/${tree.tree}${tree.tree === "worker" ? `/${tree.rows[0][1]}` : ""}`;

// The report: header, diagnoses, sums, trend and ranks

function showReport(epoch, rank) {
  const inEpoch = reports.filter((report) => report.epoch === epoch);
  const report = (state.report = inEpoch.find((each) => each.rank === rank) ?? inEpoch[0]);
  setOptions($("epoch"), unique(reports.map((each) => each.epoch)).map((n) => [n, n]), epoch);
  setOptions($("rank"), unique(inEpoch.map((each) => each.rank)).map((n) => [n, n]), report.rank);
  $("header").textContent = report.header.join("\n");
  $("remarks").replaceChildren(...report.remarks.map((text) => element("li", "", text)));
  showDiagnoses(report.diagnoses);
  showSums(report);
  showLoaders(report);
  const trend = reports.filter((each) => each.rank === report.rank && each.step);
  $("trend-section").hidden = !trend.length;
  showBars($("trend"), trend, "height", (each) => (trend.length > 25 ? "" : each.epoch), trend.length <= 12);
  const spread = inEpoch.find((each) => each.spread.length)?.spread ?? [];
  $("ranks-section").hidden = inEpoch.length < 2 && !spread.length;
  showBars($("ranks"), inEpoch.filter((each) => each.step), "width", (each) => `rank ${each.rank}`, true);
  $("spread").textContent = spread.join("\n");
  const finest = ["ops", "sampled", "steps"].map((name) => `${report.phase}/${name}`);
  const keys = report.trees.map(treeKey);
  const wanted = [$("tree").value, ...finest].find((key) => keys.includes(key));
  setOptions($("tree"), report.trees.map((tree) => [treeKey(tree), treeTitle(tree)]), wanted);
  loadTree();
}

function treeTitle(tree) {
  if (tree.tree === "worker") return `${tree.phase}: workers of ${tree.rows[0][1]}, ${tree.steps} batch${tree.steps > 1 ? "es" : ""}`;
  const what = { steps: "all", sampled: "modules,", ops: "operators,", thread: "other threads," }[tree.tree] ?? tree.tree;
  const from = tree.epoch === state.report.epoch ? "" : ` of epoch ${tree.epoch}`;
  return tree.phase === "between" ? "between batches" : `${tree.phase}: ${what} ${tree.steps} step${tree.steps > 1 ? "s" : ""}${from}`;
}

function showDiagnoses(diagnoses) {
  $("diagnoses-title").textContent = diagnoses.length ? "What to fix" : "Nothing to fix stands out.";
  $("diagnoses").replaceChildren(...diagnoses.map((diagnosis, index) => {
    const row = element("tr"), words = element("td");
    words.append(element("b", "", diagnosis.title), element("div", "evidence", diagnosis.evidence), element("div", "", diagnosis.fix));
    row.append(element("td", "", index + 1), words, element("td", "figure", diagnosis.saves && `saves ${diagnosis.saves}`));
    row.title = diagnosis.source ?? "";
    row.onclick = () => reveal(diagnosis);
    return row;
  }));
}

function showSums({ heading, sums, totals }) {
  $("sums-title").textContent = heading;
  $("totals").textContent = totals.join("\n");
  $("sums").replaceChildren(...sums.map((sum) => {
    const row = element("tr", sum.flagged ? "flagged" : "");
    row.appendChild(element("td", "", sum.title)).append(element("div", "evidence", sum.evidence.join("; ")));
    row.append(element("td", "figure", `${figure(sum.ms)} ms a step`), element("td", "figure", `${sum.pct.toFixed(0)}%`));
    row.onclick = () => reveal(sum);
    return row;
  }));
}

function showLoaders({ loaders, trees }) {
  $("loaders-section").hidden = !loaders.length;
  $("loaders").replaceChildren(...loaders.map((loader) => {
    const key = `${loader.phase}/worker/${loader.name}`, hasTree = trees.some((tree) => treeKey(tree) === key);
    const row = element("tr", hasTree ? "link" : "");
    row.append(
      element("td", "", `${loader.phase}: ${loader.name}`), element("td", "", loader.about),
      element("td", "figure", `${loader.batches} batch${loader.batches === 1 ? "" : "es"}`),
      element("td", "figure", `waited ${loader.pct.toFixed(0)}% of the epoch`),
      element("td", "figure", hasTree ? "show workers" : ""),
    );
    if (hasTree) row.onclick = () => showTree(key);
    return row;
  }));
}

function showBars(box, shown, dimension, label, withTotals) {
  const longest = shown.reduce((most, report) => Math.max(most, report.step), 0);
  box.replaceChildren(...shown.map((report) => {
    const bar = element("button", report === state.report ? "bar chosen" : "bar");
    const named = Object.values(report.parts).reduce((sum, ms) => sum + ms, 0);
    const parts = Object.entries({ ...report.parts, other: Math.max(0, report.step - named) });
    parts.sort(([a], [b]) => Object.keys(COLORS).indexOf(a) - Object.keys(COLORS).indexOf(b));
    bar.title = `epoch ${report.epoch}, rank ${report.rank}: ${figure(report.step)} ms\n` + parts.map(([name, ms]) => `${name} ${figure(ms)}`).join("\n");
    bar.append(element("span", "", label(report)));
    for (const [name, ms] of parts) {
      const piece = bar.appendChild(element("i"));
      piece.style[dimension] = `${(72 * ms) / longest}%`;
      piece.style.background = COLORS[name];
    }
    if (withTotals) bar.append(element("span", "", figure(report.step)));
    bar.onclick = () => showReport(report.epoch, report.rank);
    return bar;
  }));
}

// The tree

function loadTree() {
  const tree = state.report.trees.find((each) => treeKey(each) === $("tree").value);
  const nodes = (state.nodes = []);
  state.roots = [];
  state.inWorkers = tree?.tree === "worker";
  state.amounts = Object.keys(tree?.amounts ?? {});
  state.unit = state.inWorkers ? "batch" : "step";
  for (const [above, name, kind, direction, module, about, source, calls, cpu, cuda, part] of tree?.rows ?? []) {
    const parent = nodes[above] ?? null, perStep = 1e6 * tree.steps;
    const node = {
      parent, name, kind, part, direction, module, about, source, children: [], depth: parent ? parent.depth + 1 : 0,
      key: `${parent?.key ?? ""}\0${name}`, calls: calls / tree.steps,
      own: { cpu: cpu / perStep, cuda: cuda === null ? null : cuda / perStep },
      text: `${name}\n${module ?? ""}\n${about ?? ""}`.toLowerCase(),
    };
    for (const key of state.amounts) node.own[key] = tree.amounts[key][nodes.length] / tree.steps;
    nodes.push(node);
    (parent?.children ?? state.roots).push(node);
  }
  const hadGpu = !$("clock").options[1].disabled && state.hasGpu;
  state.hasGpu = nodes.some((node) => node.own.cuda !== null);
  $("clock").options[1].disabled = !state.hasGpu;
  $("direction").disabled = !nodes.some((node) => node.direction);
  if ($("direction").disabled) $("direction").value = "";
  if (state.hasGpu !== hadGpu) $("clock").value = state.hasGpu ? "cuda" : "cpu";
  if (state.sort in UNITS && !state.amounts.includes(state.sort)) state.sort = "total";
  state.zoom = state.chosen = null;
  addUp();
}

function addUp() {
  const clock = $("clock").value, other = clock === "cpu" ? "cuda" : "cpu", direction = $("direction").value;
  for (const node of state.nodes) {
    const counts = !direction || node.direction === direction;
    node.self = counts ? node.own[clock] : 0;
    node.total = node.self;
    node.other = counts ? node.own[other] : 0;
    for (const key of state.amounts) node[key] = counts ? node.own[key] : 0;
    node.wanted = counts;
  }
  const plus = (a, b) => (a === null ? b : a + (b ?? 0));
  for (let index = state.nodes.length - 1; index >= 0; index--) {
    const { parent, total, other: beside, wanted } = state.nodes[index];
    if (!parent) continue;
    parent.total = plus(parent.total, total);
    parent.other = plus(parent.other, beside);
    for (const key of state.amounts) parent[key] += state.nodes[index][key];
    parent.wanted ||= wanted;
  }
  state.whole = state.roots.reduce((sum, root) => sum + root.total, 0);
  arrange();
}

function arrange() {
  const query = $("search").value.trim().toLowerCase(), { sort, ascending } = state;
  for (const node of state.nodes) {
    node.match = !!query && node.text.includes(query);
    node.leads = false;
    node.inside = node.match || !!node.parent?.inside;
  }
  for (let index = state.nodes.length - 1; index >= 0; index--) {
    const node = state.nodes[index];
    if (node.parent && (node.match || node.leads)) node.parent.leads = true;
  }
  const collator = new Intl.Collator(undefined, { numeric: true });
  const order = (a, b) => (ascending ? 1 : -1) * (sort === "name" ? collator.compare(a.name, b.name) : (a[sort] ?? -1) - (b[sort] ?? -1));
  const visible = (nodes) => nodes.filter((node) => node.wanted && (!query || node.inside || node.leads)).sort(order).reverse();
  state.shown = [];
  for (const stack = visible(state.roots); stack.length; ) {
    const node = stack.pop();
    node.open = node.leads || (opened.get(node.key) ?? (node.depth === 0 || node.total >= 0.1 * state.whole));
    state.shown.push(node);
    if (node.open) for (const child of visible(node.children)) stack.push(child);
  }
  $("body").style.height = `${state.shown.length * ROW}px`;
  drawHead();
  drawRows();
  drawFlame();
}

function drawHead() {
  const other = $("clock").value === "cpu" ? "CUDA" : "CPU";
  const columns = [["name", "name"], ["total", `ms/${state.unit}`], ["total", "%"], ["self", "self"], ["calls", "calls"]];
  if (state.hasGpu) columns.push(["other", other]);
  columns.push(...state.amounts.map((key) => [key, key]));
  $("head").replaceChildren(...columns.map(([key, text]) => {
    const cell = element("span", "", text + (key === state.sort && text !== "%" ? (state.ascending ? " ▴" : " ▾") : ""));
    cell.setAttribute("role", "columnheader");
    cell.onclick = () => {
      state.ascending = key === state.sort ? !state.ascending : key === "name";
      state.sort = key;
      arrange();
    };
    return cell;
  }));
}

// Only the rows in view exist, which keeps a tree of any size quick.
function drawRows() {
  const first = Math.max(0, Math.floor($("table").scrollTop / ROW) - 5);
  $("body").replaceChildren(...state.shown.slice(first, first + 40).map((node, offset) => {
    const row = element("div", `row${node.match ? " match" : ""}${node === state.chosen ? " chosen" : ""}`);
    row.setAttribute("role", "row");
    row.style.top = `${(first + offset) * ROW}px`;
    row.title = [node.module || node.name, node.source].filter(Boolean).join("\n");
    const name = row.appendChild(element("span"));
    name.style.paddingLeft = `${8 + 16 * Math.min(node.depth, 30)}px`;
    name.append(
      element("span", "twist", node.children.length ? (node.open ? "▾" : "▸") : ""),
      element("span", "name", node.name), element("span", "about", node.about ?? ""),
    );
    const share = node.total === null || !state.whole ? "–" : ((100 * node.total) / state.whole).toFixed(1);
    const cells = [figure(node.total), share, figure(node.self), node.calls ? String(+node.calls.toFixed(2)) : ""];
    if (state.hasGpu) cells.push(figure(node.other));
    cells.push(...state.amounts.map((key) => quantity(node[key], UNITS[key])));
    row.append(...cells.map((text) => element("span", "", text)));
    if (node.children.length) {
      row.setAttribute("aria-expanded", node.open);
      row.onclick = () => { opened.set(node.key, !node.open); arrange(); };
    }
    return row;
  }));
}

function showTree(key) {
  $("tree").value = key;
  $("search").value = $("direction").value = "";
  loadTree();
}

function reveal(place) {
  const wanted = treeKey({ ...place, rows: [[-1, place.path[0]]] });
  if (!state.report.trees.some((tree) => treeKey(tree) === wanted)) return;
  showTree(wanted);
  const key = place.path.map((name) => `\0${name}`).join("");
  choose(state.nodes.find((node) => node.key === key));
  $("table").scrollIntoView({ block: "nearest" });
}

function choose(node) {
  state.chosen = node;
  for (let above = node?.parent; above; above = above.parent) opened.set(above.key, true);
  arrange();
  $("table").scrollTop = Math.max(0, state.shown.indexOf(node) - 5) * ROW;
}

// The flame chart

function colorOf(node) {
  if (state.nodes.length && $("search").value.trim() && !node.match) return "#dfe3e8";
  if (state.inWorkers) return COLORS.data;
  for (let above = node; above; above = above.parent) {
    const part = { transfer: "data", logger: "callbacks" }[above.kind] ?? above.part ?? above.direction;
    if (part) return COLORS[part] ?? COLORS.other;
  }
  return COLORS.other;
}

function drawFlame() {
  const canvas = $("flame"), width = canvas.clientWidth, bars = (state.bars = []);
  const tops = state.zoom ? [state.zoom] : state.roots;
  const scale = width / (tops.reduce((sum, node) => sum + node.total, 0) || 1);
  for (let above = state.zoom?.parent; above; above = above.parent) bars.push({ node: above, x: 0, size: width });
  for (const stack = [[tops, 0]]; stack.length; ) {
    let [nodes, x] = stack.pop();
    for (const node of nodes) {
      const size = node.total * scale;
      if (size >= 0.5 && node.depth < DEEPEST_BAR) {
        bars.push({ node, x, size });
        stack.push([node.children, x]);
      }
      x += size;
    }
  }
  const height = BAR * bars.reduce((most, bar) => Math.max(most, bar.node.depth + 1), 1), ratio = devicePixelRatio;
  canvas.style.height = `${height}px`;
  canvas.width = width * ratio;
  canvas.height = height * ratio;
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = "12px system-ui, sans-serif";
  for (const { node, x, size } of bars) {
    pen.fillStyle = colorOf(node);
    pen.fillRect(x, node.depth * BAR, Math.max(0.5, size - 1), BAR - 1);
    const room = Math.floor((size - 6) / 6.6);
    if (room < Math.min(3, node.name.length)) continue;
    pen.fillStyle = "#1d232b";
    pen.fillText(node.name.length > room ? `${node.name.slice(0, room - 1)}…` : node.name, x + 3, node.depth * BAR + 14, size - 4);
  }
  $("unzoom").hidden = !state.zoom;
}

function barAt(event) {
  const depth = Math.floor(event.offsetY / BAR), x = event.offsetX;
  return state.bars.find((bar) => bar.node.depth === depth && bar.x <= x && x < bar.x + bar.size)?.node;
}

$("flame").onmousemove = (event) => {
  const node = barAt(event);
  const name = node && [node.module || node.name, node.direction, node.about && `(${node.about})`].filter(Boolean).join(" ");
  $("hover").textContent = node ? `${name}: ${figure(node.total)} ms a ${state.unit}, self ${figure(node.self)}` : "\u00a0";
};
$("flame").onclick = (event) => {
  const node = barAt(event);
  if (!node) return;
  state.zoom = node.parent ? node : null;
  choose(node);
};
$("unzoom").onclick = () => { state.zoom = null; drawFlame(); };
$("epoch").onchange = $("rank").onchange = () => showReport(+$("epoch").value, +$("rank").value);
$("tree").onchange = loadTree;
$("clock").onchange = $("direction").onchange = addUp;
$("search").oninput = () => { $("table").scrollTop = 0; arrange(); };
$("table").onscroll = drawRows;
$("expand").onclick = () => { for (const node of state.nodes) opened.set(node.key, true); arrange(); };
$("collapse").onclick = () => { for (const node of state.nodes) opened.set(node.key, !node.parent); arrange(); };
window.onresize = drawFlame;

for (const [name, color] of Object.entries(COLORS)) {
  if (name !== "other" && !reports.some((report) => name in report.parts)) continue;
  $("legend").appendChild(element("i")).style.background = color;
  $("legend").append(name === "comm" ? "waiting for ranks" : name);
}
if (reports.length) showReport(reports.at(-1).epoch, 0);
