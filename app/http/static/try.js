// Try it: click items as a shopper, and watch the list re-rank.
import {
  computeHue,
  createChip,
  createElement,
  createItemImage,
  createItemLink,
  createListRow,
  createNoItemsPrompt,
  createShopLink,
  fetchItemLookup,
  fetchJson,
  fetchPreview,
  formatRankerLabel,
  getElement,
  renderList,
  searchItems,
  setStyle,
  shopper,
} from "./common.js";

const DAY_MS = 86_400_000;
const CARD_COUNT = 18,
  RECOMMENDATION_COUNT = 10;

let enqueueUpdate, sendsEvents;
let servedResult; // the last result whose impressions were recorded; set only if `sendsEvents`

export function setUpTry(enqueue) {
  enqueueUpdate = enqueue;
  getElement("search").oninput = () => enqueueUpdate();
  getElement("restart").onclick = () => enqueueUpdate(() => shopper.restartSession());
}

async function recordClick(item) {
  if (sendsEvents) {
    // With a replayed old log, the click takes the log's traffic time, so that it behaves like the log's events.
    const { time } = await fetchJson("dashboard/session", {});
    shopper.time = Math.max(Date.now() - time < DAY_MS ? Date.now() : time, shopper.time + 1);
    const timestamp = new Date(shopper.time).toISOString();
    await fetchJson("v1/events", {
      item_id: item,
      session_id: shopper.session,
      timestamp,
      request_id: servedResult?.request_id,
    });
  }
  shopper.clicks.push(item);
  shopper.save();
}

function formatReason({ channel, trigger }, getItem) {
  if (channel === "trending") return "popular right now";
  if (channel === "explore") return "new in the shop";
  if (!trigger) return "";
  if (channel === "content") return `described like ${getItem(trigger).title}`;
  if (channel === "orders") return `often bought with ${getItem(trigger).title}`;
  if (channel === "category") return `popular in the same category as ${getItem(trigger).title}`;
  if (channel === "match") return `fits your visit, above all ${getItem(trigger).title}`;
  return `because you clicked ${getItem(trigger).title}`;
}

// Trending items change constantly. Keep each card at its index, so that it does not move under the pointer.
function preserveCardPositions(ids) {
  const previousIds = [...getElement("shelf").querySelectorAll("button")].map((card) => card.value);
  const newIds = ids.filter((id) => !previousIds.includes(id));
  return [...previousIds.map((id) => (ids.includes(id) ? id : newIds.shift())), ...newIds].filter(Boolean);
}

async function drawCatalogue(query, status) {
  const ids = query
    ? await searchItems(query, CARD_COUNT + 1)
    : (await fetchPreview({ n: CARD_COUNT, strategy: "trending" })).items.map((item) => item.item_id);
  const getItem = await fetchItemLookup(ids);
  const cards = (query ? ids.slice(0, CARD_COUNT) : preserveCardPositions(ids)).map((id) => {
    const { title, available, fields } = getItem(id),
      { category, price } = fields;
    const details = available ? [category, price].filter((value) => value != null).join(" · ") : "unavailable";
    const note = createElement("small", {}, details);
    const card = createElement(
      "button",
      { className: "card", title, value: id, onclick: () => enqueueUpdate(() => recordClick(id)) },
      createItemImage(getItem(id)),
      createElement("span", {}, title),
      note,
    );
    return setStyle(card, "--hue", computeHue(category));
  });
  renderList(
    getElement("shelf"),
    cards,
    status.items
      ? "No such item: no available item has these words in its title, and none has this id."
      : createNoItemsPrompt(),
  );
  getElement("more").textContent =
    ids.length > CARD_COUNT ? `These are the first ${CARD_COUNT}. Add a word to narrow them down.` : "";
}

async function drawRecommendations(status) {
  const request = { ...shopper.getRequestFields(), exclude: shopper.clicks.slice(-1000), n: RECOMMENDATION_COUNT };
  const result = await fetchPreview(request);
  // Record impressions once per click, regardless of how often the list is redrawn.
  const impressionKey = `${shopper.session} ${shopper.clicks.length}`;
  if (sendsEvents && result.items.length && servedResult?.impressionKey !== impressionKey)
    servedResult = { ...(await fetchJson("v1/recommend", request)), impressionKey };

  const recent = shopper.clicks.slice(-8);
  const getItem = await fetchItemLookup([...recent, ...result.items.flatMap((item) => [item.item_id, item.trigger])]);
  const rows = result.items.map((item) => {
    const title = createElement(
      "button",
      { onclick: () => enqueueUpdate(() => recordClick(item.item_id)) },
      getItem(item.item_id).title,
    );
    const score = createElement("span", { className: "number" }, item.score.toFixed(2));
    const cells = [createShopLink(getItem(item.item_id)), createChip(item.channel), score];
    const row = createListRow(item.item_id, title, formatReason(item, getItem), ...cells);
    row.prepend(createItemImage(getItem(item.item_id)) ?? "");
    return row;
  });
  renderList(
    getElement("recommended"),
    rows,
    result.error ?? (status.items ? "Nothing is left to recommend." : createNoItemsPrompt()),
  );
  renderList(
    getElement("trail"),
    recent.map((id) => Object.assign(createItemLink(id, getItem(id).title), { className: "chip" })),
    "No clicks yet.",
  );
  getElement("ranked-by").textContent = formatRankerLabel(result);
}

export async function drawTry(_, status) {
  sendsEvents ??= (await fetchJson("dashboard/settings")).events;
  getElement("clicks-are").textContent = sendsEvents
    ? "The clicks are real events."
    : "The clicks stay in this tab, and change nothing in the shop.";
  await drawCatalogue(getElement("search").value.trim(), status);
  await drawRecommendations(status);
}
