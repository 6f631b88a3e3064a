// Asking again and again. Each question has its own loop, so a slow one holds up no other.

export const EVERY_MS = 2000;
const REST_PER_WORK = 3; // A cluster that is slow to answer is asked less often.

const sleepers = new Set();

/** Have every loop ask now, or as soon as it has its present answer. */
export function wake() {
  for (const resolve of sleepers) resolve();
}

/** `ask` says whether it got an answer. A hidden tab asks nothing. */
export async function poll(ask, every = () => EVERY_MS) {
  let before_ms = 0;
  while (true) {
    const { promise: due, resolve } = Promise.withResolvers();
    sleepers.add(resolve);
    const began = performance.now();
    const isAnswered = !document.hidden && (await ask());
    const took_ms = performance.now() - began;
    // One slow answer is a stall that is over. It takes two to show that the cluster is slow.
    const period_ms = Math.max(every(), REST_PER_WORK * Math.min(took_ms, before_ms));
    before_ms = isAnswered ? took_ms : 0;
    setTimeout(resolve, period_ms - took_ms);
    await due;
    sleepers.delete(resolve);
  }
}

document.addEventListener("visibilitychange", wake);
