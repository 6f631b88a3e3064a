// One table's keys against time. A colour means the same rate everywhere and always, and what is not
// known is hatched.

import { byId, h, show } from "./dom.js";
import { number, rate, sum } from "./format.js";
import { distinguished } from "./keys.js";

const DECADES = 4; // From idle to 10,000 rows a second in one band, as the legend says.
const SPAN_MIN_S = 60;
const SPAN_MAX_S = 310;
const PRESENT_S = 5; // The latest moment stands for now, unless it is older than this.
const ROUNDING_S = 0.05;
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
const present = () => map?.moments.slice(-1).find((moment) => moment.age_s < PRESENT_S);
const ageOf = (moment) => moment.age_s - (present()?.age_s ?? 0);
const momentAt = (age_s) =>
  map.moments.findLast((m) => ageOf(m) - ROUNDING_S <= age_s && age_s < ageOf(m) + m.span_s + ROUNDING_S);

function shownSpan() {
  const oldest = map?.moments[0];
  return Math.max(SPAN_MIN_S, Math.min(oldest ? ageOf(oldest) + oldest.span_s : 0, SPAN_MAX_S));
}

function hatching(pen) {
  const side = Math.ceil(8 * devicePixelRatio);
  const tile = new OffscreenCanvas(side, side).getContext("2d");
  tile.strokeStyle = "rgb(128 134 146 / 45%)";
  tile.lineWidth = devicePixelRatio;
  tile.stroke(new Path2D(`M0 ${side} L${side} 0`));
  return pen.createPattern(tile.canvas, "repeat");
}

function draw() {
  const width = (canvas.width = canvas.clientWidth * devicePixelRatio);
  const height = (canvas.height = canvas.clientHeight * devicePixelRatio);
  if (!width || !height) return; // It is hidden, or has no room.
  const pen = canvas.getContext("2d");
  const span_s = shownSpan();
  const unknown = hatching(pen);
  const fill = (style, area) => {
    pen.fillStyle = style;
    pen.fillRect(...area);
  };
  const cell = (age_s, across_s, band) => {
    const x = (at_s) => Math.round(width * (1 - at_s / span_s));
    const y = (edge) => Math.round((height * edge) / map.starts.length);
    const left = x(age_s + across_s) - 1; // Or rounding would leave seams.
    return [left, y(band), x(age_s) - left, y(band + 1) - y(band)];
  };
  fill(unknown, [0, 0, width, height]);
  for (const moment of map?.moments ?? []) {
    map.starts.forEach((_, band) => {
      const area = cell(ageOf(moment), moment.span_s, band);
      fill(colour(Math.log10(1 + rateIn(moment, band) + moment.unplaced / map.starts.length) / DECADES), area);
      if (moment.unplaced || !moment.whole) fill(unknown, area);
    });
  }
  if (cursor && map) {
    const moment = momentAt(cursor.age_s);
    cursor.band = clamp(cursor.band, map.starts.length - 1);
    pen.strokeStyle = getComputedStyle(canvas).color;
    pen.lineWidth = 2 * devicePixelRatio;
    pen.strokeRect(...cell(moment ? ageOf(moment) : cursor.age_s - 1, moment?.span_s ?? 2, cursor.band));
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
  const short = map?.hashed ? labels.map((hash) => hash && `${hash.slice(0, 2)}…`) : distinguished(labels);
  show(byId("heat-keys"), labels.map((title, i) => h("bdi", { title }, short[i] || "start")));
  const times = [`${number(span_s)} s ago`, `${number(span_s / 2)} s`, "now"];
  show(byId("heat-times"), times.map((time) => h("span", time)));
}

function reading() {
  if (!map) return "There is no traffic to show yet.";
  if (!cursor) {
    if (!present()) return "Nothing is known of the traffic now.";
    const total = present().unplaced + sum(map.starts.map((_, band) => rateIn(present(), band)));
    return `${total ? `About ${rate(total)}` : "Idle"} now. Point at a cell or tap it to read it.`;
  }
  const { age_s, band } = cursor;
  const moment = momentAt(age_s);
  if (!moment) return `${number(age_s)} s ago: not known. This router was not running, or no node answered it.`;
  const when = `${number(moment.age_s)} s ago`;
  if (moment.unplaced) return `${when}: ${rate(moment.unplaced)} in the whole table, before it was salted or rekeyed.`;
  const [from, to] = [map.starts[band] || (map.hashed ? "0" : "The start"), map.starts[band + 1] ?? "the end"];
  return [
    `${when}: reads ${rate(moment.reads[band])}, writes ${rate(moment.writes[band])}.`,
    !moment.whole && " A node did not answer then.",
    h("span.band", map.hashed && "Hashes: ", h("bdi", from), " to ", h("bdi", to)),
  ];
}

function point(at) {
  cursor = at;
  byId("heat-reading").ariaLive = at ? "polite" : "off";
  draw();
}

function pointAt({ offsetX, offsetY }) {
  const band = Math.floor((offsetY / canvas.clientHeight) * (map?.starts.length ?? 0));
  point({ age_s: shownSpan() * clamp(1 - offsetX / canvas.clientWidth, 1), band });
}

canvas.addEventListener("pointerdown", pointAt);
canvas.addEventListener("pointermove", pointAt);
canvas.addEventListener("pointerup", ({ pointerType }) => {
  if (pointerType !== "mouse") byId("heat-reading").scrollIntoView({ block: "nearest" });
});
canvas.addEventListener("keydown", (event) => {
  if (!(event.key in STEPS) || !map?.moments.length) return;
  event.preventDefault();
  const [across, down] = cursor ? STEPS[event.key] : [0, 0];
  const index = map.moments.indexOf(momentAt(cursor?.age_s ?? 0) ?? map.moments.at(-1)) + across;
  const moment = map.moments[clamp(index, map.moments.length - 1)];
  point({ age_s: ageOf(moment) + moment.span_s / 2, band: (cursor?.band ?? 0) + down });
});
// A finger leaves as it lifts, and its reading must stay.
canvas.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && point(null));
canvas.addEventListener("blur", () => point(null));
byId("heat-measure").addEventListener("change", draw);
dark.addEventListener("change", draw);
new ResizeObserver(draw).observe(canvas);
