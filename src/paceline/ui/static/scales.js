// From values to pixels, with round ticks.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 15 });
const LARGEST = 1e300; // so that differences do not overflow

export function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const x of values) {
    if (x < low) low = x;
    if (x > high) high = x;
  }
  return low <= high ? [low, high] : [0, 1];
}

export function linear([low, high], [from, to], { ticks = 5, pad = 0, whole = false } = {}) {
  const bounded = (x) => Math.min(Math.max(x, -LARGEST), LARGEST);
  [low, high] = [bounded(low), bounded(high)];
  const isFlat = high - low <= Math.max(Math.abs(high) * 1e-12, 1 / LARGEST);
  const margin = isFlat ? (whole ? 1 : Math.abs(high) * 0.1 + (Math.abs(high) < 1e-290)) : (high - low) * pad;
  [low, high] = [low - margin, high + margin];
  const rough = Math.max((high - low) / ticks, whole ? 1 : 0);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * ([1, 2, 5].find((factor) => unit * factor * 1.3 >= rough) ?? 10);
  const first = Math.ceil(low / step);
  const scale = (x) => from + ((bounded(x) - low) / (high - low)) * (to - from);
  scale.invert = (pixel) => low + ((pixel - from) / (to - from)) * (high - low);
  scale.ticks = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
  return scale;
}

/** It has no place for a value of 0 or less, and takes that for the start of its range. */
export function logarithmic([low, high], range, options) {
  const powers = linear([Math.log10(low), Math.log10(high)], range, options);
  const scale = (x) => (x > 0 ? powers(Math.log10(x)) : range[0]);
  const decades = Math.log10(high) - Math.log10(low);
  const ends = range.map((pixel) => 10 ** powers.invert(pixel));
  let ticks;
  if (decades < 1) ticks = linear(ends, range, { ...options, pad: 0 }).ticks;
  else if (decades > 2.5) ticks = powers.ticks.filter(Number.isInteger).map((power) => 10 ** power);
  else {
    const first = Math.floor(Math.log10(low));
    ticks = [0, 1, 2, 3].flatMap((i) => [1, 2, 5].map((factor) => factor * 10 ** (first + i)));
  }
  scale.ticks = ticks.filter((x) => x > 0 && x < Infinity && x >= ends[0] && x <= ends[1]);
  return scale;
}

/** A tick is a round number, so all of its digits are given. Those past the 15th are noise. */
export function tickLabel(tick) {
  const x = Number(tick.toPrecision(15));
  const size = Math.abs(x);
  if (size && (size < 1e-3 || size >= 1e15)) return x.toExponential();
  return size >= 1e4 ? compact.format(x) : String(x);
}
