// Light or dark: the system's choice, until the reader makes one.

const KEY = "straywatch-theme";
const root = document.documentElement;
const system = matchMedia("(prefers-color-scheme: dark)");

if (localStorage[KEY]) root.dataset.theme = localStorage[KEY];

export function toggleTheme() {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : system.matches;
  localStorage[KEY] = root.dataset.theme = isDark ? "light" : "dark";
}
