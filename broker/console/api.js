// Calls to the broker. The password is kept in this page's memory alone.

/**
 * @typedef {{p50: number, p95: number, p99: number}} Latency
 * @typedef {{depth: number, rate_in: number, rate_out: number, wait: number?, consumer_time: number?}} Point
 * @typedef {{name: string, depth: number, max_depth: number, bytes: number, oldest_age: number, rate_in: number,
 *   rate_out: number, consumers: number, producers: number, arrived: number, departed: number, stuck: number,
 *   dead_letters: number, refuses_puts: boolean, refuses_gets: boolean, why_parked?: string, wait: Latency?,
 *   consumer_time: Latency?, history: Point[]}} Queue
 * @typedef {{name: string, type: string, status: string, partner: string, waiting: number, messages: number,
 *   clients: number, transit: Latency?, last_error: string}} Channel
 * @typedef {{severity: string, kind: string, subject: string, text: string, next_step: string}} Finding
 * @typedef {{uptime: number, connections: number, disk: {free: number}?, queues: Queue[], queue_count: number,
 *   channels: Channel[], findings: Finding[], finding_count: number, latency: Record<string, Latency?>,
 *   totals: {depth: number, rate_in: number, rate_out: number}, point_seconds: number}} Overview
 * @typedef {{method?: string, body?: BodyInit, headers?: Record<string, string>, signal?: AbortSignal,
 *   patience?: number}} Options
 */

/** For a read, and for a change or a long download. */
const [PATIENCE, LONG_PATIENCE] = [8_000, 120_000];
/** The browser sent a change again, and the broker knew it by its id. */
const REPEATED = 409;
const NOT_AUTHORIZED = 2035;
/** What a display answers when it finds nothing. */
const NOT_FOUND = [2085, 2428, 3065];

/** `status` is that of HTTP, or 0 if no answer came. */
export class Failure extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Once the broker has refused it, nothing more is sent. Polling with a wrong password would lock the address out. */
export const login = { user: "", authorization: "", refusal: /** @type {Failure | undefined} */ (undefined) };
let qmgr = "";

/** A header holds bytes, which fetch takes one to a character. @param {string} text */
export const asBytes = (text) => Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");

/** @type {(status: number, text: string) => Failure} */
const refused = (status, text) => new Failure(status, status === 403 && !login.user ? `${text} Signing in may help.` : text);

/**
 * @template T
 * @param {string} path
 * @param {Options} options
 * @param {string} authorization
 * @param {(response: Response) => Promise<T>} read
 */
async function exchange(path, { method = "GET", body, headers, signal, patience = PATIENCE }, authorization, read) {
  const signals = [AbortSignal.timeout(patience), ...(signal ? [signal] : [])];
  try {
    const response = await fetch(path, {
      method,
      body,
      headers: { ...headers, "ibm-mq-rest-csrf-token": "console", ...(authorization && { authorization }) },
      signal: AbortSignal.any(signals),
      // Without credentials of the browser's own, it shows no prompt of its own.
      credentials: "omit",
    });
    if (response.ok) return await read(response);
    const answer = await response.json().catch(() => null);
    throw refused(response.status, answer?.error[0].message ?? `The broker answered ${response.status}.`);
  } catch (error) {
    if (error instanceof Failure || signal?.aborted) throw error;
    throw new Failure(0, signals[0].aborted ? `The broker did not answer within ${patience / 1000} s.` : "The broker does not answer.");
  }
}

/** @type {<T>(path: string, options: Options, read: (response: Response) => Promise<T>) => Promise<T>} */
async function request(path, options, read) {
  const { authorization, refusal } = login;
  if (refusal) throw refusal;
  try {
    return await exchange(path, options, authorization, read);
  } catch (error) {
    if (error instanceof Failure && error.status === 401 && authorization === login.authorization) {
      const lead = login.user ? `The login of ${login.user} no longer works. Sign in again.` : "Sign in to use this broker.";
      throw (login.refusal = new Failure(401, `${lead} ${error.message}`));
    }
    throw error;
  }
}

/** @type {(route: string, query?: Record<string, string>) => string} */
const own = (route, query) => `keelmq/v1/console/${route}?${new URLSearchParams(query)}`;

/** @type {(queue: string, route: string) => string} */
export const ofQueue = (queue, route) => `queues/${encodeURIComponent(queue)}/${route}`;

/** @type {(route: string, query: Record<string, string>, signal?: AbortSignal, isLong?: boolean) => Promise<any>} */
export const read = (route, query, signal, isLong) => request(own(route, query), { signal, patience: isLong ? LONG_PATIENCE : PATIENCE }, (response) => response.json());

/** @type {(route: string, query: Record<string, string>, signal: AbortSignal) => Promise<ArrayBuffer>} */
export const download = (route, query, signal) =>
  request(own(route, query), { signal, patience: LONG_PATIENCE }, (response) => response.arrayBuffer());

/** @type {(path: string, options: Options) => Promise<any>} */
async function change(path, options) {
  try {
    const headers = { ...options.headers, "console-request": String(crypto.getRandomValues(new BigUint64Array(1))[0]) };
    const text = await request(path, { ...options, headers, method: "POST", patience: LONG_PATIENCE }, (response) => response.text());
    return text && JSON.parse(text);
  } catch (error) {
    if (!(error instanceof Failure && [0, REPEATED].includes(error.status))) throw error;
    throw new Failure(0, `${error.message} The request may or may not have taken effect. Look before you repeat it.`);
  }
}

/** @type {(route: string, body?: object) => Promise<any>} */
export const post = (route, body) => change(own(route), { body: JSON.stringify(body) });

/** @returns {Promise<string>} */
export async function qmgrName() {
  return (qmgr ||= (await read("session", {})).qmgr);
}

/** The login changes only if the broker takes it. @type {(user: string, password: string, signal: AbortSignal) => Promise<void>} */
export async function signIn(user, password, signal) {
  const authorization = `Basic ${btoa(asBytes(`${user}:${password}`))}`;
  qmgr = (await exchange(own("session"), { signal }, authorization, (response) => response.json())).qmgr;
  Object.assign(login, { user, authorization, refusal: undefined });
}

export function signOut() {
  Object.assign(login, { user: "", authorization: "", refusal: undefined });
}

/** @type {(queue: string, body: string, headers: Record<string, string>) => Promise<void>} */
export async function put(queue, body, headers) {
  const path = `ibmmq/rest/v3/messaging/qmgr/${encodeURIComponent(await qmgrName())}/queue/${encodeURIComponent(queue)}/message`;
  await change(path, { body, headers });
}

const mqscPath = async () => `ibmmq/rest/v3/admin/action/qmgr/${encodeURIComponent(await qmgrName())}/mqsc`;

/** @type {(command: string) => Promise<{text: string, hasFailed: boolean}>} */
export async function runScript(command) {
  /** @type {{commandResponse: {text: string[]}[], overallCompletionCode: number}} */
  const answer = await change(await mqscPath(), { body: JSON.stringify({ type: "runCommand", parameters: { command } }) });
  return { text: answer.commandResponse.flatMap((item) => item.text).join("\n"), hasFailed: answer.overallCompletionCode !== 0 };
}

/** @type {(qualifier: string, name: string, parameters: object, signal: AbortSignal) => Promise<Record<string, any>[]>} */
export async function display(qualifier, name, parameters, signal) {
  const command = { type: "runCommandJSON", command: "display", qualifier, name, parameters, responseParameters: ["all", "keelmq"] };
  /** @type {{commandResponse: {reasonCode: number, parameters?: Record<string, any>, message: string[]}[]}} */
  const { commandResponse } = await request(await mqscPath(), { method: "POST", body: JSON.stringify(command), signal }, (response) => response.json());
  const { reasonCode = 0, message = [] } = commandResponse.at(0) ?? {};
  if (reasonCode !== 0 && !NOT_FOUND.includes(reasonCode)) throw refused(reasonCode === NOT_AUTHORIZED ? 403 : 400, message.join(" "));
  return commandResponse.flatMap((item) => item.parameters ?? []);
}

/** A name as MQSC takes it. @param {string} name */
export const quoted = (name) => `'${name.replaceAll("'", "''")}'`;
