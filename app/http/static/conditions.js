// The form for a filter, or for a boost's `where`. It calls `setValue` with the new filter after each change.

import { createEditableList, createElement, createInput, createSelect } from "./common.js";

const OPERATORS = {
  in: "is",
  not_in: "is not",
  all: "has all of",
  lt: "<",
  lte: "≤",
  gt: ">",
  gte: "≥",
  exists: "has a value",
  missing: "has no value",
};
const OPERATOR_ALIASES = { eq: "in", ne: "not_in" };
const OPERAND_SOURCES = { value: "the value", anchor: "the anchor’s" };

const isObject = (value) => value?.constructor === Object;

// Return `text` as a number or a boolean if it is written exactly like one, and otherwise unchanged.
function parseValue(text) {
  if (text === "true" || text === "false") return text === "true";
  return Number.isFinite(Number(text)) && String(Number(text)) === text ? Number(text) : text;
}

// Return one row for each value of each condition.
function toRows(filter) {
  return Object.entries(filter).flatMap(([name, condition]) =>
    Object.entries(isObject(condition) && !("anchor" in condition) ? condition : { in: condition }).flatMap(
      ([operator, operand]) => {
        if (operator === "exists")
          return { name, operator: operand ? "exists" : "missing", source: "value", value: "" };
        const row = { name, operator: OPERATOR_ALIASES[operator] ?? operator };
        if (isObject(operand)) return { ...row, source: "anchor", value: operand.anchor };
        return [operand].flat().map((value) => ({ ...row, source: "value", value }));
      },
    ),
  );
}

function toOperator({ name, operator, source, value }) {
  if (operator === "exists" || operator === "missing") return ["exists", operator === "exists"];
  return [operator, source === "anchor" ? { anchor: String(value) || name } : value];
}

// Return the filter of `rows`, and further filters for the rows that can't share an operator with an earlier one.
function toFilters(rows) {
  const filter = Object.create(null);
  const furtherFilters = [];
  for (const row of rows.filter(({ name }) => name)) {
    const [operator, operand] = toOperator(row);
    const condition = (filter[row.name] ??= {});
    if (!(operator in condition)) condition[operator] = operand;
    else if (["in", "not_in", "all"].includes(operator) && !isObject(operand) && !isObject(condition[operator]))
      condition[operator] = [condition[operator], operand].flat();
    else furtherFilters.push({ [row.name]: { [operator]: operand } });
  }
  return [{ ...filter }, furtherFilters];
}

function createRowFields(row, onChange) {
  const createSetter = (field) => (value) => {
    row[field] = value;
    updateVisibility();
    onChange();
  };
  const source = createSelect("Operand", OPERAND_SOURCES, row.source, createSetter("source"));
  const value = createInput("Value", row.value, (text) => createSetter("value")(parseValue(text)));
  function updateVisibility() {
    source.hidden = value.hidden = row.operator === "exists" || row.operator === "missing";
    value.placeholder = row.source === "anchor" ? row.name || "Attribute" : "Value";
  }
  updateVisibility();
  return [
    createInput("Attribute", row.name, createSetter("name"), { placeholder: "Attribute, or item_id" }),
    createSelect("Operator", OPERATORS, row.operator, createSetter("operator")),
    source,
    value,
  ];
}

// The filters under `$and` have no rows, and stay as they are. `isAlternative` hides the button for nested ones.
export function createConditionList({ $and = [], $or = [], ...filter }, setValue, isAlternative = false) {
  const rows = toRows(filter);
  const alternatives = $or.map((alternative) => ({ filter: alternative }));
  function onChange() {
    const [newFilter, furtherFilters] = toFilters(rows);
    const nestedFilters = {
      $and: [...$and, ...furtherFilters],
      $or: alternatives.map((alternative) => alternative.filter).filter((part) => Object.keys(part).length),
    };
    setValue({
      ...newFilter,
      ...Object.fromEntries(Object.entries(nestedFilters).filter(([, parts]) => parts.length)),
    });
  }
  const createRow = () => ({ name: "", operator: "in", source: "value", value: "" });
  const list = createEditableList(rows, "condition", createRow, (row) => createRowFields(row, onChange), onChange);
  if ($and.length) list.prepend(createElement("p", { className: "hint" }, `Also, as JSON: ${JSON.stringify($and)}`));
  if (!isAlternative || alternatives.length) {
    const createFields = (alternative) => [
      createConditionList(alternative.filter, (part) => onChange((alternative.filter = part)), true),
    ];
    list.append(
      createEditableList(alternatives, "alternative", () => ({ filter: { "": "" } }), createFields, onChange),
    );
  }
  return list;
}
