export type Id = string | number;

/** The fields of a request. With the public key, only those named here are allowed. */
export interface RequestFields {
  scenario?: string;
  anchors?: Id[];
  recent?: Id[];
  exclude?: Id[];
  query?: string;
  lists?: RequestFields[];
  [field: string]: unknown;
}

export interface EventFields {
  type?: string;
  request_id?: string;
  timestamp?: number | string;
  dwell?: number;
  value?: number;
  price?: number;
  quantity?: number;
  currency?: string;
  order_id?: Id;
  rating?: number;
  context?: Record<string, unknown>;
}

export interface ResultItem {
  item_id: string;
  score: number;
  channel: string;
  trigger: string | null;
  attributes?: Record<string, unknown>;
}

/** A ranked list. A list of a page that failed has an `error`, and its `items` are empty. */
export interface List {
  request_id: string;
  model: string | null;
  scenario?: string;
  arm?: string;
  items: ResultItem[];
  warnings?: string[];
  error?: string;
}

export interface Page {
  request_id: string;
  lists: List[];
}

export interface ClientOptions {
  /** The key for pages. */
  publicKey?: string;
  /** The key for servers. Never put it in a page. */
  apiKey?: string;
  /** With `publicKey`: a token that your server has signed for the visitor's user id. */
  userToken?: string;
  /** With `apiKey`: the visitor's user id. */
  userId?: Id;
  /** By default a random id, which a browser keeps in its local storage. */
  sessionId?: string;
  /** Milliseconds for each request: 5,000 by default. */
  timeout?: number;
  /** Milliseconds for which events are collected: 1,000 by default. */
  flushInterval?: number;
  /** Receives each failure to deliver events. By default it is `console.warn`. */
  onError?: (error: SwingstreamError) => void;
}

export class SwingstreamError extends Error {
  /** The HTTP status, if a response arrived. */
  status?: number;
}

/** The client of one visitor. */
export class Client {
  constructor(url: string, options?: ClientOptions);
  sessionId: string;
  userToken?: string;
  userId?: Id;
  /** Request a page or a list. The clicks of the last minute are sent as `recent`. */
  recommend(fields: RequestFields & { lists: RequestFields[] }): Promise<Page>;
  recommend(fields?: RequestFields): Promise<List>;
  /** Queue an event, which is a click unless `fields` has a type. */
  track(itemId: Id, fields?: EventFields): void;
  /** Queue an impression for each item of `list`, or for those in `itemIds`. */
  trackImpressions(list: List, itemIds?: string[]): void;
  /** Queue a click that is credited to `list`. */
  trackClick(list: List, itemId: string): void;
  /** Send the queued events now. Resolves to false if some are left for a retry. */
  flush(): Promise<boolean>;
  /** Start a new anonymous session. Call it when the visitor logs out. */
  resetSession(): void;
}
