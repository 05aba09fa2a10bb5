// Helpers shared by the pages. User-supplied text is only inserted as text nodes, never as markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child != null));
  return node;
}

export function setStyle(node, name, value) {
  node.style.setProperty(name, value);
  return node;
}

export function createInput(label, value, setValue, properties = {}) {
  const field = createElement("input", {
    placeholder: label,
    ariaLabel: label,
    title: label,
    value: value ?? "",
    autocomplete: "off",
    ...properties,
  });
  field.addEventListener("input", () => setValue(field.type === "number" ? field.valueAsNumber : field.value));
  return field;
}

// `choices` maps each value to its text.
export function createSelect(label, choices, value, setValue) {
  const options = Object.entries(choices).map(([optionValue, text]) => new Option(text, optionValue));
  const select = createElement("select", { ariaLabel: label, onchange: () => setValue(select.value) }, ...options);
  return Object.assign(select, { value });
}

// Return a list with one row for each of `entries`, and buttons that add and remove entries.
export function createEditableList(entries, ruleType, createDefault, createFields, onChange) {
  const list = createElement("div", { className: "rules" });
  const addButton = createElement(
    "button",
    { type: "button", className: "quiet" },
    `Add ${/^[aeiou]/.test(ruleType) ? "an" : "a"} ${ruleType}`,
  );
  function insertRow(entry) {
    const removeButton = createElement(
      "button",
      { type: "button", className: "quiet", ariaLabel: `Remove this ${ruleType}` },
      "×",
    );
    const row = createElement(
      "div",
      { className: `rule ${ruleType.split(" ").at(-1)}` },
      ...createFields(entry),
      removeButton,
    );
    removeButton.onclick = () => {
      entries.splice(entries.indexOf(entry), 1);
      row.remove();
      onChange();
    };
    addButton.before(row);
    return row;
  }
  addButton.onclick = () => {
    entries.push(createDefault());
    insertRow(entries.at(-1)).querySelector("input").focus();
    onChange();
  };
  list.append(addButton);
  entries.forEach(insertRow);
  return list;
}

const REQUEST_TIMEOUT_MS = 30_000;

// Return the decoded JSON `body` and the `headers`. With a `body`, the method is POST unless `options` overrides it.
export async function fetchResponse(path, body, options = {}) {
  const url = new URL(path, location.origin + location.pathname);
  const bodyOptions = body === undefined ? {} : { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(url, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS), ...bodyOptions, ...options });
  const responseBody = await response.json();
  if (!response.ok) throw Object.assign(new Error(responseBody.error), { status: response.status });
  return { body: responseBody, headers: response.headers };
}

export const fetchJson = async (...requestArguments) => (await fetchResponse(...requestArguments)).body;

// Fetch a result without recording impressions. An invalid request gives empty `items` and an `error`.
export const fetchPreview = async (request, previewOptions) => ({
  items: [],
  ...(await fetchJson("dashboard/preview", { request, ...previewOptions })),
});

const MAX_TITLE_LENGTH = 120;

// Return a function that maps an item id to `{ id, known, available, fields, title }`. The `title` is never blank.
export async function fetchItemLookup(ids) {
  const uniqueIds = [...new Set(ids.filter((id) => id != null))];
  const itemAttributes = await fetchJson("dashboard/items", uniqueIds);
  const itemEntries = uniqueIds.map((id, index) => {
    const characters = [...(String(itemAttributes[index]?.title ?? "").trim() || id)];
    const title = characters.slice(0, MAX_TITLE_LENGTH).join("") + (characters.length > MAX_TITLE_LENGTH ? "…" : "");
    const fields = itemAttributes[index] ?? {};
    const available = fields.available !== false && !fields.deleted;
    return [id, { id, known: itemAttributes[index] != null, available, fields, title }];
  });
  const itemsById = new Map(itemEntries);
  return (id) => itemsById.get(id);
}

// Return up to `maxCount` item ids: the exact id match first, then the items whose titles match `text`.
// Some of them may be unavailable.
export async function searchItems(text, maxCount) {
  const [{ items }, unavailableIds, getItem] = await Promise.all([
    fetchPreview({ query: text, n: maxCount, model: "recall" }),
    fetchJson(`dashboard/unavailable?${new URLSearchParams({ text: text.slice(0, 200) })}`),
    fetchItemLookup([text]),
  ]);
  const exactMatches = getItem(text).known ? [text] : [];
  const ids = [...exactMatches, ...unavailableIds.slice(0, maxCount / 2), ...items.map((item) => item.item_id)];
  return [...new Set(ids)].slice(0, maxCount);
}

// `item` comes from `fetchItemLookup`.
export const hasIdOrTitle = (item, text) => item.id === text || item.title.toLowerCase() === text.toLowerCase();

export const formatCount = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
export const formatDateTime = (timestampMs) =>
  new Date(timestampMs).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const computeHue = (text) =>
  [...String(text)].reduce((sum, character) => (sum * 31 + character.codePointAt(0)) % 360, 7);
const CHANNEL_HUES = {
  swing: 222,
  coclick: 160,
  match: 280,
  trending: 25,
  category: 340,
  seen: 195,
  text: 90,
  content: 120,
  orders: 310,
  pin: 0,
  boost: 45,
};
export const createChip = (channel) =>
  setStyle(createElement("span", { className: "chip" }, channel), "--hue", CHANNEL_HUES[channel] ?? 60);
export const createItemLink = (id, text) =>
  createElement("a", { href: `#item?${new URLSearchParams({ item_id: id })}` }, text);
export const createEmptyState = (text, tag = "p") => createElement(tag, { className: "empty" }, text);

export const createCommandPrompt = (text, command) =>
  createElement("span", {}, `${text} `, createElement("code", {}, `swingstream ${command}`));
export const createNoItemsPrompt = () => createCommandPrompt("No items yet. Load a log:", "backfill LOG --items FILE");

export function renderTable(container, header, rows, emptyMessage) {
  const createRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  renderList(
    container,
    rows.length
      ? [createElement("table", {}, createRow("th", header), ...rows.map((row) => createRow("td", row)))]
      : [],
    emptyMessage,
  );
}

export function createListRow(key, title, note, ...extraCells) {
  const description = createElement(
    "div",
    { className: "what" },
    title,
    note ? createElement("small", {}, note) : null,
  );
  const row = createElement("li", {}, description, ...extraCells);
  row.dataset.key = key;
  return row;
}

// Return the absolute http or https URL in an attribute, or undefined. Of a list, the first value counts.
function parseWebUrl(value) {
  const url = URL.parse(String([value].flat()[0]));
  return ["http:", "https:"].includes(url?.protocol) ? url.href : undefined;
}

// The image is lazy, so that a redrawn row that is discarded loads nothing.
export function createItemImage({ fields }) {
  const src = parseWebUrl(fields.image_url);
  return src && createElement("img", { className: "thumbnail", alt: "", loading: "lazy", src });
}

export function createShopLink({ fields, title }) {
  const href = parseWebUrl(fields.url);
  const properties = { className: "shop-link", target: "_blank", rel: "noopener noreferrer", href };
  return href && createElement("a", { ...properties, ariaLabel: `${title} in the shop` }, "↗");
}

// Return a list row with the item's image and links. `item` comes from `fetchItemLookup`.
export function createItemRow(item, note, ...extraCells) {
  const fullNote = [note, !item.available && "unavailable"].filter(Boolean).join(" · ");
  const row = createListRow(
    item.id,
    createItemLink(item.id, item.title),
    fullNote,
    createShopLink(item),
    ...extraCells,
  );
  row.prepend(createItemImage(item) ?? "");
  return row;
}

export const createBarCells = (value, maxValue, text) => [
  setStyle(createElement("span", { className: "bar" }), "--share", `${(100 * value) / (maxValue || 1)}%`),
  createElement("span", { className: "number" }, text),
];

// Replace the rows of `list`. Existing rows animate to their new positions, and new rows fade in.
export function renderList(list, rows, emptyMessage) {
  if (!rows.length) rows = [createEmptyState(emptyMessage, list.tagName === "OL" ? "li" : "p")];
  if (rows.length === list.children.length && rows.every((row, index) => row.isEqualNode(list.children[index]))) return;
  const previousOffsets = new Map([...list.children].map((row) => [row.dataset.key, row.offsetTop]));
  list.replaceChildren(...rows);
  if (!previousOffsets.size || matchMedia("(prefers-reduced-motion)").matches) return;
  for (const row of rows.filter((candidateRow) => candidateRow.dataset.key)) {
    const previousOffset = previousOffsets.get(row.dataset.key);
    const startKeyframe =
      previousOffset === undefined ? { opacity: 0 } : { transform: `translateY(${previousOffset - row.offsetTop}px)` };
    row.animate([{ ...startKeyframe, offset: 0 }], { duration: 350, easing: "ease-out" });
  }
}

export const formatRankerLabel = ({ model }) =>
  !model ? "" : model === "recall" ? "in recall order" : `ranked by ${model}`;

// Store the fields of `form` in the URL hash, so that the page can be linked to. Return a function that fills the form.
export function bindFormToHash(form, page) {
  let editedHash; // a redraw must not overwrite text that was typed since the last navigation
  form.oninput = () => (editedHash = location.hash);
  form.onsubmit = (event) => {
    event.preventDefault();
    const fields = [...new FormData(form)].map(([name, text]) => [name, text.trim()]);
    location.hash = `${page}?${new URLSearchParams(fields)}`;
  };
  return (values) => {
    if (editedHash === location.hash) return;
    editedHash = undefined;
    for (const input of form.querySelectorAll("input")) input.value = values[input.name] ?? "";
  };
}

export const shopper = {
  ...JSON.parse(sessionStorage.getItem("shopper") ?? "{}"),
  save() {
    sessionStorage.setItem("shopper", JSON.stringify(this));
  },
  // Return the request fields that identify the shopper. `recent` covers clicks that are not sent as events.
  getRequestFields() {
    return { session_id: this.session, recent: this.clicks.slice(-20) };
  },
  restartSession() {
    Object.assign(this, {
      session: `dashboard-${Math.random().toString(36).slice(2, 10)}`,
      clicks: [],
      time: 0,
    }).save();
  },
};
if (!shopper.session) shopper.restartSession();
