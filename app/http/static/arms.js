// The form for a scenario's arms, their shares, the control and the primary metric. It mutates the draft.

import { createElement, createInput, createSelect } from "./common.js";

export const METRIC_LABELS = {
  click_through: "Click-through",
  orders_per_visitor: "Orders per visitor",
  revenue_per_visitor: "Revenue per visitor",
};
const MAX_ARMS = 20;

export const listActiveArms = (scenario) =>
  Object.keys(scenario.arms ?? {}).filter((name) => scenario.arms[name]?.share > 0);

function setEqualShares(arms) {
  for (const arm of Object.values(arms)) arm.share = Math.round(10_000 / Object.keys(arms).length) / 10_000;
}

function addArm(draft) {
  if (!Object.keys(draft.arms ?? {}).length) Object.assign(draft, { arms: { control: {} }, control: "control" });
  const name = [..."bcdefghijklmnopqrstuvwxyz"].find((letter) => !Object.hasOwn(draft.arms, letter));
  draft.arms[name] = {};
  setEqualShares(draft.arms);
  return name;
}

function removeArm(draft, name) {
  delete draft.arms[name];
  if (draft.control === name) draft.control = Object.keys(draft.arms)[0];
  setEqualShares(draft.arms);
  if (!Object.keys(draft.arms).length) for (const field of ["arms", "control", "primary_metric"]) delete draft[field];
}

// `redrawRules` follows a rename, and `redrawForms` any change of the list of arms.
function createArmRow(draft, initialName, control, { onChange, redrawRules, redrawForms }) {
  let name = initialName;
  const controlInput = createElement("input", {
    type: "radio",
    name: "control",
    checked: name === control,
    onchange: () => onChange((draft.control = name)),
  });
  const nameInput = createInput("Arm's name", name, (text) => {
    const newName = text.trim();
    const isInvalid = !newName || (newName !== name && Object.hasOwn(draft.arms, newName));
    nameInput.setCustomValidity(isInvalid ? "Each arm needs a name of its own." : "");
    if (!nameInput.reportValidity()) return;
    draft.arms = Object.fromEntries(
      Object.entries(draft.arms).map(([key, arm]) => [key === name ? newName : key, arm]),
    );
    if (controlInput.checked) draft.control = newName;
    redrawRules(name, (name = newName));
  });
  nameInput.onblur = () => nameInput.setCustomValidity("", (nameInput.value = name));
  const shareInput = createInput(
    "Share in percent",
    Number((100 * draft.arms[name].share).toFixed(4)),
    (percent) => onChange((draft.arms[name].share = Number((percent / 100).toFixed(6)) || 0)),
    { type: "number", min: 0, max: 100, step: "any" },
  );
  const removeButton = createElement(
    "button",
    {
      type: "button",
      className: "quiet",
      ariaLabel: "Remove this arm",
      onclick: () => redrawForms(removeArm(draft, name)),
    },
    "×",
  );
  const controlLabel = createElement("label", {}, controlInput, " control");
  return createElement("div", { className: "rule arm" }, nameInput, shareInput, "%", controlLabel, removeButton);
}

// `runningControl` is the control of the running experiment, if there is one.
export function createArmForm(draft, runningControl, callbacks) {
  const names = Object.keys(draft.arms ?? {});
  const control = [draft.control, runningControl, "control", names[0]].find((name) => names.includes(name));
  const addButton = createElement(
    "button",
    { type: "button", className: "quiet", disabled: names.length >= MAX_ARMS },
    names.length ? "Add an arm" : "Add arms",
  );
  addButton.onclick = () => callbacks.redrawForms(addArm(draft));
  const metricSelect = createSelect(
    "Primary metric",
    METRIC_LABELS,
    draft.primary_metric ?? "click_through",
    (metric) => callbacks.onChange((draft.primary_metric = metric)),
  );
  return [
    ...names.map((name) => createArmRow(draft, name, control, callbacks)),
    createElement(
      "div",
      { className: "rule" },
      addButton,
      names.length ? createElement("label", { className: "wide" }, "Decided by", metricSelect) : null,
    ),
  ];
}
