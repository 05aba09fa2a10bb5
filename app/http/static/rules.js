// Forms for a scenario's list, pins, boosts and filter. Each form mutates its object and then calls `onChange`.

import {
  createEditableList,
  createElement,
  createInput,
  createSelect,
  fetchItemLookup,
  getElement,
  hasIdOrTitle,
  searchItems,
} from "./common.js";
import { createConditionList } from "./conditions.js";

const FIELD_EFFECTS = { power: "odds × its number, to the power", half_life: "odds halve with its age, every" };
const STRATEGIES = ["next", "similar", "together", "again", "trending", "new"];

function createPeriodInputs(rule, onChange) {
  return ["from", "until"].map((bound) =>
    createInput(`${bound} YYYY-MM-DD`, rule[bound], (text) => onChange((rule[bound] = text || undefined)), {
      ariaLabel: bound,
    }),
  );
}

// Return the id of the item that has exactly this id or title, if there is one.
async function suggestItems(text) {
  const ids = text ? await searchItems(text, 8) : [];
  const getItem = await fetchItemLookup(ids);
  getElement("suggested").replaceChildren(...ids.map((id) => new Option(getItem(id).title, id)));
  return ids.find((id) => hasIdOrTitle(getItem(id), text));
}

function createListFields(rules, modelVersions, onChange) {
  const createSetter = (field) => (value) => onChange((rules[field] = value || undefined));
  const createChoice = (label, field, values) => {
    const choices = [["", `${label}: default`], ...values.filter(Boolean).map((value) => [value, value])];
    return createSelect(label, Object.fromEntries(choices), rules[field] ?? "", createSetter(field));
  };
  return createElement(
    "div",
    { className: "rule list-fields" },
    createChoice("Strategy", "strategy", STRATEGIES),
    createChoice("Model", "model", ["recall", ...modelVersions, rules.model]),
    createChoice("Objective", "objective", ["click", "purchase", "revenue"]),
    createInput("Length", rules.n, createSetter("n"), { type: "number", min: 1 }),
    createInput("Attributes in results, such as title, price", rules.fields?.join(", "), (text) => {
      const names = text
        .split(",")
        .map((name) => name.trim())
        .filter(Boolean);
      createSetter("fields")(names.length && names);
    }),
  );
}

// `rules` is a scenario, or one of its arms.
export function createRuleForms(rules, modelVersions, onChange) {
  const storeRule = (name, value) => onChange((rules[name] = Object.keys(value).length ? value : undefined));
  const pins = [...(rules.pin ?? [])],
    [boosts, fieldBoosts] = [false, true].map((hasField) =>
      (rules.boost ?? []).filter((boost) => "field" in boost === hasField),
    );
  const storePins = () => storeRule("pin", pins),
    storeBoosts = () => storeRule("boost", [...boosts, ...fieldBoosts]);

  const createPinFields = (pin) => {
    const item = createInput("Item's id, or title", pin.item_id, (text) => storePins((pin.item_id = text)));
    item.setAttribute("list", "suggested");
    item.addEventListener("input", async () => {
      const text = item.value;
      const id = await suggestItems(text.trim()).catch(() => {}); // the status banner reports outages
      if (id && item.value === text) storePins((pin.item_id = id));
    });
    const position = createInput(
      "Position, from 0",
      pin.position ?? 0,
      (number) => storePins((pin.position = number)),
      { type: "number", min: 0 },
    );
    return [item, position, ...createPeriodInputs(pin, storePins)];
  };
  const createBoostFields = (boost) => [
    createConditionList(boost.where ?? {}, (where) => storeBoosts((boost.where = where))),
    createElement("span", {}, "Odds ×"),
    createInput("Factor", boost.by, (number) => storeBoosts((boost.by = number)), {
      type: "number",
      min: 0,
      step: "any",
    }),
    ...createPeriodInputs(boost, storeBoosts),
  ];
  const createFieldBoostFields = (boost) => {
    const power = createInput("Power", boost.power ?? 0.5, storeAmount, { type: "number", step: "any" });
    const halfLife = createInput("Half-life, such as 6h", boost.half_life ?? "7d", storeAmount);
    const effect = createSelect("Effect", FIELD_EFFECTS, "half_life" in boost ? "half_life" : "power", storeAmount);
    const updateVisibility = () => (halfLife.hidden = !(power.hidden = effect.value !== "power"));
    function storeAmount() {
      for (const name of Object.keys(FIELD_EFFECTS)) delete boost[name];
      boost[effect.value] = effect.value === "power" ? power.valueAsNumber : halfLife.value;
      updateVisibility();
      storeBoosts();
    }
    updateVisibility();
    return [
      createInput("Attribute, such as margin", boost.field, (name) => storeBoosts((boost.field = name))),
      effect,
      power,
      halfLife,
      ...createPeriodInputs(boost, storeBoosts),
      createConditionList(boost.where ?? {}, (where) => storeBoosts((boost.where = where))),
    ];
  };
  const createHeading = (title, note) => createElement("h3", {}, title, " ", createElement("small", {}, note));
  return [
    createHeading("List", ""),
    createListFields(rules, modelVersions, onChange),
    createHeading("Pins", "an item and its position, from 0"),
    createEditableList(pins, "pin", () => ({ item_id: "", position: pins.length }), createPinFields, storePins),
    createHeading("Boosts", "a factor below 1 buries the items"),
    createEditableList(boosts, "boost", () => ({ where: { category: "" }, by: 2 }), createBoostFields, storeBoosts),
    createEditableList(
      fieldBoosts,
      "number or age boost",
      () => ({ field: "", power: 0.5 }),
      createFieldBoostFields,
      storeBoosts,
    ),
    createHeading(
      "Filter",
      "all must hold, and one of any alternatives; several “is” of one attribute mean any of them",
    ),
    createConditionList(rules.filter ?? {}, (filter) => storeRule("filter", filter)),
  ];
}
