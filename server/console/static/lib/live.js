// Decides when to fetch again: at once for an alert or an incident, and otherwise every few seconds.

const EVERY_MS = 3000;
const AFTER_NEWS_MS = 150;
const REST_FACTOR = 4; // A slow answer earns the server a rest this many times as long.
const MAX_REST_MS = 10_000; // The page says "Live", so it may not fall far behind.

/** Calls `refresh` for as long as the tab can be seen. Returns a function that calls it now. */
export function keepFresh(refresh) {
  let timer, stream;
  let [running, dueAt, restUntil, hasNews] = [0, 0, 0, false];

  async function run() {
    const started = performance.now();
    clearTimeout(timer);
    running += 1;
    hasNews = false;
    try {
      await refresh();
    } finally {
      running -= 1;
      restUntil = performance.now() + Math.min(REST_FACTOR * (performance.now() - started), MAX_REST_MS);
      dueAt = Infinity;
      schedule(hasNews ? AFTER_NEWS_MS : EVERY_MS);
    }
  }

  function schedule(delayMs) {
    const at = Math.max(performance.now() + delayMs, restUntil);
    if (running || document.hidden || at >= dueAt) return;
    clearTimeout(timer);
    dueAt = at;
    timer = setTimeout(run, at - performance.now());
  }

  function onNews() {
    hasNews = true;
    schedule(AFTER_NEWS_MS);
  }

  // A browser allows six connections to a server, so tabs in the background must not each hold one.
  function follow() {
    stream?.close();
    if (document.hidden) return;
    stream = new EventSource("v1/stream");
    for (const type of ["alert", "incident"]) stream.addEventListener(type, onNews);
  }

  document.addEventListener("visibilitychange", () => {
    follow();
    if (!document.hidden) run();
  });
  follow();
  return run;
}
