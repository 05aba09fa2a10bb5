// Scenarios: edit one beside a preview of its list. Nothing is served until it is saved.

import { createArmForm, listActiveArms } from "./arms.js";
import { describeChanges, isEqual, mergeChanges } from "./changes.js";
import {
  createChip,
  createCommandPrompt,
  createElement,
  createItemRow,
  createListRow,
  createNoItemsPrompt,
  fetchItemLookup,
  fetchJson,
  fetchPreview,
  fetchResponse,
  formatDateTime,
  formatRankerLabel,
  getElement,
  renderList,
  shopper,
} from "./common.js";
import { drawExperiments, REPORT_PARAMETERS } from "./experiment.js";
import { createRuleForms } from "./rules.js";

const UNSAVED = { etag: null, body: {}, revisions: [], experiments: [] };

let enqueueUpdate, scenarioName, modelVersions;
let stored = UNSAVED; // the server's latest revision, with the scenario's history
let base = UNSAVED; // the revision from which the draft started
let draft = {};
let hasSourceError = false,
  previewProblem = "";

const getScenarioPath = (suffix = "") => `v1/scenarios/${encodeURIComponent(scenarioName)}${suffix}`;
const isEdited = () => hasSourceError || !isEqual(draft, base.body);
const getRunningExperiment = () => stored.experiments.find(({ end }) => end == null);
const showError = (message) => (getElement("refusal").textContent = message);
const confirmDiscard = () => !isEdited() || confirm(`Discard your unsaved edits of ${scenarioName}?`);

// Return whether saving `scenario` would end the running experiment, or start one.
function changesExperiment(scenario) {
  const running = getRunningExperiment();
  if (!running) return listActiveArms(scenario).length > 1;
  return (
    !isEqual(scenario.arms, running.arms) ||
    (scenario.control ?? running.control) !== running.control ||
    (scenario.primary_metric ?? "click_through") !== running.primary_metric
  );
}

const confirmExperimentEnd = (scenario) =>
  !getRunningExperiment() ||
  !changesExperiment(scenario) ||
  confirm("This ends the running experiment. Its report stays readable. Go on?");

const confirmPreviewProblem = () => !previewProblem || confirm(`The preview says: ${previewProblem}. Save anyway?`);

// Send a change that is valid only for the revision on screen, and continue from its result.
async function sendChange(method, suffix, body) {
  const headers = base.etag ? { "If-Match": base.etag } : { "If-None-Match": "*" };
  getElement("scenario").inert = true; // the response replaces the draft, so an edit made meanwhile would be lost
  try {
    const response = await fetchResponse(getScenarioPath(suffix), body, { method, headers });
    stored = method === "DELETE" ? UNSAVED : await fetchHistory(response);
    loadDraft(stored.body);
  } finally {
    getElement("scenario").inert = false;
  }
}

const createHandler = (applyChange) => () =>
  enqueueUpdate(async () => {
    showError("");
    await Promise.try(applyChange).catch((error) =>
      showError(error.status === 412 ? "Not saved, because someone else has changed this scenario." : error.message),
    );
  });

function readSource() {
  hasSourceError = true;
  const parsedSource = JSON.parse(getElement("source").value);
  if (parsedSource?.constructor !== Object) throw new Error("A scenario is a JSON object.");
  [draft, hasSourceError] = [parsedSource, false];
  drawForms();
}

async function finishExperiment() {
  const arm = getElement("winner").value;
  if (confirm(`End the experiment, and serve ${arm} to everyone?`)) await sendChange("POST", "/finish", { arm });
}

async function deleteScenario() {
  if (!confirm(`Delete ${scenarioName}? Requests that name it will fail.`)) return;
  await sendChange("DELETE", "");
  scenarioName = undefined;
  history.replaceState(null, "", "#scenarios");
}

export function setUpScenarios(enqueue) {
  enqueueUpdate = enqueue;
  getElement("scenario-form").onsubmit = (event) => {
    event.preventDefault();
    location.hash = `scenarios?${new URLSearchParams({ name: event.target.elements.name.value.trim() })}`;
    event.target.reset();
  };
  const clickHandlers = {
    save: () => confirmPreviewProblem() && confirmExperimentEnd(draft) && sendChange("PUT", "", draft),
    discard: () => loadDraft(stored.body),
    delete: deleteScenario,
    finish: finishExperiment,
    "load-theirs": () => loadDraft(stored.body),
    "merge-mine": () => loadDraft(stored.etag ? mergeChanges(base.body, draft, stored.body) : draft),
  };
  for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).onclick = createHandler(handler);
  getElement("source").oninput = () => {
    hasSourceError = true; // until the text is parsed, so that a redraw in the meantime does not replace it
    createHandler(readSource)();
  };
  getElement("arm").onchange = () => enqueueUpdate(() => drawRules());
  for (const id of ["preview-user", "preview-anchor", "winner", ...REPORT_PARAMETERS.map((name) => `report-${name}`)])
    getElement(id).oninput = () => enqueueUpdate();
  addEventListener("beforeunload", (event) => isEdited() && event.preventDefault());
}

// Start editing `scenario`, on the basis of the stored revision.
function loadDraft(scenario) {
  [base, draft, hasSourceError] = [stored, structuredClone(scenario), false];
  drawSource();
  drawForms();
}

function drawSource() {
  getElement("source").value = JSON.stringify(draft, null, 2);
}

const onChange = createHandler(drawSource);

function drawForms(selectedArm) {
  const callbacks = {
    onChange,
    redrawRules: (oldName, newName) => onChange(drawRules(getElement("arm").value === oldName ? newName : undefined)),
    redrawForms: (arm) => onChange(drawForms(arm)),
  };
  getElement("arm-form").replaceChildren(...createArmForm(draft, getRunningExperiment()?.control, callbacks));
  drawRules(selectedArm);
}

function drawRules(selectedArm = getElement("arm").value) {
  const arms = Object.keys(draft.arms ?? {}),
    arm = arms.includes(selectedArm) ? selectedArm : "";
  getElement("arm").replaceChildren(
    new Option("Rules of all arms", ""),
    ...arms.map((armName) => new Option(`Rules of arm ${armName}`, armName)),
  );
  Object.assign(getElement("arm"), { value: arm, hidden: !arms.length });
  getElement("rules").replaceChildren(...createRuleForms(arm ? draft.arms[arm] : draft, modelVersions, onChange));
}

async function drawPreview(status) {
  const user_id = getElement("preview-user").value.trim(),
    anchor = getElement("preview-anchor").value.trim();
  const request = {
    scenario: scenarioName,
    ...(user_id ? { user_id } : shopper.getRequestFields()),
    anchors: anchor ? [anchor] : undefined,
    explain: true,
  };
  const result = await fetchPreview(request, { scenario: draft, arm: getElement("arm").value });
  const getItem = await fetchItemLookup(result.items.map((item) => item.item_id));
  const rows = result.items.map(({ item_id: id, channel }, position) => {
    const explanation = result.explain?.find(({ item_id }) => item_id === id);
    const note = [getItem(id).title !== id && id, ...(explanation?.rules ?? [])].filter(Boolean).join(" · ");
    const row = createItemRow(getItem(id), note, createChip(channel));
    row.title = explanation?.sentence ?? "";
    row.prepend(createElement("small", { className: "position" }, `${position}`));
    return row;
  });
  renderList(getElement("previewed"), rows, result.error ?? (status.items ? "No item passes." : createNoItemsPrompt()));
  getElement("preview-warnings").textContent = (result.warnings ?? []).join(" · ");
  previewProblem =
    result.warnings?.join("; ") ?? (rows.length || result.error || !status.items ? "" : "no item passes");
  getElement("preview-by").textContent = [result.arm && `arm ${result.arm}`, formatRankerLabel(result)]
    .filter(Boolean)
    .join(", ");
}

function drawRevisions() {
  const rows = stored.revisions.map(({ revision, time, scenario }, index) => {
    const previous = stored.revisions[index + 1];
    const changes = previous?.scenario ? describeChanges(previous.scenario, scenario) : ["created"];
    const restore = () =>
      confirmDiscard() && confirmExperimentEnd(scenario) && sendChange("POST", "/restore", { revision });
    const button = createElement(
      "button",
      { className: "quiet", value: revision, onclick: createHandler(restore) },
      "Restore",
    );
    return createListRow(
      revision,
      formatDateTime(time),
      changes.join("; ") || "no change",
      index && scenario ? button : null,
    );
  });
  renderList(getElement("revisions"), rows, "It has not been saved yet.");
}

function describeRemoteChanges() {
  if (!stored.etag) return ["The scenario was deleted."];
  const finished = stored.experiments.find(
    ({ id, winner }) => winner && base.experiments.some((old) => old.id === id && !old.end),
  );
  const lines = finished ? [`The experiment was finished with ${finished.winner}.`] : [];
  lines.push(...describeChanges(base.body, stored.body));
  mergeChanges(base.body, draft, stored.body, (conflict) => lines.push(conflict));
  return lines;
}

function drawEditorState() {
  const hasConflict = stored.etag !== base.etag;
  getElement("scenario-name").textContent = scenarioName;
  getElement("scenario-state").textContent = isEdited() || !stored.etag ? "not saved" : "saved";
  getElement("conflict").hidden = !hasConflict;
  const changes = hasConflict ? describeRemoteChanges() : [];
  renderList(
    getElement("their-changes"),
    changes.map((text) => createListRow(text, text)),
    "They changed no field.",
  );
  const startsExperiment = changesExperiment(draft) && listActiveArms(draft).length > 1;
  const startLabel = `Save and start ${getRunningExperiment() ? "a new" : "the"} experiment`;
  getElement("save").textContent = startsExperiment ? startLabel : "Save";
  getElement("save").disabled = hasConflict || hasSourceError || (!isEdited() && Boolean(stored.etag));
  getElement("discard").disabled = !isEdited();
  getElement("delete").disabled = !stored.etag;
  getElement("finish").disabled = isEdited() || !getElement("winner").value;
  getElement("finish-hint").hidden = !isEdited();
  getElement("forms").inert = hasSourceError; // a change there would replace the text that is being typed
}

async function fetchHistory({ body, headers }) {
  const etag = headers.get("ETag");
  if (etag === stored.etag) return stored;
  const lists = await Promise.all(["/revisions", "/experiments"].map((suffix) => fetchJson(getScenarioPath(suffix))));
  return Object.assign({ etag, body }, ...lists);
}

function drawScenarioNames(names) {
  const links = names.map((name) =>
    createElement(
      "a",
      { className: "chip", href: `#scenarios?${new URLSearchParams({ name })}`, ariaCurrent: name === scenarioName },
      name,
    ),
  );
  renderList(
    getElement("scenario-names"),
    links,
    createCommandPrompt("No scenarios yet. Name one here, or keep them in a file:", "scenarios --apply FILE"),
  );
}

export async function drawScenarios(query, status) {
  const names = Object.keys((await fetchJson("v1/scenarios")).scenarios);
  const selectedName = query.name || scenarioName || names[0];
  modelVersions = status.models.map(({ version }) => version);
  if (selectedName !== scenarioName) {
    if (confirmDiscard()) {
      [scenarioName, stored] = [selectedName, UNSAVED];
      showError("");
      loadDraft({});
    } else history.replaceState(null, "", `#scenarios?${new URLSearchParams({ name: scenarioName })}`);
  }
  drawScenarioNames(names);
  getElement("scenario").hidden = !scenarioName;
  if (!scenarioName) return;

  stored = names.includes(scenarioName) ? await fetchHistory(await fetchResponse(getScenarioPath())) : UNSAVED;
  if (stored.etag !== base.etag && !isEdited()) loadDraft(stored.body);
  drawEditorState();
  drawRevisions();
  drawExperiments(stored.etag && scenarioName, stored.experiments);
  await drawPreview(status);
}
