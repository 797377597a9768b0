// The charts of operations. Each takes `data`, which data.py packed, and `chosen`, which `choose`
// in page.js makes from the user's filters. A *series* is a pair of communicator and function, and
// `chosen.series` has a boolean for each. A *cell* holds one series' totals at one position (y, x)
// of a chart. In a large job, `block` neighbouring ranks share a row.
"use strict";

const MAX_LINES = COLOURS.length;
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "x", "star"];
const GLYPHS = ["●", "■", "◆", "▲", "✚", "✖", "★"];
// Healthy channels differ by a few percent. Without a finding, only this much gets the darkest colour.
const DARKEST_CHANNEL_PERCENT = 50;
const MIN_DARKEST_CHANNEL_PERCENT = 10;
// A job with no steps gives no scale for lateness. Healthy ranks arrive some 40 µs apart.
const MIN_DARKEST_LATENESS_NS = 1e6;

const ranksFrom = (first, block) => (block > 1 ? `ranks ${first}-${first + block - 1}` : `rank ${first}`);
const others = (n) => (n > MAX_LINES ? ` The ${MAX_LINES} of ${n} that took most time are drawn.` : "");
const blockRemark = (block) => (block > 1 ? ` Ranks are merged in blocks of ${block}.` : "");

// Merges the chosen series' cells. A peak keeps its largest value, and the rest are added up.
function cellsOf(table, isChosen) {
  const { block, series, y, x, ...values } = table;
  const names = Object.keys(values);
  const cells = new Map();
  series.forEach((each, at) => {
    if (!isChosen[each]) return;
    // This packs both coordinates into one number.
    const key = y[at] * 2 ** 21 + x[at];
    if (!cells.has(key)) cells.set(key, { y: y[at], x: x[at] });
    const cell = cells.get(key);
    for (const name of names) {
      const [before, value] = [cell[name] ?? 0, values[name][at]];
      cell[name] = name === "peak_ns" ? Math.max(before, value) : before + value;
    }
  });
  return [...cells.values()];
}

// Returns the `cells`, `rows` and `edges` that `drawHeat` needs, for cells whose `y` is a rank.
// `xStep` is the distance between two neighbouring `x`.
function byRank(cells, valueOf, block, markedRanks, xStep = 1) {
  const ranks = [...new Set(cells.map((cell) => cell.y))].sort((a, b) => a - b);
  const rowOf = new Map(ranks.map((rank, row) => [rank, row]));
  const marked = new Map(markedRanks.map((rank) => [rank - (rank % block), rank]));
  const xs = cells.map((cell) => cell.x);
  const first = smallest(xs);
  for (const cell of cells) Object.assign(cell, { row: rowOf.get(cell.y), column: (cell.x - first) / xStep, value: valueOf(cell) });
  return {
    cells,
    rows: ranks.map((rank) => ({ tick: marked.get(rank) ?? rank, isMarked: marked.has(rank) })),
    edges: range((largest(xs) - first) / xStep + 2).map((column) => first + column * xStep - 0.5),
  };
}

// A mix of different operations is hard to read. This keeps the chosen series that have the same
// function as `like`, and the same family of communicators (such as all tensor-parallel groups). It
// returns those, and a sentence that tells the user so.
function narrowed(data, chosen, like) {
  const series = data.series.map((each, at) => chosen.series[at] && each.family === like?.family && each.func === like.func);
  if (!series.includes(true) || sum(series) === sum(chosen.series)) return [chosen.series, ""];
  return [series, `This shows ${like.func} on "${like.family}". Use the filters to choose another. `];
}

// Draws how much longer each channel takes than the other channels of the same operations.
function drawChannelExcess(data, chosen) {
  const cells = cellsOf(data.channels, chosen.series).filter((cell) => cell.others_ns > 0);
  if (!cells.length) return draw("channels", "None of these operations has times for two or more channels.");
  const { block } = data.channels;
  const grid = byRank(cells, (cell) => (100 * cell.extra_ns) / cell.others_ns, block, chosen.blamed("slow_link"));
  const hasFinding = data.findings.some((each) => ["slow_channel", "slow_link"].includes(each.kind));
  const remark = "Each channel is compared with the other channels of the same operations. A dark column is a slow channel.";
  return drawHeat("channels", remark + blockRemark(block), {
    ...grid, xTitle: "channel (number)", title: "longer than the others", format: (value) => `${digits(value)}%`,
    darkest: hasFinding ? Math.max(largest(cells.map((cell) => cell.value)), MIN_DARKEST_CHANNEL_PERCENT) : DARKEST_CHANNEL_PERCENT,
    missing: "channel not used, or not timed",
    describe: (cell) => `${ranksFrom(cell.y, block)}, channel ${cell.x}<br>${digits(Math.abs(cell.value))}% ${cell.value < 0 ? "shorter" : "longer"} than the others`,
  });
}

function drawChannelTimes(data, chosen) {
  const timed = new Set(data.channels.series);
  const [shown, which] = narrowed(data, chosen, data.series.find((_, at) => chosen.series[at] && timed.has(at)));
  const cells = cellsOf(data.channels, shown).filter((cell) => cell.n > 0);
  if (!cells.length) return draw("channels", "None of these operations has a time for a channel.");
  const { block } = data.channels;
  const grid = byRank(cells, (cell) => cell.total_ns / cell.n, block, chosen.blamed("slow_link"));
  const remark = "Only calls with the usual number of channels count, so every channel has the same calls. " +
    "Latency includes waiting, so a late rank looks quick.";
  return drawHeat("channels", which + remark + blockRemark(block), {
    ...grid, xTitle: "channel (number)", title: "mean latency", format: time, colours: NEUTRAL_SCALE,
    darkest: largest(cells.map((cell) => cell.value)), missing: "channel not used, or not timed",
    describe: (cell) => `${ranksFrom(cell.y, block)}, channel ${cell.x}<br>mean ${time(cell.value)} over ${counted(cell.n, "call")}`,
  });
}

const drawChannels = (data, chosen) => (chosen.measure === "time" ? drawChannelTimes : drawChannelExcess)(data, chosen);

function drawLateness(data, chosen) {
  const late = chosen.findings.find((each) => each.kind === "straggler");
  const timed = new Set(data.lateness.series);
  const like = data.series.find((each, at) => timed.has(at) && each.comm === late?.comm && [late.func, "Recv"].includes(each.func));
  const [shown, which] = narrowed(data, chosen, like);
  const cells = cellsOf(data.lateness, shown);
  if (!cells.length) return draw("lateness", "None of these is a collective with start times from two ranks.");
  const { block } = data.lateness;
  const at = (bin) => data.first_ns + bin * data.stretch_ns;
  const grid = byRank(cells, (cell) => cell.peak_ns, block, chosen.blamed("straggler"));
  const [unit, size] = timeUnit(at(grid.edges.at(-1)));
  const remark = `This is how long after the first rank${data.has_stages ? " of its own stage" : ""} each one started a collective. ` +
    "A cell shows its latest start. A dark row is a late rank, or one that waited elsewhere for it.";
  const usual = median(cells.map((cell) => cell.value));
  return drawHeat("lateness", which + remark + blockRemark(block), {
    ...grid, edges: grid.edges.map((edge) => at(edge + 0.5) / size), isContinuous: true,
    xTitle: `time since the run began (${unit})`, title: "lateness", format: time, missing: "no collective started",
    darkest: data.darkest_lateness_ns ?? Math.max(MIN_DARKEST_LATENESS_NS, 10 * usual), noise: data.own_times?.noise_ns,
    describe: (cell) => `${ranksFrom(cell.y, block)}, ${time(at(cell.x))} to ${time(at(cell.x + 1))}<br>up to ${time(cell.value)} late in ${counted(cell.n, "call")}`,
  });
}

function drawPeers(data, chosen) {
  const cells = cellsOf(data.peers, chosen.series);
  if (!cells.length) return draw("peers", "None of these is a send whose receiver is known.");
  const { block } = data.peers;
  return drawHeat("peers", `This counts sends, and the all-to-alls that are made of them.${blockRemark(block)}`, {
    ...byRank(cells, (cell) => cell.sent, block, [], block), xTitle: "receiver (rank)", yTitle: "sender (rank)",
    title: "sent", format: bytes, colours: NEUTRAL_SCALE, darkest: largest(cells.map((cell) => cell.sent)), missing: "nothing sent",
    describe: (cell) => `${ranksFrom(cell.y, block)} to ${ranksFrom(cell.x, block)}<br>${bytes(cell.sent)} in ${counted(cell.n, "send")}`,
  });
}

function sizeAxis(sizes) {
  const [low, high] = [Math.floor(Math.log2(smallest(sizes))) - 1, Math.ceil(Math.log2(largest(sizes))) + 1];
  const step = Math.ceil((high - low) / (isNarrow() ? 3 : 5));
  const tickvals = Array.from({ length: 8 }, (_, i) => 2 ** Math.max(low + i * step, 0));
  return axis("size (bytes, log scale)", { type: "log", tickvals, ticktext: tickvals.map(bytes), range: [low, high].map((p) => p * Math.log10(2)) });
}

function drawBandwidth(data, chosen) {
  const points = data.bandwidth.filter(([series]) => chosen.series[series]);
  if (!points.length) return draw("bandwidth", "None of these operations has a size and a time.");
  const lines = [...grouped(points, ([series, , algo]) => `${data.series[series].func} ${algo}`.trim())];
  const traces = lines.slice(0, MAX_LINES).map(([name, own], i) => {
    const bySize = [...grouped(own, ([, size]) => size)].sort(([a], [b]) => a - b);
    const rates = bySize.map(([, each]) => each.map((point) => point[3]));
    const y = rates.map(median);
    return {
      name: asText(name), x: bySize.map(([size]) => size), y, mode: "lines+markers", hoverinfo: "text",
      hovertext: bySize.map(([size], at) => `${asText(name)}<br>${bytes(size)}: ${digits(y[at])} GB/s`),
      line: { color: COLOURS[i], width: 1.5 }, marker: { symbol: SYMBOLS[i], size: 9 },
      error_y: { array: rates.map((r, at) => largest(r) - y[at]), arrayminus: rates.map((r, at) => y[at] - smallest(r)), thickness: 1, width: 0 },
    };
  });
  const remark = "Waiting is left out where it is known. A vertical bar spans the communicators.";
  return draw("bandwidth", remark + others(lines.length), traces, {
    xaxis: sizeAxis(points.map(([, size]) => size)), yaxis: axis("bus bandwidth (GB/s)", { rangemode: "tozero" }),
  }, traces.map((trace, i) => glyphKey(GLYPHS[i], COLOURS[i], fromLabel(trace.name))));
}

// Draws histograms of latency. In `data.latency`, `y` is the log2 of the size, and `x` is the bin.
function drawLatency(data, chosen) {
  const { series, y, x, n, total_ns } = data.latency;
  const rows = series.map((_, row) => row).filter((row) => chosen.series[series[row]]);
  if (!rows.length) return draw("latency", "None of these operations has a time.");
  const edge = (bin) => 2 ** (bin / data.bins_per_doubling);
  const lineOf = (row) => data.series[series[row]].func + (y[row] < 0 ? "" : ` up to ${bytes(2 ** y[row])}`);
  const cost = ([, own]) => sum(own.map((row) => total_ns[row]));
  const lines = [...grouped(rows, lineOf)].sort((a, b) => cost(b) - cost(a));
  const [unit, size] = timeUnit(median(rows.map((row) => total_ns[row] / n[row])));
  const traces = lines.slice(0, MAX_LINES).map(([name, own], i) => {
    const first = smallest(own.map((row) => x[row])) - 1;
    const counts = Array(largest(own.map((row) => x[row])) - first + 2).fill(0);
    for (const row of own) counts[x[row] - first] += n[row];
    return {
      name: asText(name), x: counts.map((_, at) => edge(first + at + 0.5) / size), y: counts.map((n) => Math.max(n, 0.5)),
      hovertext: counts.map((n, at) => `${asText(name)}<br>${counted(n, "call")} of ${time(edge(first + at))} to ${time(edge(first + at + 1))}`),
      mode: "lines", hoverinfo: "text",
      line: { color: COLOURS[i], dash: DASHES[i >> 1], shape: "hvh", width: 2 },
    };
  });
  const top = largest(traces.map((trace) => largest(trace.y)));
  return draw("latency", "Every rank's call is counted, and its time includes waiting." + others(lines.length), traces, {
    xaxis: axis(`latency (${unit}, log scale)`, { type: "log", exponentformat: "none", minorloglabels: "complete", nticks: isNarrow() ? 4 : 7, tickangle: 0 }),
    yaxis: axis("calls (count, log scale)", { type: "log", dtick: 1, range: [-0.3, Math.log10(top) + 0.2] }),
  }, traces.map((trace, i) => glyphKey(DASH_GLYPHS[i >> 1], COLOURS[i], fromLabel(trace.name))));
}
