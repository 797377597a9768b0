// The table of operations.
"use strict";

// Says why a row's times deserve less trust. It is empty for a row that the GPU timed in full.
function doubtOf(row) {
  const doubts = [];
  if (row.timed < row.calls) doubts.push(row.timed ? `only ${count(row.timed)} timed` : "none timed");
  if (row.timing === "host") doubts.push("host's clock");
  if (row.timing === "mixed") doubts.push("partly host's clock");
  return doubts.join(", ");
}

function drawTable(data, chosen) {
  const rows = data.rows.filter((row) => chosen.has(row.comm, row.func));
  const share = (value) => (value == null ? "-" : `${Math.round(100 * value)}%`);
  const rate = (value) => (value == null ? "-" : `${digits(value)} GB/s`);
  const labels = ["step", "region"].filter((label) => rows.some((row) => row[label] != null));
  const hasDoubts = rows.some(doubtOf);
  const columns = [
    ["communicator", (row) => row.comm, "text"],
    ["operation", (row) => row.func ?? "Unknown", "text"],
    ...labels.map((label) => [label, (row) => String(row[label] ?? "-"), "text"]),
    ["size", (row) => (row.bytes === row.min_bytes ? "" : "up to ") + bytes(row.bytes)],
    ["calls", (row) => count(row.calls)],
    ...(hasDoubts ? [["caution", doubtOf, "text"]] : []),
    ["p50", (row) => time(row.p50_ns)],
    ["p99", (row) => time(row.p99_ns)],
    ["waiting", (row) => share(row.waiting_share)],
    ["transfer", (row) => time(row.transfer_p50_ns)],
    ["busbw", (row) => rate(row.transfer_busbw_gb_per_s)],
    ["algorithm", (row) => [row.algo, row.proto].filter(Boolean).join("/") || "-", "text"],
  ];
  const heading = columns.map(([title, , className = ""]) => element("th", { className, scope: "col" }, title));
  const lines = rows.map((row) => element("tr", { className: doubtOf(row) ? "untrusted" : "" },
    ...columns.map(([, cell, className = ""]) => element("td", { className }, cell(row)))));
  byId("operations-table").replaceChildren(element("thead", {}, element("tr", {}, ...heading)), element("tbody", {}, ...lines));
  byId("operations-remark").textContent = [
    `The table has ${counted(rows.length, "row")}, and those that took most time come first.`,
    data.n_rows > data.rows.length ? `The page holds only ${count(data.rows.length)} of the report's ${count(data.n_rows)} rows.` : "",
    hasDoubts ? "In a shaded row, some calls have no trusted time from the GPU. Calls that were not timed enter no statistic." : "",
  ].join(" ");
}
