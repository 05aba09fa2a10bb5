// The two plot types: a time series, and estimates with confidence intervals.

import { createElement, formatCount } from "./common.js";

export const formatTime = (timestampMs) => new Date(timestampMs).toLocaleTimeString([], { hour12: false });

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function roundUpAxisLimit(maxValue) {
  const unit = 10 ** Math.floor(Math.log10(maxValue));
  return unit * [1, 2, 4, 6, 10].find((step) => step * unit >= maxValue * 0.999);
}

function createPlotPanel(title, note, height, ...shapes) {
  const svg = createSvgElement(
    "svg",
    { class: "plot", viewBox: `0 0 336 ${height}`, role: "img", "aria-label": title },
    ...shapes,
  );
  return createElement(
    "div",
    { className: "panel" },
    createElement("h2", {}, title, createElement("small", {}, note)),
    svg,
  );
}

// `missingLabel` is displayed when the latest point has no value.
export function createTimePlot(points, name, title, format, missingLabel) {
  const axisMax = roundUpAxisLimit(
    Math.max(...points.map((point) => point[name] ?? 0)) || (format === formatCount ? 2 : 1),
  );
  const end = points.at(-1).time,
    start = Math.min(points[0].time, end - 60);
  const scaleX = (time) => 46 + (286 * (time - start)) / (end - start),
    scaleY = (value) => 92 - (84 * value) / axisMax;
  // The line breaks where a value is missing.
  const pathSegments = points.map(({ time, [name]: value }, pointIndex) =>
    value == null ? "" : `${points[pointIndex - 1]?.[name] == null ? "M" : "L"}${scaleX(time)} ${scaleY(value)}h0`,
  );
  const grid = [0, axisMax / 2, axisMax].flatMap((value) => [
    createSvgElement("line", { x1: 46, x2: 332, y1: scaleY(value), y2: scaleY(value) }),
    createSvgElement("text", { x: 40, y: scaleY(value) + 3, "text-anchor": "end" }, format(value)),
  ]);
  const timeLabels = [
    [start, "start"],
    [end, "end"],
  ].map(([time, anchor]) =>
    createSvgElement("text", { x: scaleX(time), y: 107, "text-anchor": anchor }, formatTime(1000 * time)),
  );
  const latest = points.at(-1)[name];
  return createPlotPanel(
    title,
    latest == null ? missingLabel : format(latest),
    110,
    ...grid,
    ...timeLabels,
    createSvgElement("path", { d: pathSegments.join("") }),
  );
}

// Each of `rows` has a `label`, and a `value` between `low` and `high`.
export function createIntervalPlot(title, note, rows, format) {
  const minValue = Math.min(...rows.map((row) => row.low)),
    axisMin = minValue < 0 ? -roundUpAxisLimit(-minValue) : 0;
  const axisMax = roundUpAxisLimit(Math.max(...rows.map((row) => row.high), 0) || 1),
    height = 34 * rows.length + 20;
  const scaleX = (value) => 6 + (324 * (value - axisMin)) / (axisMax - axisMin);
  const grid = [
    [axisMin, "start"],
    [(axisMin + axisMax) / 2, "middle"],
    [axisMax, "end"],
  ].flatMap(([value, anchor]) => [
    createSvgElement("line", { x1: scaleX(value), x2: scaleX(value), y1: 0, y2: height - 16 }),
    createSvgElement("text", { x: scaleX(value), y: height - 3, "text-anchor": anchor }, format(value)),
  ]);
  const marks = rows.flatMap(({ label, value, low, high }, rowIndex) => [
    createSvgElement("text", { x: 10, y: 34 * rowIndex + 13, class: "label" }, label),
    createSvgElement("path", { d: `M${scaleX(low)} ${34 * rowIndex + 24}H${scaleX(high)}` }),
    createSvgElement("circle", { cx: scaleX(value), cy: 34 * rowIndex + 24, r: 4 }),
  ]);
  return createPlotPanel(title, note, height, ...grid, ...marks);
}
