// Draws an excerpt of the timeline: a row for each rank, and a bar for each part of an operation.
"use strict";

// Operations of one rank that overlap are drawn in separate lanes of its row, up to this many.
const MAX_LANES = 3;
const MAX_PANELS = 3;
const PANEL_PIXELS = 130;
// The last operations of a hung job get this share of the width, and the long wait gets the rest.
const DETAIL_SHARE = 0.62;

const isOpen = (bar) => bar.state === "running" || bar.state === "queued";
const nameOf = (bar) => `${bar.func ?? "Unknown"}${bar.seq == null ? "" : ` #${bar.seq}`}`;
// Each part has a name, a colour, and a function that gives its span in a bar that has this part.
const PARTS = [
  ["waiting for the last rank", "#e69f00", (bar) => bar.waiting_ns > 0 && [bar.from_ns, bar.from_ns + bar.waiting_ns]],
  ["transfer", "#0072b2", (bar) => bar.waiting_ns != null && [bar.from_ns + bar.waiting_ns, bar.to_ns]],
  ["running, waiting unknown", "#56b4e9", (bar) => bar.waiting_ns == null && bar.end_ns != null && [bar.from_ns, bar.to_ns]],
  ["started, never finished", "#cc79a7", (bar) => bar.state === "running" && [bar.from_ns, bar.to_ns]],
  ["called, not seen to start", "#9aa5b1", (bar) => bar.state === "queued" && [bar.from_ns, bar.to_ns]],
  ["own time of a slow rank", FAULT, (bar) => bar.gap_ns > 0 && [bar.from_ns - bar.gap_ns, bar.from_ns]],
  ["only the slow channel still runs", FAULT, (bar) => bar.channel_lag_ns > 0 && [bar.to_ns - bar.channel_lag_ns, bar.to_ns]],
];

function describeBar(bar) {
  const lines = [
    `rank ${bar.rank}: ${nameOf(bar)} of ${bytes(bar.bytes)} on "${bar.comm}"`,
    bar.end_ns != null && `${time(bar.end_ns - bar.start_ns)}${bar.waiting_ns == null ? "" : `, of which waiting ${time(bar.waiting_ns)}`}`,
    isOpen(bar) && `unfinished after ${time(bar.to_ns - bar.from_ns)}`,
    bar.gap_ns > 0 && `${time(bar.gap_ns)} of own time before it`,
    bar.channel_lag_ns > 0 && `the slow channel ends ${time(bar.channel_lag_ns)} after the others`,
    bar.step != null && `step ${bar.step}`,
    bar.region,
  ];
  return lines.filter(Boolean).map(asText).join("<br>");
}

// Makes a panel under the bars for each unit of the GPU's metrics, such as % or GB/s. `at` converts
// a time in nanoseconds to a position on the x axis.
function metricPanels(excerpt, at, barsPixels) {
  const panels = [...grouped(excerpt.curves, (curve) => curve.unit).values()].slice(0, MAX_PANELS);
  const pixels = PANEL_PIXELS * panels.length;
  const share = PANEL_PIXELS / (barsPixels + pixels);
  const [axes, legend] = [{}, []];
  const traces = panels.flatMap((curves, place) => {
    const title = `rank ${excerpt.marked_ranks[0] ?? excerpt.ranks[0]}'s GPU<br>(${asText(curves[0].unit || "its own unit")})`;
    axes[`yaxis${place + 2}`] = axis(title, { domain: [share * place, share * (place + 0.88)], rangemode: "tozero" });
    return curves.map((curve, i) => {
      // While another group of metrics has its turn, there is a gap.
      const points = curve.value.flatMap((value, n) => [
        ...(curve.start_ns[n] > curve.end_ns[n - 1] + 1000 ? [[null, null]] : []),
        [at(curve.start_ns[n]), value], [at(curve.end_ns[n]), value],
      ]);
      const color = COLOURS[i % COLOURS.length];
      legend.push(glyphKey(DASH_GLYPHS[place], color, curve.title));
      return {
        name: asText(curve.title), mode: "lines", yaxis: `y${place + 2}`, line: { color, dash: DASHES[place], width: 1.5 },
        x: points.map(([x]) => x), y: points.map(([, y]) => y),
        hoverinfo: "text", hovertext: points.map(([, y]) => `${asText(curve.title)}: ${y ?? "not sampled"}`),
      };
    });
  });
  return { traces, axes, legend, pixels, barsDomain: [share * panels.length, 1] };
}

// Returns the traces, the layout and the legend. The bars fill `barShare` of a row's height.
function timelineOf(excerpt, rowPixels, barShare) {
  const [from_ns, to_ns] = excerpt.view_ns;
  const [unit, size] = timeUnit(to_ns - from_ns);
  const at = (ns) => (ns - from_ns) / size;
  const nLanes = Math.min(largest([0, ...excerpt.bars.map((bar) => bar.lane)]) + 1, MAX_LANES);
  const rowOf = (bar) => excerpt.ranks.indexOf(bar.rank) + 0.4 - barShare + (barShare * (Math.min(bar.lane, nLanes - 1) + 0.5)) / nLanes;
  const parts = PARTS.filter(([, , span]) => excerpt.bars.some(span));
  const traces = parts.map(([name, color, span]) => {
    const bars = excerpt.bars.filter(span);
    const opacity = bars.map((bar) => ([null, bar.collective].includes(excerpt.collective) ? 1 : 0.35));
    return {
      type: "bar", orientation: "h", name, width: barShare / nLanes, marker: { color, opacity, line: { width: 0 } },
      y: bars.map(rowOf), base: bars.map((bar) => at(span(bar)[0])), x: bars.map((bar) => (span(bar)[1] - span(bar)[0]) / size),
      hovertext: bars.map(describeBar), hoverinfo: "text",
    };
  });
  const called = excerpt.bars.filter((bar) => bar.call_ns != null);
  traces.push({
    name: "call on the host", mode: "markers", marker: { symbol: "triangle-right", color: "#1c2430", size: 6 },
    x: called.map((bar) => at(bar.call_ns)), y: called.map(rowOf), hovertext: called.map(describeBar), hoverinfo: "text",
  });
  const barsPixels = Math.max(excerpt.ranks.length * (rowPixels + 5 * (nLanes - 1)), 80);
  const panels = metricPanels(excerpt, at, barsPixels);
  const layout = {
    ...panels.axes, margin: { ...MARGIN, l: panels.pixels ? 80 : MARGIN.l },
    height: MARGIN.t + barsPixels + panels.pixels + MARGIN.b, barmode: "overlay", hovermode: "closest",
    xaxis: axis(`time after ${time(from_ns)} (${unit})`, { range: [0, at(to_ns)], tickangle: 0, anchor: panels.pixels ? "y2" : "y" }),
    yaxis: axis("rank (number)", {
      domain: panels.barsDomain, range: [excerpt.ranks.length - 0.5, -0.5], showgrid: false, tickvals: range(excerpt.ranks.length),
      ticktext: excerpt.ranks.map((rank) => (excerpt.marked_ranks.includes(rank) ? `<span style="color:${FAULT}">▶ ${rank}</span>` : String(rank))),
    }),
  };
  const legend = [...parts.map(([name, colour]) => colourKey(colour, name)), glyphKey("▸", "#1c2430", "call on the host"), ...panels.legend];
  return { traces: [...traces, ...panels.traces], layout, legend, rowOf, barHeight: barShare / nLanes };
}

const sampleRemark = ({ ranks, n_ranks }) =>
  (n_ranks > ranks.length ? `${ranks.length} of ${count(n_ranks)} ranks are drawn, among them those that matter most.` : "");

function drawTimeline(data, chosen) {
  const excerpt = data.excerpts[chosen.excerpt];
  if (!excerpt) return draw("timeline", "None of these operations has both a start and an end, so there is nothing to draw.");
  const { traces, layout, legend } = timelineOf(excerpt, excerpt.ranks.length > 8 ? 20 : 30, 0.8);
  const around = !excerpt.has_neighbours ? "The operations around it are left out." : excerpt.collective == null ? "" : "Other operations are paler.";
  return draw("timeline", `${excerpt.title}. ${around} ${sampleRemark(excerpt)}`, traces, layout, legend);
}

// Says where a rank stands, from its bars. NCCL may report nothing of an operation but its call.
function standingOf(bars) {
  const bar = bars.find(isOpen) ?? bars.at(-1);
  if (!bar || bar.state === "done") return "no operation is pending";
  return `${isOpen(bar) ? "in" : "called"} ${nameOf(bar)} of ${bytes(bar.bytes)} on "${bar.comm}"`;
}

// Draws a hung job's last operations. The wait is far longer than they are, so it has its own axis.
function drawEnding({ ending, end_ns }) {
  const { traces, layout, legend, rowOf, barHeight } = timelineOf(ending, 38, 0.42);
  const open = ending.bars.filter(isOpen);
  const stopped_ns = ending.view_ns[1];
  const hasWait = end_ns > stopped_ns;
  if (hasWait) {
    const [unit, size] = timeUnit(end_ns);
    const waits = open.filter((bar) => bar.to_ns > stopped_ns);
    layout.xaxis.domain = [0, DETAIL_SHARE];
    layout.xaxis.nticks = isNarrow() ? 4 : 10;
    layout.xaxis2 = axis(`${isNarrow() ? "run" : "time since the run began"} (${unit})`, {
      domain: [DETAIL_SHARE + 0.03, 1], range: [stopped_ns / size, end_ns / size], nticks: isNarrow() ? 3 : 6, tickangle: 0, anchor: "y",
    });
    traces.push({
      type: "bar", orientation: "h", name: "until the trace ends", xaxis: "x2", width: barHeight, hoverinfo: "text", hovertext: waits.map(describeBar),
      marker: { color: waits.map((bar) => PARTS.find(([, , span]) => span(bar))[1]) },
      y: waits.map(rowOf), base: waits.map((bar) => bar.from_ns / size), x: waits.map((bar) => (bar.to_ns - bar.from_ns) / size),
    });
  }
  layout.annotations = ending.ranks.map((rank, row) => {
    const text = standingOf(ending.bars.filter((bar) => bar.rank === rank));
    return {
      text: asText(shortened(text, isNarrow() ? 46 : 100)), showarrow: false, xref: "paper", x: 1, xanchor: "right", y: row - 0.24, borderpad: 0,
      font: ending.marked_ranks.includes(rank) ? { color: FAULT, weight: 700 } : {},
    };
  });
  layout.shapes = ending.marked_ranks.map((rank) => ending.ranks.indexOf(rank)).map((row) => ({
    type: "rect", layer: "below", xref: "paper", x0: 0, x1: 1, y0: row - 0.5, y1: row + 0.5, fillcolor: "#fdeadb", line: { width: 0 },
  }));
  const remark = hasWait ? `The last operations are on the left. On the right is the rest of the trace, up to its end at ${time(end_ns)}.` : "These are the last operations.";
  return draw("ending", `${remark} ${sampleRemark(ending)}`, traces, layout, legend);
}
