// Figures and ids as people read them.

const [FINE, WHOLE] = [1, 0].map((maximumFractionDigits) => new Intl.NumberFormat("en", { maximumFractionDigits }));

/** @param {number} number */
export const count = (number) => (number < 10 ? FINE : WHOLE).format(number);

/** @param {number} number */
export const messages = (number) => `${count(number)} ${number === 1 ? "message" : "messages"}`;

/** @type {(value: number, units: [from: number, length: number, name: string][]) => string} */
function scaled(value, units) {
  const [, length, name] = units.find(([from]) => value >= from) ?? units[units.length - 1];
  return `${count(value / length)} ${name}`;
}

/** @param {number} bytes */
export const size = (bytes) => scaled(bytes, [[1e12, 1e12, "TB"], [1e9, 1e9, "GB"], [1e6, 1e6, "MB"], [1e3, 1e3, "kB"], [0, 1, "B"]]);

/** @param {number | undefined | null} seconds */
export const time = (seconds) =>
  seconds === undefined || seconds === null
    ? "–"
    : scaled(seconds, [[172800, 86400, "days"], [7200, 3600, "h"], [300, 60, "min"], [1, 1, "s"], [1e-3, 1e-3, "ms"], [0, 1e-6, "µs"]]);

/** @param {number} milliseconds Since 1970. */
export const clock = (milliseconds) => new Date(milliseconds).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit" });

/** The date is left out if it is today's. @param {string} text */
export function moment(text) {
  const when = new Date(text);
  const day = when.toDateString() === new Date().toDateString() ? "" : `${when.toLocaleDateString()} `;
  return day + when.toLocaleTimeString([], { hour12: false });
}

/** An id is its sender's session and a number within that. The ends of both tell messages apart. @param {string} id */
export const shortId = (id) => `…${id.slice(26, 32)}…${id.slice(-6)}`;
