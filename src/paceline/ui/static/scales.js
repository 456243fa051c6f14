// From values to pixels, with round ticks.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 7 });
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

export function logarithmic([low, high], range, options) {
  const powers = linear([Math.log10(low), Math.log10(high)], range, options);
  const scale = (x) => powers(Math.log10(Math.max(x, low)));
  const decades = Math.log10(high) - Math.log10(low);
  const ends = range.map((pixel) => 10 ** powers.invert(pixel));
  if (decades < 1) scale.ticks = linear(ends, range, { ...options, pad: 0 }).ticks.filter((x) => x >= low);
  else if (decades > 2.5) scale.ticks = powers.ticks.filter(Number.isInteger).map((power) => 10 ** power);
  else {
    const first = Math.floor(Math.log10(low));
    const round = [0, 1, 2, 3].flatMap((i) => [1, 2, 5].map((factor) => factor * 10 ** (first + i)));
    scale.ticks = round.filter((x) => x >= low && x <= ends[1]);
  }
  return scale;
}

export function tickLabel(x) {
  const size = Math.abs(x);
  if (size && (size < 1e-3 || size >= 1e15)) return Number(x.toPrecision(4)).toExponential();
  return size >= 1e4 ? compact.format(x) : String(Number(x.toPrecision(7)));
}
