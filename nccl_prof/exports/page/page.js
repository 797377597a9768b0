// The filters and the links. All that the user has chosen is in the address's fragment, such as
// "#comm=dp&func=AllReduce", and the page is drawn from that alone. So Back and a reload work.
"use strict";

const MAX_EXCERPTS_LISTED = 30;
// These keys of the fragment choose operations. A family is a set of communicators that do the same
// thing for different ranks, such as all the tensor-parallel groups.
const FILTERS = ["comm", "family", "func"];
// Each chart has a section, a function that draws it, and the keys of the fragment that change it.
const CHARTS = [
  ["ending", drawEnding, []],
  ["step-time", drawStepTime, []],
  ["own-time", drawOwnTime, ["reference", "finding"]],
  ["lateness", drawLateness, [...FILTERS, "finding"]],
  ["channels", drawChannels, [...FILTERS, "finding", "measure"]],
  ["bandwidth", drawBandwidth, FILTERS],
  ["latency", drawLatency, FILTERS],
  ["peers", drawPeers, FILTERS],
  ["timeline", drawTimeline, [...FILTERS, "excerpt"]],
  ["operations", drawTable, FILTERS],
];

// A *view* is the fragment's keys and values, as an object.
const viewOf = (fragment) => Object.fromEntries(new URLSearchParams(fragment.slice(1)));

// Returns the page's data, which data.py stored as gzipped JSON in base 64.
async function unpack() {
  const packed = Uint8Array.from(atob(byId("data").textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function fill(select, choices) {
  select.replaceChildren(...choices.map(([value, text]) => new Option(text, value)));
}

function fillControls(data) {
  const inOrder = (names) => [...new Set(names)].sort(new Intl.Collator("en", { numeric: true }).compare);
  const families = [...grouped(data.familyOf.keys(), (comm) => data.familyOf.get(comm))];
  fill(byId("comm"), [
    ["", "all"],
    ...families.filter(([, comms]) => comms.length > 1).map(([name, comms]) => [`family ${name}`, `${name} (all ${comms.length})`]),
    ...inOrder(data.familyOf.keys()).map((comm) => [`comm ${comm}`, comm]),
  ]);
  fill(byId("func"), [["", "all"], ...inOrder(data.series.map((series) => series.func)).map((func) => [func, func])]);
  if (data.own_times) fill(byId("reference"), Object.keys(data.own_times.excess).map((key) => [key, REFERENCES[key][0]]));
}

// Sets a control, and returns its value. A value that it does not offer gives way to the fallback.
function select(id, value, fallback) {
  const control = byId(id);
  control.value = [...control.options].some((option) => option.value === value) ? value : fallback;
  return control.value;
}

// Makes the controls show a view, and returns what the charts need to know of it.
function choose(data, view) {
  const comm = select("comm", view.family ? `family ${view.family}` : `comm ${view.comm}`, "");
  const func = select("func", view.func, "");
  const has = (name, itsFunc) =>
    ["", `comm ${name}`, `family ${data.familyOf.get(name)}`].includes(comm) && ["", itsFunc ?? "Unknown"].includes(func);
  const excerpts = data.excerpts
    .map((excerpt, place) => ({ ...excerpt, place: String(place) }))
    .filter((each) => (!comm && !func) || each.funcs.some((itsFunc) => has(each.comm, itsFunc)))
    .filter((each, at) => at < MAX_EXCERPTS_LISTED || each.place === view.excerpt);
  fill(byId("excerpt"), excerpts.map((each) => [each.place, (each.finding == null ? "" : `Finding ${each.finding + 1}: `) + each.title]));
  byId("excerpt").parentElement.hidden = excerpts.length === 0;
  const findings = /^\d+$/.test(view.finding) && data.findings[view.finding] ? [data.findings[view.finding]] : data.findings;
  return {
    has, findings,
    series: data.series.map((series) => has(series.comm, series.func)),
    blamed: (kind) => findings.filter((each) => each.kind === kind).flatMap((each) => each.ranks),
    measure: select("measure", view.measure, "relative"),
    reference: data.own_times && select("reference", view.reference, data.own_times.first_reference),
    excerpt: select("excerpt", view.excerpt, excerpts[0]?.place),
  };
}

function goToSection(id) {
  const heading = byId(id)?.querySelector("h2");
  heading?.closest("section").scrollIntoView();
  heading?.focus({ preventScroll: true });
}

async function main() {
  const data = await unpack();
  data.familyOf = new Map(data.series.map((series) => [series.comm, series.family]));
  fillControls(data);

  const drawnFor = new Map();
  let latest = Promise.resolve();
  // Redraws the charts whose inputs have changed. Calls run one after another, so that the last one
  // wins. With `andGo`, it then scrolls to the section that the key `at` names.
  function show({ andGo = false } = {}) {
    document.body.dataset.drawn = "false";
    const turn = latest.then(async () => {
      const view = viewOf(location.hash);
      const chosen = choose(data, view);
      for (const [id, drawChart, keys] of CHARTS.filter(([id]) => byId(id))) {
        const inputs = JSON.stringify([byId(id).clientWidth, ...keys.map((key) => view[key])]);
        if (drawnFor.get(id) !== inputs) await drawChart(data, chosen);
        drawnFor.set(id, inputs);
      }
      if (andGo && view.at) goToSection(view.at);
    }).catch(reportError).then(() => {
      if (latest === turn) document.body.dataset.drawn = "true";
    });
    latest = turn;
  }

  function navigate(view) {
    const fragment = new URLSearchParams(Object.entries(view).filter(([, value]) => value)).toString();
    if (fragment !== location.hash.slice(1)) history.pushState(null, "", `#${fragment}`);
    show({ andGo: true });
  }

  const change = (changes) => navigate({ ...viewOf(location.hash), at: null, ...changes });
  // A new filter ends the look at one finding, so that clearing it brings back the first view.
  const filter = (changes) => change({ finding: null, excerpt: null, ...changes });
  byId("comm").onchange = ({ target }) => {
    const [, key, name] = target.value.match(/^(\w+) (.*)$/s) ?? [];
    filter({ comm: null, family: null, ...(key && { [key]: name }) });
  };
  byId("func").onchange = ({ target }) => filter({ func: target.value });
  byId("clear").onclick = () => navigate({});
  for (const id of ["reference", "measure", "excerpt"]) {
    if (byId(id)) byId(id).onchange = ({ target }) => change({ [id]: target.value });
  }
  for (const link of document.querySelectorAll('a[href^="#at="]')) {
    link.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      navigate(viewOf(link.hash));
    };
  }
  addEventListener("popstate", () => show({ andGo: true }));
  addEventListener("resize", () => show());
  show({ andGo: true });
}

main();
