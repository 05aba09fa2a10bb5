// Session: its final list and triggers, what each channel recalled, and which behaviours DMR attended to.
import {
  bindFormToHash,
  createBarCells,
  createChip,
  createElement,
  createItemRow,
  createNoItemsPrompt,
  fetchItemLookup,
  fetchJson,
  fetchPreview,
  formatDateTime,
  formatRankerLabel,
  getElement,
  renderList,
  shopper,
} from "./common.js";

const FINAL_LIST_LENGTH = 10;

const fillForm = bindFormToHash(getElement("session-form"), "session");

export async function drawSession({ user_id, session_id }, status) {
  // The form stays empty for the dashboard's own shopper, so that its session is never sent with a user.
  fillForm({ user_id, session_id });
  const visitor = user_id || session_id ? { user_id, session_id } : shopper.getRequestFields();
  getElement("whose").textContent = visitor.recent
    ? "This is the shopper of Try it. Name a user or a session to see theirs."
    : "";
  const [{ triggers, behaviours, negatives, channels }, result] = await Promise.all([
    fetchJson("dashboard/session", visitor),
    fetchPreview({ ...visitor, n: FINAL_LIST_LENGTH }),
  ]);
  const getItem = await fetchItemLookup([
    ...[...triggers, ...behaviours].map(([id]) => id),
    ...negatives,
    ...result.items.map((item) => item.item_id),
    ...Object.values(channels).flatMap((channel) => channel.items),
  ]);
  const createEmptyMessage = () =>
    !status.items
      ? createNoItemsPrompt()
      : visitor.recent
        ? "No clicks yet. Click something under Try it."
        : negatives.length
          ? "This visitor has only hidden items."
          : "Nothing is stored about this visitor.";

  const finalRows = result.items.map(({ item_id, channel }) =>
    createItemRow(getItem(item_id), null, createChip(channel)),
  );
  renderList(getElement("final-list"), finalRows, result.error ?? "Nothing is left to recommend.");
  getElement("final-by").textContent = formatRankerLabel(result);
  getElement("negatives").parentElement.hidden = !negatives.length;
  renderList(
    getElement("negatives"),
    negatives.map((id) => createItemRow(getItem(id))),
  );

  const triggerRows = triggers.map(([id, weight]) =>
    createItemRow(getItem(id), null, ...createBarCells(weight, triggers[0][1], weight.toFixed(2))),
  );
  renderList(getElement("triggers"), triggerRows, createEmptyMessage());
  const maxAttention = Math.max(...behaviours.map(([, attention]) => attention));
  const attentionRows = behaviours
    .filter(([, attention]) => attention != null)
    .slice(0, 20)
    .map(([id, attention, time], index) => {
      const barCells = createBarCells(attention, maxAttention, `${Math.round(100 * attention)}%`);
      const row = createItemRow(getItem(id), formatDateTime(time), ...barCells);
      row.dataset.key = behaviours.length - index; // an item can occur twice
      return row;
    });
  renderList(
    getElement("attention"),
    attentionRows,
    behaviours.length ? "No model is in service yet." : createEmptyMessage(),
  );
  const panels = Object.entries(channels).map(([name, { count, items }]) => {
    const list = createElement("ol", { className: "ranking" }, ...items.map((id) => createItemRow(getItem(id))));
    return createElement(
      "div",
      { className: "panel" },
      createElement("h2", {}, createChip(name), createElement("small", {}, `${count} recalled`)),
      list,
    );
  });
  renderList(getElement("channels"), panels, "No channel recalled anything.");
}
