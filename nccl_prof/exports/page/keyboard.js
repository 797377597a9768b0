// Lets the arrow keys move over a chart's values, and writes each one below the chart.
"use strict";

const KEYBOARD_HINT = "Use the arrow keys, Home and End to read the values.";
const MOVES = {
  ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0],
  PageUp: [0, -10], PageDown: [0, 10], Home: [0, -Infinity], End: [0, Infinity],
};

// Returns a chart's values in rows: a heat map's own rows, or else one for each Plotly trace.
function readingsOf(plot) {
  const [first] = plot.data;
  if (first.type === "heatmap") {
    const middle = (edges, at) => (edges[at] + edges[at + 1]) / 2;
    return first.text.map((texts, row) => texts.map((text, column) => ({
      text, value: first.z[row][column], point: { xval: middle(first.x, column), yval: middle(first.y, row) },
    })));
  }
  return plot.data
    .map((trace, curveNumber) => (trace.hovertext ?? []).map((text, pointNumber) => ({ text, point: { curveNumber, pointNumber } })))
    .filter((row) => row.length);
}

// A heat map is entered at its darkest cell, and any other chart at its first value.
function entryOf(rows) {
  const peaks = rows.map((row) => largest(row.map((reading) => reading.value ?? -Infinity)));
  const row = Math.max(peaks.indexOf(largest(peaks)), 0);
  return [row, Math.max(rows[row].findIndex((reading) => reading.value === peaks[row]), 0)];
}

// Adds the key handlers to a chart. `readout` is the element that shows the current value.
function readByKeyboard(plot, readout) {
  let place = null;
  readout.textContent = "";
  plot.onfocus = () => {
    if (plot.matches(":focus-visible")) readout.textContent = KEYBOARD_HINT;
  };
  plot.onblur = () => {
    readout.textContent = "";
    if (plot.data) Plotly.Fx.unhover(plot);
  };
  plot.onkeydown = (event) => {
    // Alt and an arrow key is the browser's own Back or Forward.
    if (!(event.key in MOVES) || event.altKey || event.ctrlKey || event.metaKey) return;
    const rows = readingsOf(plot);
    if (!rows.length) return;
    event.preventDefault();
    const within = (index, length) => Math.min(Math.max(index, 0), length - 1);
    const [down, right] = place === null && event.key.startsWith("Arrow") ? [0, 0] : MOVES[event.key];
    place ??= entryOf(rows);
    const row = within(place[0] + down, rows.length);
    place = [row, within(place[1] + right, rows[row].length)];
    const { text, point } = rows[row][place[1]];
    readout.textContent = fromLabel(text);
    Plotly.Fx.hover(plot, [point]);
  };
}
