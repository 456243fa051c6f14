// What the user has chosen in a view lives in its address, and so outlasts a reload, Back and a copy.

export const currentPath = () => location.hash.split("?")[0];
export const chosen = () => new URLSearchParams(location.hash.slice(currentPath().length));

/** A value may be a list. One that is null, false or "" is left out. */
export function addressOf(path, values, query = new URLSearchParams()) {
  for (const [name, value] of Object.entries(values)) {
    query.delete(name);
    for (const each of [value].flat()) if (each || each === 0) query.append(name, each);
  }
  return query.size ? `${path}?${String(query).replaceAll("%40", "@")}` : path;
}

let shown;

/** Changes the address in place, so that Back leaves the view. */
export function remember(values) {
  if (location.hash !== shown) return; // the browser has moved on, and is about to say so
  history.replaceState(null, "", addressOf(currentPath() || "#/runs", values, chosen()));
  shown = location.hash;
}

/** Call this as a view opens. It scrolls to the address's place once there is content enough. */
export function enter(signal) {
  shown = location.hash;
  history.scrollRestoration = "manual";
  scrollTo(0, 0);
  let wanted;
  let placed = 0;
  const aim = (y) => {
    wanted = y;
    document.documentElement.style.overflowAnchor = y ? "none" : ""; // it would pass for the user's move
  };
  aim(Number(chosen().get("y")) || 0);
  const growth = new ResizeObserver(() => {
    if (wanted) scrollTo(0, wanted);
    placed = scrollY;
  });
  growth.observe(document.body);
  let timer;
  const save = () => wanted || signal.aborted || remember({ y: Math.round(scrollY) || null });
  const on = (type, listener) => addEventListener(type, listener, { signal, capture: true, passive: true });
  for (const type of ["wheel", "pointerdown", "keydown"]) on(type, () => aim(0));
  on("click", save);
  on("scroll", () => {
    if (Math.abs(scrollY - placed) > 2) aim(0);
    clearTimeout(timer);
    timer = setTimeout(save, 150); // browsers limit how often an address may change
  });
  signal.addEventListener("abort", () => growth.disconnect());
}
