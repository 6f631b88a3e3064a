// One table's keys against time. A colour means the same rate everywhere and always.

import { byId, h, show } from "./dom.js";
import { number, rate, sum } from "./format.js";

const DECADES = 4; // From idle to 10,000 rows a second in one band, as the legend says.
const SPAN_MIN_S = 60;
const KEY_LABELS = 8;
const RAMPS = {
  light: [[238, 240, 244], [252, 229, 176], [246, 158, 84], [204, 56, 68], [84, 16, 84]],
  dark: [[35, 40, 50], [44, 74, 120], [170, 72, 128], [247, 140, 64], [253, 244, 176]],
};
const STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const canvas = byId("heat-map");
const dark = matchMedia("(prefers-color-scheme: dark)");
let map = null;
let cursor = null; // The cell that is being read: its age and its band.

export function showHeatMap(heatMap) {
  map = heatMap;
  draw();
}

function colour(share) {
  const ramp = dark.matches ? RAMPS.dark : RAMPS.light;
  const place = Math.min(share, 1) * (ramp.length - 1);
  const [from, to] = [ramp[Math.floor(place)], ramp[Math.ceil(place)]];
  return `rgb(${from.map((channel, i) => channel + (to[i] - channel) * (place % 1)).join(" ")})`;
}

const clamp = (value, most) => Math.max(0, Math.min(value, most));
const rateIn = (moment, band) => sum(byId("heat-measure").value.split(" ").map((m) => moment[m][band]));
const ageOf = (moment) => moment.age_s - map.moments.at(-1).age_s;
const momentAt = (age_s) => map.moments.findLast((m) => ageOf(m) + m.span_s > age_s) ?? map.moments[0];

function shownSpan() {
  const oldest = map?.moments[0];
  return Math.max(SPAN_MIN_S, oldest ? ageOf(oldest) + oldest.span_s : 0);
}

function draw() {
  const width = (canvas.width = canvas.clientWidth * devicePixelRatio);
  const height = (canvas.height = canvas.clientHeight * devicePixelRatio);
  const pen = canvas.getContext("2d");
  const span_s = shownSpan();
  const cell = (moment, band) => {
    const x = (age_s) => Math.round(width * (1 - age_s / span_s));
    const y = (edge) => Math.round((height * edge) / map.starts.length);
    const left = x(ageOf(moment) + moment.span_s) - 1; // Or rounding would leave seams.
    return [left, y(band), x(ageOf(moment)) - left, y(band + 1) - y(band)];
  };
  pen.fillStyle = colour(0);
  pen.fillRect(0, 0, width, height);
  for (const moment of map?.moments ?? []) {
    map.starts.forEach((_, band) => {
      pen.fillStyle = colour(Math.log10(1 + rateIn(moment, band)) / DECADES);
      pen.fillRect(...cell(moment, band));
    });
    if (!moment.whole) {
      const [left, , across] = cell(moment, 0);
      pen.fillStyle = "gray";
      pen.fillRect(left, 0, across, 4 * devicePixelRatio);
    }
  }
  if (cursor && map?.moments.length) {
    cursor.band = clamp(cursor.band, map.starts.length - 1);
    pen.strokeStyle = getComputedStyle(canvas).color;
    pen.lineWidth = 2 * devicePixelRatio;
    pen.strokeRect(...cell(momentAt(cursor.age_s), cursor.band));
  }
  drawLegend(span_s);
  show(byId("heat-reading"), reading());
}

function drawLegend(span_s) {
  const scale = byId("heat-scale");
  const pen = scale.getContext("2d");
  for (let x = 0; x < scale.width; x++) {
    pen.fillStyle = colour(x / scale.width);
    pen.fillRect(x, 0, 1, 1);
  }
  const starts = map?.starts ?? [];
  const count = Math.min(KEY_LABELS, starts.length);
  const labels = Array.from({ length: count }, (_, i) => starts[Math.round((i * starts.length) / count)]);
  const short = shortened(labels);
  show(byId("heat-keys"), labels.map((title, i) => h("bdi", { title }, short[i] || "start")));
  const times = [`${number(span_s)} s ago`, `${number(span_s / 2)} s`, "now"];
  show(byId("heat-times"), times.map((time) => h("span", time)));
}

/** There is room for little: a hash loses its zeros, and keys the first words that all share. */
function shortened(labels) {
  if (map?.hashed) return labels.map((label) => label && `${label.slice(0, 2)}…`);
  const named = labels.filter(Boolean);
  let shared = 0;
  while (named.length > 1 && named.every((label) => label[shared] && label[shared] === named[0][shared])) {
    shared++;
  }
  const cut = named[0]?.slice(0, shared).match(/^.{3,}(?:[ /_#]|\dT)/)?.[0].length;
  return labels.map((label) => (label && cut ? `…${label.slice(cut)}` : label));
}

function reading() {
  if (!map?.moments.length) return "No traffic has been sampled yet.";
  if (!cursor) {
    const total = sum(map.starts.map((_, band) => rateIn(map.moments.at(-1), band)));
    return `${total ? `About ${rate(total)}` : "Idle"} now. Colour is rows a second in each band of keys.`;
  }
  const { band } = cursor;
  const moment = momentAt(cursor.age_s);
  return [
    h("bdi", map.starts[band] || "The start"), " to ", h("bdi", map.starts[band + 1] ?? "the end"),
    `, ${number(moment.age_s)} s ago: reads ${rate(moment.reads[band])}, writes ${rate(moment.writes[band])}`,
    !moment.whole && ". A node did not answer then.",
  ];
}

function point(at) {
  cursor = at;
  byId("heat-reading").ariaLive = at ? "polite" : "off";
  draw();
}

canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
  const band = Math.floor((offsetY / canvas.clientHeight) * (map?.starts.length ?? 0));
  point({ age_s: shownSpan() * (1 - offsetX / canvas.clientWidth), band });
});
canvas.addEventListener("keydown", (event) => {
  if (!(event.key in STEPS) || !map?.moments.length) return;
  event.preventDefault();
  const [across, down] = cursor ? STEPS[event.key] : [0, 0];
  const index = map.moments.indexOf(momentAt(cursor?.age_s ?? 0)) + across;
  const moment = map.moments[clamp(index, map.moments.length - 1)];
  point({ age_s: ageOf(moment) + moment.span_s / 2, band: (cursor?.band ?? 0) + down });
});
canvas.addEventListener("pointerleave", () => point(null));
canvas.addEventListener("blur", () => point(null));
byId("heat-measure").addEventListener("change", draw);
dark.addEventListener("change", draw);
new ResizeObserver(draw).observe(canvas);
