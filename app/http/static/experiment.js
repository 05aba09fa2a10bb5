// A scenario's experiments: the report of the selected one, and the controls that finish the running one.

import { METRIC_LABELS } from "./arms.js";
import { fetchJson, formatDateTime, getElement, renderList, renderTable } from "./common.js";
import { createIntervalPlot } from "./plots.js";

const createFormatter = (options) => (value) => value.toLocaleString("en", options);
const formatInteger = createFormatter({ maximumFractionDigits: 0 }),
  formatDecimal = createFormatter({ maximumSignificantDigits: 3 });
const formatPercent = createFormatter({ style: "percent", maximumSignificantDigits: 3 });
const formatSignedPercent = createFormatter({ style: "percent", maximumFractionDigits: 0, signDisplay: "always" });
const MIN_POLL_INTERVAL_MS = 3000,
  POLL_INTERVAL_FACTOR = 10; // a large shop's report uses every core for seconds

export const REPORT_PARAMETERS = ["experiment", "from", "to", "currency"];

let currentQuery,
  drawnExperiments,
  nextPollAt = 0;

function formatLift(estimate) {
  if (estimate?.value == null) return "";
  return `, ${formatSignedPercent(estimate.value)}${estimate.low == null ? "" : ` (${formatSignedPercent(estimate.low)} to ${formatSignedPercent(estimate.high)})`}`;
}

function drawCurrencyChoices(currencies) {
  const select = getElement("report-currency");
  const options = [
    new Option("Main currency", ""),
    ...currencies.filter(Boolean).map((code) => new Option(code, code)),
  ];
  if (options.length !== select.length) select.replaceChildren(...options);
  select.hidden = currencies.length < 2;
}

function drawReport({ arms = {}, summary, verdict, warnings = [], control, primary_metric, currency }) {
  const entries = Object.entries(arms).sort(([left], [right]) => (right === control) - (left === control)),
    activeArms = entries.filter(([, arm]) => arm.visitors);
  const className = { better: "good", worse: "bad" }[verdict] ?? "";
  Object.assign(getElement("verdict"), { textContent: summary, className });
  getElement("report-warnings").textContent = warnings.join(" ");
  const currencies = Object.keys(entries[0]?.[1].revenue_by_currency ?? {});
  if (entries.length) drawCurrencyChoices(currencies);
  const rows = entries.map(([name, arm]) => [
    name,
    ...["visitors", "lists", "clicks", "orders"].map((field) => formatInteger(arm[field])),
    ...currencies.map((code) => formatInteger(arm.revenue_by_currency[code])),
  ]);
  renderTable(
    getElement("arms"),
    ["Arm", "Visitors", "Lists", "Clicks", "Orders", ...currencies.map((code) => `Revenue ${code}`)],
    rows,
    "",
  );
  const plots = Object.entries(METRIC_LABELS).map(([metric, label]) => {
    const format = metric === "click_through" ? formatPercent : formatDecimal;
    const estimates = activeArms.map(([name, arm]) => ({
      value: arm[metric].value,
      low: arm[metric].low ?? arm[metric].value,
      high: arm[metric].high ?? arm[metric].value,
      label: `${name.slice(0, 20)}: ${format(arm[metric].value)}${formatLift(arm.lift?.[metric])}`,
    }));
    const title = metric === "revenue_per_visitor" && currency ? `${label}, ${currency}` : label;
    const note = metric === primary_metric ? "decides · 95% intervals" : "95% intervals";
    return activeArms.length && createIntervalPlot(title, note, estimates, format);
  });
  getElement("arm-plots").hidden = !activeArms.length;
  if (activeArms.length) renderList(getElement("arm-plots"), plots);
}

function describeExperiment({ start, end, winner, arms }, index) {
  const state = end == null ? "running" : winner ? `finished with ${winner}` : "ended";
  const shares = Object.entries(arms).map(([name, { share }]) => `${name} ${formatPercent(share)}`);
  return `#${index} ${state} · ${formatDateTime(start)} · ${shares.join(", ")}`;
}

function drawExperimentChoices(experiments) {
  const selectedId = getElement("report-experiment").value;
  getElement("report-experiment").replaceChildren(
    ...experiments.map(
      (experiment, index) => new Option(describeExperiment(experiment, experiments.length - index), experiment.id),
    ),
    new Option("All traffic", "all"),
  );
  if (experiments.length && experiments[0].id === drawnExperiments?.[0]?.id)
    getElement("report-experiment").value = selectedId;
  const runningArms = Object.keys(experiments.find(({ end }) => end == null)?.arms ?? {});
  getElement("winner").replaceChildren(new Option("choose", ""), ...runningArms.map((arm) => new Option(arm, arm)));
  getElement("report-currency").replaceChildren();
  [drawnExperiments, nextPollAt] = [experiments, 0];
}

// The caller does not await this function: the report is drawn when the response arrives.
export async function drawExperiments(scenario, experiments) {
  getElement("experiment").hidden = !scenario;
  if (experiments !== drawnExperiments) drawExperimentChoices(experiments);
  const parameters = Object.fromEntries(REPORT_PARAMETERS.map((name) => [name, getElement(`report-${name}`).value]));
  getElement("finish-form").hidden = !experiments.some(({ id, end }) => id === parameters.experiment && end == null);
  const query = `${new URLSearchParams({ scenario, ...parameters })}`;
  if (!scenario || (query === currentQuery && Date.now() < nextPollAt)) return;
  if (query !== currentQuery) drawReport({ summary: "Counting…" });
  [currentQuery, nextPollAt] = [query, Infinity];
  const startedAt = Date.now();
  const report = await fetchJson(`v1/report?${query}`).catch((error) => ({ summary: error.message }));
  if (query !== currentQuery) return;
  nextPollAt = Date.now() + Math.max(MIN_POLL_INTERVAL_MS, POLL_INTERVAL_FACTOR * (Date.now() - startedAt));
  drawReport(report);
}
