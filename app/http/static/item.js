// Item: its attributes, its live Swing neighbours, and the list of each strategy with the item as anchor.

import {
  bindFormToHash,
  createBarCells,
  createElement,
  createItemImage,
  createItemRow,
  createNoItemsPrompt,
  createShopLink,
  fetchItemLookup,
  fetchJson,
  fetchPreview,
  formatRankerLabel,
  getElement,
  hasIdOrTitle,
  renderList,
  searchItems,
  shopper,
} from "./common.js";

const STRATEGIES = [
  ["next", "You may also like", "Nothing."],
  ["similar", "Alternatives", "Nothing is viewed with it, or described like it."],
  ["together", "Bought together", "No order has it with another item."],
  ["trending", "Trending", "Nothing."],
  ["new", "New arrivals", "The catalogue is empty."],
];

const fillForm = bindFormToHash(getElement("item-form"), "item");
let trendingItemId;

async function drawAttributes(id) {
  const item = (await fetchItemLookup([id]))(id),
    { title, fields } = item;
  const state = createElement("small", { className: "bad" }, item.available ? null : "unavailable");
  const heading = [createItemImage(item), createElement("span", {}, title), createShopLink(item), state];
  renderList(getElement("item-title"), heading.filter(Boolean));
  const pairs = [["id", id], ...Object.entries(fields).filter(([name, value]) => name !== "title" || value !== title)];
  renderList(
    getElement("item-fields"),
    pairs.flatMap(([name, value]) => [
      createElement("dt", {}, name),
      createElement("dd", {}, [value].flat().join(", ")),
    ]),
  );
}

async function drawNeighbours(item_id) {
  const { items } = await fetchJson(`v1/similar?${new URLSearchParams({ item_id, n: 10 })}`);
  const getItem = await fetchItemLookup(items.map((item) => item.item_id));
  const rows = items.map(({ item_id: id, score }) =>
    createItemRow(getItem(id), null, ...createBarCells(score, items[0].score, score.toFixed(3))),
  );
  renderList(getElement("neighbours"), rows, "No neighbours: Swing needs two users who share this item and another.");
}

async function drawStrategies(id) {
  const results = await Promise.all(STRATEGIES.map(([strategy]) => fetchPreview({ strategy, anchors: [id], n: 6 })));
  const getItem = await fetchItemLookup(results.flatMap((result) => result.items.map((item) => item.item_id)));
  const panels = STRATEGIES.map(([strategy, title, emptyMessage], strategyIndex) => {
    const list = createElement("ol", { className: "ranking" });
    renderList(
      list,
      results[strategyIndex].items.map(({ item_id }) => createItemRow(getItem(item_id))),
      results[strategyIndex].error ?? emptyMessage,
    );
    return createElement(
      "div",
      { className: "panel" },
      createElement(
        "h2",
        {},
        title,
        createElement("small", {}, `${strategy}, ${formatRankerLabel(results[strategyIndex])}`),
      ),
      list,
    );
  });
  renderList(getElement("strategies"), panels);
}

export async function drawItem({ item_id }, status) {
  trendingItemId ??= (await fetchPreview({ strategy: "trending", n: 1 })).items[0]?.item_id;
  const searchText = item_id || (shopper.clicks.at(-1) ?? trendingItemId);
  fillForm({ item_id: searchText });
  const matchingIds = searchText ? await searchItems(searchText, 8) : [];
  // Only an exact id or title opens an item. Other matches are listed for the user to select one.
  const getItem = await fetchItemLookup(matchingIds);
  const id = matchingIds.find((matchingId) => hasIdOrTitle(getItem(matchingId), searchText));
  getElement("item-found").hidden = !id;
  getElement("item-matches").parentElement.hidden = Boolean(id);
  if (id) return Promise.all([drawAttributes(id), drawNeighbours(id), drawStrategies(id)]);
  const matches = matchingIds.map((matchingId) => createItemRow(getItem(matchingId), matchingId));
  getElement("item-suggestions").hidden = !matches.length;
  renderList(getElement("item-matches"), matches, status.items ? "No such item." : createNoItemsPrompt());
}
