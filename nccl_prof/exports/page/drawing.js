// What every chart shares: colours, axes and legends.
"use strict";

// These are Okabe and Ito's colours, which all kinds of colour vision tell apart.
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000"];
const DASHES = ["solid", "dash", "dot", "dashdot"];
const DASH_GLYPHS = ["──", "– –", "···", "–·–"];
const FAULT = "#c2410c"; // The colour of whatever a finding blames.
const MARGIN = { t: 8, r: 12, b: 46, l: 66, autoexpand: false };
const MAX_NARROW_WIDTH = 600;

const isNarrow = () => document.documentElement.clientWidth <= MAX_NARROW_WIDTH;

function axis(title, more = {}) {
  return { title: { text: title, standoff: 6 }, zeroline: false, ticks: "outside", ticklen: 4, tickcolor: "#cfd4da", gridcolor: "#e6eaef", ...more };
}

// Strings among the children become text nodes, and so are never read as HTML.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// These make one entry of a legend: a patch of colour or a coloured symbol, and then its text.
const colourKey = (background, text) => element("span", {}, element("i", { style: `background: ${background}` }), text);
const glyphKey = (glyph, colour, text) => element("span", {}, element("span", { className: "glyph", style: `color: ${colour}` }, glyph), text);

// Draws a chart and its legend in the section `id`. `remark` is the text above the chart, and
// `traces` are Plotly's data series. If there are none, the remark must say why.
async function draw(id, remark, traces = [], layout = {}, legend = []) {
  const plot = byId(`${id}-plot`);
  byId(`${id}-remark`).textContent = remark;
  byId(`${id}-legend`).replaceChildren(...legend);
  Plotly.purge(plot);
  plot.hidden = traces.length === 0;
  if (plot.hidden) return;
  const usual = { height: 320, margin: MARGIN, showlegend: false, font: { size: 12, family: "system-ui, sans-serif" } };
  // On a phone, a drag must scroll the page, and the buttons would cover the chart.
  if (isNarrow()) usual.dragmode = false;
  const config = {
    displaylogo: false, doubleClick: "reset", displayModeBar: isNarrow() ? false : "hover",
    modeBarButtons: [["toImage", "zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d"]],
  };
  await Plotly.newPlot(plot, traces, { ...usual, ...layout }, config);
  // The buttons are for the mouse. Each would be one more stop for the Tab key.
  for (const button of plot.querySelectorAll(".modebar-btn")) button.tabIndex = -1;
  readByKeyboard(plot, byId(`${id}-readout`));
}
