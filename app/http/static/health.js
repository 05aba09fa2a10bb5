// Health: plots, models, click-through, roles and rejected records.
import {
  createChip,
  createCommandPrompt,
  createElement,
  createItemLink,
  fetchJson,
  formatCount,
  formatDateTime,
  getElement,
  renderList,
  renderTable,
} from "./common.js";
import { createTimePlot, formatTime } from "./plots.js";

const formatDuration = (seconds) => (seconds < 1 ? `${formatCount(1000 * seconds)} ms` : `${formatCount(seconds)} s`);
const formatBytes = (byteCount) =>
  byteCount < 1e9 ? `${Math.round(byteCount / 1e6)} MB` : `${formatCount(byteCount / 1e9)} GB`;
const PLOTS = [
  ["events", "Events per second", formatCount],
  ["lag", "Lag, unread records", formatCount],
  ["freshness", "Click to neighbours, p90", formatDuration],
  ["results", "Results per second", formatCount],
  ["stale_rows", "Stale rows", formatCount],
  ["latency", "Request latency, p90", formatDuration],
];

export async function drawHealth(_, status) {
  const points = await fetchJson("dashboard/pulse"),
    isRedisAvailable = status.stale_rows != null;
  const plots = points.length
    ? PLOTS.map((plotConfig) =>
        createTimePlot(
          points,
          ...plotConfig,
          isRedisAvailable && plotConfig[2] === formatDuration ? "no traffic" : "unknown",
        ),
      )
    : [];
  renderList(getElement("plots"), plots, "Collecting the first figures.");
  const models = status.models
    .toReversed()
    .slice(0, 8)
    .map(({ version, in_service, created, events, mrr, error }) => [
      createElement("span", {}, version, " ", in_service ? createChip("in service") : null),
      ...(error ? [error] : [formatDateTime(created), formatCount(events), mrr.new.toFixed(3), mrr.recall.toFixed(3)]),
    ]);
  renderTable(
    getElement("models"),
    ["Version", "Trained", "Events", "Score", "Recall order"],
    models,
    createCommandPrompt("No model yet, so results come in recall order. Train one:", "train"),
  );

  const clickThroughRows = status.click_through.map(({ model, channel, shown, clicked }) => [
    channel ? "" : model,
    channel ? createChip(channel) : "whole lists",
    formatCount(shown),
    formatCount(clicked),
    `${((100 * clicked) / shown).toFixed(1)}%`,
  ]);
  renderTable(
    getElement("outcomes"),
    ["Model", "Channel", "Shown", "Clicked", "Rate"],
    clickThroughRows,
    isRedisAvailable ? createCommandPrompt("No list has been requested yet. Ask for one:", "recommend") : "Unknown.",
  );

  const { used, needed, limit, days_left } = status.memory ?? {};
  const memoryRows = status.memory
    ? [[formatBytes(used), needed == null ? "too early" : formatBytes(needed), formatBytes(limit)]]
    : [];
  renderTable(getElement("memory"), ["Used", "A full window", "Limit"], memoryRows, "Unknown.");
  getElement("memory-warning").textContent =
    days_left == null ? "" : `At this rate it is full in ${formatCount(days_left)} days.`;

  getElement("suspicious-items-panel").hidden = !status.suspicious_items.length;
  const suspiciousRows = status.suspicious_items.map(({ item_id, visitors, isolated_share }) => [
    createItemLink(item_id, item_id),
    formatCount(visitors),
    `${Math.round(100 * isolated_share)}%`,
  ]);
  renderTable(getElement("suspicious-items"), ["Item", "Visitors in 30 min", "Nothing else"], suspiciousRows, "None.");

  getElement("unknown-types-panel").hidden = !status.unknown_types.length;
  getElement("unknown-types").replaceChildren(
    ...status.unknown_types.slice(0, 50).flatMap((name) => [createChip(name.slice(0, 60)), " "]),
  );

  const roles = Object.values(status.roles)
    .sort((a, b) => a.role.localeCompare(b.role))
    .map(({ role, alive, problems }) => {
      const problemText = alive ? problems.join("; ") : "not running";
      return [role, createElement("span", { className: problemText ? "bad" : "" }, problemText || "working")];
    });
  renderTable(
    getElement("roles"),
    ["Role", "State"],
    roles,
    isRedisAvailable ? createCommandPrompt("None has reported. Start them:", "up") : "Unknown.",
  );

  const rejected = status.lag == null ? null : await fetchJson("dashboard/rejected");
  const records = (rejected ?? []).map(({ time, reason, input }) => [
    formatTime(time),
    reason,
    createElement("code", {}, input.slice(0, 200)),
  ]);
  renderTable(getElement("rejected"), ["Time", "Reason", "Input"], records, rejected ? "None." : "Unknown.");
}
