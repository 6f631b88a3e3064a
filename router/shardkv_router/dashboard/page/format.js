// Figures as people read them.

export const number = (value) => Math.round(value).toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const rate = (value) => `${number(value)}/s`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);

export const counted = (count, noun, plural = `${noun}s`) =>
  `${number(count)} ${count === 1 ? noun : plural}`;

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return power ? `${(bytes / 1000 ** power).toFixed(1)} ${"KMGT"[power - 1]}B` : `${bytes} B`;
}

export function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
export const dotted = (parts) => parts.filter(Boolean).join(" · ");
