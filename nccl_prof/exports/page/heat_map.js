// Draws a heat map in which a single slow rank or step stays visible. Where cells must share a
// pixel, the largest value is shown, because a mean would hide it. Zooming in divides them again.
"use strict";

// The first scale is for delays, and the second for values that are neither good nor bad.
const DELAY_SCALE = ["#f6f9fc", "#fde3c3", "#f9a557", "#d9541a", "#8a2406"];
const NEUTRAL_SCALE = ["#f6f9fc", "#cfe3f2", "#8fbfe0", "#4a94c7", "#1c649c"];
const MISSING_COLOUR = "#cfd4da";
const MAX_ROWS = 80;
const MIN_COLUMN_PIXELS = 3;
const LABEL_PIXELS = 15;
const MAX_GROUP_LINES = 16;

const maxTicks = () => (isNarrow() ? 5 : 16);
const groupMargin = () => (isNarrow() ? 60 : 90);

// Divides the items from `first` up to `end` into at most `most` runs of equal length. In the
// result, `of(item)` gives the index of an item's run, or -1 if it is in none.
function runsOf(first, end, most) {
  const length = Math.ceil((end - first) / most);
  const starts = range(Math.ceil((end - first) / length)).map((run) => first + run * length);
  return { length, starts, bounds: [...starts, end], of: (item) => (item < first || item >= end ? -1 : Math.floor((item - first) / length)) };
}

// Returns the first item that is in view, and the one after the last.
function inView(edges, view) {
  const n = edges.length - 1;
  if (!view) return [0, n];
  const first = Math.min(Math.max(edges.findLastIndex((edge) => edge <= smallest(view)), 0), n - 1);
  return [first, Math.max(Math.min(edges.findLastIndex((edge) => edge < largest(view)) + 1, n), first + 1)];
}

// Keeps the labels that do not overprint an earlier one in the list.
function spaced(labels, distance) {
  const kept = [];
  for (const label of labels) if (kept.every((other) => Math.abs(other.y - label.y) >= distance)) kept.push(label);
  return kept;
}

// Returns the layout for the ranks on the left, and for their hosts or stages on the right.
function rowLabels(rows, [first, end], pixels) {
  const shown = range(end - first).map((i) => ({ ...rows[first + i], y: first + i }));
  const distance = (LABEL_PIXELS * shown.length) / pixels;
  const stride = 2 ** Math.max(Math.ceil(Math.log2(distance > 1 ? 1.5 * distance : 1)), 0);
  const marked = shown.filter((row) => row.isMarked);
  const ticks = spaced([...(marked.length < rows.length ? marked : []), ...shown.filter((row) => row.y % stride === 0)], distance);
  ticks.sort((a, b) => a.y - b.y);
  const groups = [...grouped(shown, (row) => row.group)].filter(([name]) => name).map(([name, own]) => ({
    name, top: own[0].y - 0.5, y: (own[0].y + own.at(-1).y) / 2, isMarked: own.some((row) => row.isMarked),
  }));
  const named = spaced([...groups.filter((group) => group.isMarked), ...groups], groups.length > MAX_GROUP_LINES ? 2 * distance : distance);
  return {
    tickvals: ticks.map((row) => row.y),
    ticktext: ticks.map((row) => (row.isMarked && marked.length < rows.length ? `<span style="color:${FAULT}">▶ ${row.tick}</span>` : String(row.tick))),
    annotations: named.map((group) => ({
      text: asText(shortened(group.name, isNarrow() ? 8 : 12)), xref: "paper", x: 1, xanchor: "left", y: group.y, showarrow: false,
    })),
    shapes: groups.slice(1, groups.length > MAX_GROUP_LINES ? 0 : undefined).map((group) => ({
      type: "line", xref: "paper", x0: 0, x1: 1, y0: group.top, y1: group.top, line: { color: "#8793a1", width: 1 },
    })),
  };
}

// `map.cells` have a `row`, a `column` and a `value`. `map.rows` have a `tick`, and may have a
// `group` and `isMarked`. `map.edges` are the bounds of the columns. Values up to `map.noise` get
// the palest colour, and those from `map.darkest` on get the darkest.
async function drawHeat(id, remark, map) {
  const { cells, rows, edges, colours = DELAY_SCALE, noise = 0 } = map;
  const plot = byId(`${id}-plot`);
  const margin = { ...MARGIN, r: rows.some((row) => row.group) ? groupMargin() : MARGIN.r };
  const pixels = Math.min(Math.max(20 * rows.length, 100), rows.length > MAX_ROWS ? 320 : 260);
  const maxColumns = Math.max(Math.floor((byId(id).clientWidth - margin.l - margin.r) / MIN_COLUMN_PIXELS), 1);
  const rowEdges = range(rows.length + 1).map((row) => row - 0.5);

  // Merges the cells that are in view into as many as can be drawn. With no view, all are taken.
  function binned(xView, yView) {
    const x = runsOf(...inView(edges, xView), maxColumns);
    const y = runsOf(...inView(rowEdges, yView), MAX_ROWS);
    const shown = y.starts.map(() => x.starts.map(() => null));
    for (const cell of cells) {
      const [row, column] = [y.of(cell.row), x.of(cell.column)];
      if (row >= 0 && column >= 0 && !(shown[row][column]?.value >= cell.value)) shown[row][column] = cell;
    }
    const trace = {
      x: x.bounds.map((bound) => edges[bound]), y: y.bounds.map((bound) => rowEdges[bound]),
      z: shown.map((row) => row.map((cell) => cell?.value ?? null)),
      text: shown.map((row) => row.map((cell) => (cell ? map.describe(cell) : map.missing))),
    };
    return { trace, labels: rowLabels(rows, [y.bounds[0], y.bounds.at(-1)], pixels), isMerged: x.length > 1 || y.length > 1 };
  }

  const { trace, labels, isMerged } = binned();
  const palest = Math.min(noise, map.darkest / 2);
  const isCapped = colours === DELAY_SCALE;
  const legend = [
    element("span", {}, `${map.title}: ${palest ? `up to ${map.format(palest)}` : "0"}`,
      element("i", { className: "scale", style: `background: linear-gradient(to right, ${colours})` }),
      map.format(map.darkest) + (isCapped ? " or more" : "")),
    ...(trace.z.some((row) => row.includes(null)) ? [colourKey(MISSING_COLOUR, map.missing)] : []),
  ];
  const merging = ` Where cells must share a place, the largest is shown${isNarrow() ? "" : " until you zoom in"}.`;
  const nTicks = maxTicks();
  const wholeTicks = edges.at(-1) - edges[0] <= nTicks ? { dtick: 1 } : { tickformat: ",d" };
  await draw(id, remark + (isMerged ? merging : ""), [{
    type: "heatmap", ...trace, hoverinfo: "text", showscale: false, zmin: palest, zmax: map.darkest || 1,
    colorscale: colours.map((colour, i) => [i / (colours.length - 1), colour]),
  }], {
    height: margin.t + pixels + margin.b, margin, plot_bgcolor: MISSING_COLOUR, annotations: labels.annotations, shapes: labels.shapes,
    xaxis: axis(map.xTitle, { showgrid: false, tickangle: 0, nticks: nTicks, range: [edges[0], edges.at(-1)], ...(map.isContinuous ? {} : wholeTicks) }),
    yaxis: axis(map.yTitle ?? "rank (number)", { showgrid: false, range: [rows.length - 0.5, -0.5], tickvals: labels.tickvals, ticktext: labels.ticktext }),
  }, legend);
  plot.on("plotly_relayout", () => {
    const view = (each) => (each.autorange ? null : each.range);
    const again = binned(view(plot.layout.xaxis), view(plot.layout.yaxis));
    const { tickvals, ticktext, annotations, shapes } = again.labels;
    const restyled = Object.fromEntries(Object.entries(again.trace).map(([key, value]) => [key, [value]]));
    Plotly.update(plot, restyled, { "yaxis.tickvals": tickvals, "yaxis.ticktext": ticktext, annotations, shapes });
  });
}
