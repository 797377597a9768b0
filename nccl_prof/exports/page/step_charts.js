// The two charts that lead the page: step time, and each rank's own time. Own time is the part of a
// step in which none of the rank's NCCL kernels runs. step_charts.py describes the data.
"use strict";

const MAX_MARKS = 4;
const STEP_CHART_PIXELS = 150;
const MARK_PIXELS = 20;
const MAX_POINTS_WITH_DOTS = 60;
// Own time can be compared with each of these. Each has its text in the menu, the words that follow
// "longer than" in a tooltip, and advice on how to read the chart.
const REFERENCES = {
  peers: ["its peers in the same step", "its peers", "Its peers do the same work. A dark row is a slow rank, and dots are pauses."],
  earlier: ["its own early steps", "in its early steps", "If all rows darken together, the whole job has changed."],
  stages: ["the other stages", "the median other stage", "A dark band is a stage that has more work than the others."],
};

// Returns a line and a label for each finding, at the step in which it began.
function findingMarks(data, [low, high]) {
  const marks = data.findings
    .map((finding, place) => ({ finding, place, step: data.step_curve.marks[place] }))
    .filter((mark) => mark.step != null).slice(0, MAX_MARKS);
  // A fault begins before its first step, but a hang comes after the last one.
  const xOf = (mark) => (mark.finding.kind === "hang" ? high : Math.min(Math.max(mark.step - 0.5, low), high));
  const annotations = marks.map((mark, line) => {
    const { kind, label, cost_share, waited_ns } = mark.finding;
    const cost = kind === "hang" ? (waited_ns ? ` for ${time(waited_ns)}` : "") : cost_share == null || isNarrow() ? "" : `, ${percent(cost_share)} of the run`;
    const share = (xOf(mark) - low) / (high - low);
    return {
      text: asText(`${mark.place + 1}. ${label}${cost}`), showarrow: false, bgcolor: FAULT, font: { color: "#fff" },
      x: xOf(mark), xanchor: share > 0.7 ? "right" : share > 0.3 && isNarrow() ? "center" : "left",
      yref: "paper", y: 1, yanchor: "bottom", yshift: line * MARK_PIXELS,
    };
  });
  const shapes = marks.map((mark, line) => ({
    type: "line", x0: xOf(mark), x1: xOf(mark), yref: "paper", y0: 0, y1: 1 + (line * MARK_PIXELS) / STEP_CHART_PIXELS,
    line: { color: FAULT, width: 2, dash: "dot" },
  }));
  return { annotations, shapes };
}

function drawStepTime(data) {
  const { first_step, last_step, median_ns, longest_ns, n_warm_up } = data.step_curve;
  const isMerged = first_step.some((step, at) => step !== last_step[at]);
  const [unit, size] = timeUnit(largest(longest_ns));
  const x = first_step.map((step, at) => (step + last_step[at]) / 2);
  const line = (values_ns, colour, describe) => ({
    x, y: values_ns.map((ns) => ns / size), mode: x.length > MAX_POINTS_WITH_DOTS ? "lines" : "lines+markers",
    line: { color: colour, width: 1.5 }, hoverinfo: "text", hovertext: values_ns.map(describe),
  });
  const steps = (at) => `steps ${count(first_step[at])} to ${count(last_step[at])}`;
  const traces = isMerged
    ? [line(longest_ns, COLOURS[4], (ns, at) => `${steps(at)}: the longest takes ${time(ns)}`),
      line(median_ns, COLOURS[0], (ns, at) => `${steps(at)}: the median takes ${time(ns)}`)]
    : [line(median_ns, COLOURS[0], (ns, at) => `step ${count(first_step[at])}: ${time(ns)}`)];
  const view = [first_step[0] - 0.5, last_step.at(-1) + 0.5];
  const marks = findingMarks(data, view);
  const margin = { ...MARGIN, t: MARGIN.t + MARK_PIXELS * marks.shapes.length };
  // With the same margins, a step lies at the same place in this chart and in the next.
  if (data.own_times?.rows.some((row) => row.group)) margin.r = groupMargin();
  const remark = [
    marks.shapes.length ? "Each finding is marked where it began." : "",
    n_warm_up ? `The first ${n_warm_up > 1 ? `${n_warm_up} steps are` : "step is"} left out as warm-up.` : "",
  ];
  const nTicks = maxTicks();
  return draw("step-time", remark.join(" "), traces, {
    ...marks, margin, height: margin.t + STEP_CHART_PIXELS + margin.b, hovermode: "x",
    xaxis: axis("step (number)", { range: view, tickangle: 0, nticks: nTicks, ...(x.length <= nTicks ? { dtick: 1 } : { tickformat: ",d" }) }),
    // The axis starts at zero, so that jitter looks as small as it is.
    yaxis: axis(`step time (${unit})`, { range: [0, (1.15 * largest(longest_ns)) / size] }),
  }, isMerged ? [glyphKey("──", COLOURS[0], `median of each ${count(last_step[0] - first_step[0] + 1)} steps`), glyphKey("──", COLOURS[4], "longest")] : []);
}

function drawOwnTime(data, chosen) {
  const { steps, rows, block, unit_ns, own, excess, darkest_ns, noise_ns, is_sample } = data.own_times;
  const [, than, advice] = REFERENCES[chosen.reference];
  const cells = excess[chosen.reference].flatMap((values, row) =>
    values.flatMap((value, column) => (value < 0 ? [] : [{ row, column, value: value * unit_ns }])));
  const remark = [
    "Own time is what a rank spends outside NCCL.", advice,
    is_sample ? `This is a sample of ${count(steps.length)} steps that favours long ones. Each is drawn up to the next.` : "",
    block > 1 ? `Ranks are merged in blocks of ${block}.` : "",
  ];
  const upTo = block > 1 ? "up to " : "";
  return drawHeat("own-time", remark.filter(Boolean).join(" "), {
    cells, edges: [...steps, steps.at(-1) + 1].map((step) => step - 0.5),
    rows: rows.map((row) => {
      // Where ranks share a row, the mark must name the one that is blamed.
      const [, blamed] = Object.entries(row.blamed).find(([place]) => chosen.findings.includes(data.findings[place])) ?? [];
      return { tick: blamed ?? row.first_rank, group: row.group, isMarked: blamed !== undefined };
    }),
    xTitle: "step (number)", title: "longer by", format: time, darkest: darkest_ns[chosen.reference], noise: noise_ns,
    missing: "step not recorded on this rank",
    describe: ({ row, column, value }) =>
      asText(`rank${block > 1 ? "s" : ""} ${rows[row].label}${rows[row].host && ` (${rows[row].host})`}, step ${count(steps[column])}`) +
      `<br>own time ${upTo}${time(own[row][column] * unit_ns)}<br>${value ? upTo + time(value) : "no"} longer than ${than}`,
  });
}
