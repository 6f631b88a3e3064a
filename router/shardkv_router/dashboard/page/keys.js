// Keys in order, where there is room for only a few characters of each.

const ROOM = 9; // Characters that can be seen even on a phone.
const CONTEXT = 4;

function sharedLength(a = [], b = []) {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}

/** Each from about where it begins to differ from its neighbours. An empty one stays empty. */
export function distinguished(texts) {
  const keys = texts.map((text) => [...text]);
  return keys.map((key, i) => {
    const shared = Math.max(sharedLength(key, keys[i - 1]), sharedLength(key, keys[i + 1]));
    if (shared < ROOM) return texts[i];
    // Begin with a word, or with the time of a timestamp, if one is near.
    const near = key.slice(shared - ROOM + 1, shared);
    const gap = near.findIndex((c, at) => " /_#".includes(c) || (c === "T" && /\d/.test(near[at + 1])));
    return `…${key.slice(gap < 0 ? shared - CONTEXT : shared - ROOM + gap + 2).join("")}`;
  });
}
