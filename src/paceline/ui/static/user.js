// What the user is doing, as far as polling has to respect it.

const IDLE_MS = 60_000;
const UNTIL_THE_CLICK_MS = 50;
const on = (types, listener) => types.forEach((type) => addEventListener(type, listener, { capture: true, passive: true }));

let usedAt = Date.now();
on(["pointermove", "pointerdown", "keydown", "wheel", "focus", "hashchange"], (event) => {
  if (event.type !== "focus" || event.target === window) usedAt = Date.now();
});

export const isIdle = () => Date.now() - usedAt > IDLE_MS;

let press = null;
let timer;

function hold() {
  clearTimeout(timer);
  press ??= Promise.withResolvers();
}

function release() {
  clearTimeout(timer);
  timer = setTimeout(() => {
    press?.resolve();
    press = null;
  }, UNTIL_THE_CLICK_MS);
}

on(["pointerdown"], hold);
on(["keydown"], (event) => event.key === " " && hold());
on(["pointerup", "pointercancel", "keyup", "contextmenu", "change"], release);
on(["pointermove"], (event) => press && !event.buttons && release()); // a menu swallows the pointerup
addEventListener("blur", release);

/** A click is lost if its element is replaced or moved between the press and the release. */
export const untilReleased = () => press?.promise;
