// Small helpers for numbers, units and text.
"use strict";

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const median = (values) => Float64Array.from(values).sort()[(values.length - 1) >> 1];
// Formats a number with three significant digits, or a tiny one with an exponent.
const digits = (value) => (value && Math.abs(value) < 1e-3 ? value.toExponential(1) : String(Number(value.toPrecision(3))));

// Plotly reads some HTML in its labels, so text from a trace must go through `asText`.
const asText = (text) => String(text).replace(/[&<>%]/g, (c) => `&#${c.charCodeAt(0)};`);
// Turns one of Plotly's labels back into plain text.
const fromLabel = (label) => label.replaceAll("<br>", ". ").replace(/&#(\d+);/g, (_, code) => String.fromCharCode(code));
const shortened = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

// Returns the largest of the [name, size] pairs in `units` that the value reaches, or else the
// first.
function unitOf(value, units) {
  return units.findLast(([, size]) => Math.abs(value) >= size) ?? units[0];
}
const timeUnit = (ns) => unitOf(ns, [["ns", 1], ["µs", 1e3], ["ms", 1e6], ["s", 1e9]]);
const byteUnit = (n) => unitOf(n, ["B", "KiB", "MiB", "GiB", "TiB"].map((u, i) => [u, 1024 ** i]));
const inUnit = (value, [unit, size]) => `${digits(value / size)} ${unit}`;
const time = (ns) => (ns == null ? "-" : inUnit(ns, timeUnit(ns)));
const bytes = (n) => (n == null ? "-" : inUnit(n, byteUnit(n)));
const count = (n) => n.toLocaleString("en");
const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const percent = (share) => `${share >= 0.095 ? Math.round(100 * share) : (100 * share).toFixed(1)}%`;
const range = (n) => Array.from({ length: n }, (_, i) => i);

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    groups.has(name) ? groups.get(name).push(item) : groups.set(name, [item]);
  }
  return groups;
}
