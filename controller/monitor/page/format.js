// Numbers and times for people. JSON gives numbers that are not finite as strings.

const MISSING = "–";
const withUnit = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const formatter = (format) => (value) => {
  if (value === undefined) return MISSING;
  return Number.isFinite(Number(value)) ? format(Number(value)) : String(value);
};

export const whole = formatter((value) => Math.round(value).toLocaleString("en"));
export const percent = formatter((value) => `${(100 * value).toFixed(value < 0.01 ? 2 : 1)}%`);

export const precise = formatter((value) => {
  const size = Math.abs(value);
  if (size >= 1000) return whole(value);
  return size > 0 && size < 0.001 ? value.toExponential(2) : value.toPrecision(4);
});

export const brief = formatter((value) =>
  value !== 0 && Math.abs(value) < 0.01
    ? Number(value.toPrecision(3)).toExponential()
    : withUnit.format(value));

export const duration = formatter((seconds) => {
  if (seconds > 0 && seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours === 0) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
});

export const moment = (timestamp) =>
  new Date(timestamp).toLocaleString("en", {
    month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit",
    hourCycle: "h23",
  });

// An enum's name, as in `KIND_CHECKPOINT_SAVED`, as words.
export const words = (name) =>
  String(name).replace(/^KIND_/, "").replaceAll("_", " ").toLowerCase();
