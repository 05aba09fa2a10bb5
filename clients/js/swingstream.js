// A client for swingstream's HTTP API, for browsers and Node.js.

const SESSION_KEY = "swingstream.session";
const RECENT_KEY = "swingstream.recent";
const RECENT_LIFETIME_MS = 60_000; // after this, the server has a click from the event stream
const MAX_RECENT_ITEMS = 10;
const MAX_BATCH_EVENTS = 100;
const MAX_BATCH_BYTES = 30_000; // a browser allows 64 kB of requests that outlive their page
const MAX_QUEUED_EVENTS = 1000;
const MAX_RETRY_DELAY_MS = 30_000;
const RETRIED_STATUS_CODES = [undefined, 408, 429, 500, 502, 503, 504];

export class SwingstreamError extends Error {
  name = "SwingstreamError";

  constructor(message, status, options) {
    super(message, options);
    this.status = status;
  }
}

// Read or write the browser's local storage. It throws if the visitor has blocked it.
function accessStorage(access) {
  try {
    return globalThis.document ? access(localStorage) : undefined;
  } catch {
    return undefined;
  }
}

const generateId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");

export class Client {
  #url;
  #options;
  #queue = []; // events that the server has not acknowledged
  #sentEvents = new Set(); // those of them that are in a pending request
  #pendingRequests = new Set();
  #recentClicks;
  #lastTimestamp = 0;
  #timer;
  #retryDelayMs = 0;

  constructor(url, options = {}) {
    this.#url = url.replace(/\/+$/, "");
    this.#options = { timeout: 5000, flushInterval: 1000, onError: console.warn, ...options };
    this.sessionId = options.sessionId ?? accessStorage((storage) => storage.getItem(SESSION_KEY));
    this.#recentClicks = accessStorage((storage) => JSON.parse(storage.getItem(RECENT_KEY))) ?? [];
    if (!this.sessionId) this.resetSession();
    this.userToken = options.userToken;
    this.userId = options.userId;
    if (globalThis.document) {
      if (!options.sessionId) addEventListener("storage", (event) => this.#applyStorageChange(event));
      addEventListener("pagehide", () => this.flush());
      document.addEventListener("visibilitychange", () => document.hidden && this.flush());
    }
  }

  resetSession() {
    this.userToken = this.userId = undefined;
    this.sessionId = generateId();
    accessStorage((storage) => storage.setItem(SESSION_KEY, this.sessionId));
    this.#setRecentClicks([]);
  }

  async recommend(fields = {}) {
    const recent = this.#listRecentClicks().map(({ itemId }) => itemId);
    const result = await this.#post("recommend", { ...this.#getVisitor(), ...(recent.length && { recent }), ...fields });
    for (const list of result.lists ?? []) list.items ??= [];
    return result;
  }

  track(itemId, fields = {}) {
    const isImpression = fields.type === "impression"; // those of one list share their time
    if (!isImpression) this.#lastTimestamp = Math.max(Date.now(), this.#lastTimestamp + 1);
    const timestamp = isImpression ? Date.now() : this.#lastTimestamp;
    this.#queue.push({ item_id: itemId, timestamp, ...this.#getVisitor(), ...fields });
    if (this.#queue.length > MAX_QUEUED_EVENTS) {
      this.#queue.shift();
      this.#options.onError(new SwingstreamError("the queue is full, so its oldest event was dropped"));
    }
    if (!isImpression && (itemId || itemId === 0)) {
      const otherClicks = this.#listRecentClicks().filter((click) => click.itemId !== itemId);
      this.#setRecentClicks(
        (fields.type ?? "click") === "click" ? [...otherClicks, { itemId, timestamp }] : otherClicks,
      );
    }
    this.#scheduleFlush();
  }

  trackImpressions(list, itemIds = list.items.map((item) => item.item_id)) {
    const timestamp = Date.now();
    for (const itemId of itemIds) {
      const context = { position: list.items.findIndex((item) => item.item_id === itemId) };
      this.track(itemId, { type: "impression", request_id: list.request_id, timestamp, context });
    }
  }

  trackClick(list, itemId) {
    this.track(itemId, { request_id: list.request_id });
  }

  async flush() {
    this.#timer = clearTimeout(this.#timer);
    let batch = [];
    let byteCount = 0;
    for (const event of this.#queue.filter((queuedEvent) => !this.#sentEvents.has(queuedEvent))) {
      const eventBytes = new Blob([JSON.stringify(event)]).size;
      if (batch.length === MAX_BATCH_EVENTS || (batch.length && byteCount + eventBytes > MAX_BATCH_BYTES)) {
        this.#startBatch(batch);
        [batch, byteCount] = [[], 0];
      }
      batch.push(event);
      byteCount += eventBytes;
    }
    if (batch.length) this.#startBatch(batch);
    await Promise.all(this.#pendingRequests);
    return this.#queue.length === 0;
  }

  // Follow a click or a `resetSession` in another tab.
  #applyStorageChange({ key, oldValue, newValue }) {
    if (key === RECENT_KEY) this.#recentClicks = JSON.parse(newValue) ?? [];
    if (key !== SESSION_KEY || !newValue) return;
    this.sessionId = newValue;
    if (oldValue) this.userToken = this.userId = undefined;
  }

  #getVisitor() {
    return { session_id: this.sessionId, user_id: this.userId, user_token: this.userToken };
  }

  #listRecentClicks() {
    return this.#recentClicks.filter(({ timestamp }) => timestamp > Date.now() - RECENT_LIFETIME_MS);
  }

  #setRecentClicks(clicks) {
    this.#recentClicks = clicks.slice(-MAX_RECENT_ITEMS);
    accessStorage((storage) => storage.setItem(RECENT_KEY, JSON.stringify(this.#recentClicks)));
  }

  #scheduleFlush() {
    if (this.#timer) return;
    this.#timer = setTimeout(() => this.flush(), Math.max(this.#options.flushInterval, this.#retryDelayMs));
    if (this.#retryDelayMs) this.#timer.unref?.(); // retries don't keep a Node.js process alive
  }

  #startBatch(events) {
    for (const event of events) this.#sentEvents.add(event);
    const request = this.#sendBatch(events).finally(() => this.#pendingRequests.delete(request));
    this.#pendingRequests.add(request);
  }

  // The events have timestamps, so the server counts a retried batch once.
  async #sendBatch(events) {
    let shouldRetry = false;
    try {
      const { rejected } = await this.#post("events", events, { keepalive: Boolean(globalThis.document) });
      this.#retryDelayMs = 0;
      for (const { reason } of rejected) this.#options.onError(new SwingstreamError(reason, 400));
    } catch (error) {
      shouldRetry = RETRIED_STATUS_CODES.includes(error.status);
      this.#options.onError(error);
    }
    for (const event of events) this.#sentEvents.delete(event);
    if (shouldRetry) {
      this.#retryDelayMs = Math.min(2 * this.#retryDelayMs || 1000, MAX_RETRY_DELAY_MS);
      this.#scheduleFlush();
    } else this.#queue = this.#queue.filter((event) => !events.includes(event));
  }

  async #post(route, body, fetchOptions) {
    const { publicKey, apiKey, timeout } = this.#options;
    let response, responseBody;
    try {
      // With the key in the URL and a plain text body, a browser sends no preflight request.
      response = await fetch(`${this.#url}/v1/${route}${publicKey ? `?key=${encodeURIComponent(publicKey)}` : ""}`, {
        method: "POST",
        headers: apiKey ? { Authorization: `Bearer ${apiKey}` } : {},
        body: JSON.stringify(body),
        signal: AbortSignal.timeout(timeout),
        ...fetchOptions,
      });
      responseBody = await response.json();
    } catch (cause) {
      const message = `no answer from ${this.#url}: check the address, the key and --allow-origin`;
      throw new SwingstreamError(message, response?.ok ? undefined : response?.status, { cause });
    }
    if (response.ok) return responseBody;
    const error = new SwingstreamError(responseBody.error, response.status);
    if (response.status !== 401 || ![body].flat().some((message) => message.user_token)) throw error;
    // The token has expired, so the visitor continues under their session alone.
    this.#options.onError(error);
    const omitToken = (message) => ({ ...message, user_token: undefined });
    return this.#post(route, Array.isArray(body) ? body.map(omitToken) : omitToken(body), fetchOptions);
  }
}
