"use strict";
// Draws the timeline. Times are microseconds, and timeline.py describes the data.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const [axis, canvas, tip] = ["axis", "timeline", "tip"].map(byId);

const GUTTER = 230, AXIS = 22, HEADING = 26, LANE = 20, TALLEST = 64, PADDING = 3;
const FIELDS = 4; // numbers to a span
const FONT = "12px Inter, system-ui, sans-serif";
const whole = Math.max(data.length, 1);

let view = { start: 0, length: whole };
let selection = null; // the ends of a drag, in pixels
let width = 0, height = 0, frame = 0, styles;

// A crowded track gets thinner rows, and then several lanes to a row.
data.tracks.forEach((track, i) => {
  track.opens = track.section !== data.tracks[i - 1]?.section;
  track.fold = Math.ceil(track.lanes.length / (TALLEST / 2));
  track.rows = Math.ceil(track.lanes.length / track.fold);
  track.pitch = Math.min(LANE, Math.floor(TALLEST / track.rows));
  track.top = height + (track.opens ? HEADING : 0) + PADDING;
  height = track.top + track.rows * track.pitch + PADDING;
});

const colours = new Map();
function colour(name) {
  if (!colours.has(name)) colours.set(name, styles.getPropertyValue(`--${name}`));
  return colours.get(name);
}
const scale = () => (width - GUTTER) / view.length;
const xOf = (time) => GUTTER + (time - view.start) * scale();
const timeAt = (x) => view.start + (x - GUTTER) / scale();

function unitFor(time) {
  return time >= 1e6 ? ["s", 1e6] : time >= 1e3 ? ["ms", 1e3] : ["µs", 1];
}

function duration(time) {
  const [unit, size] = unitFor(time);
  return `${Number((time / size).toPrecision(3))} ${unit}`;
}

// Returns the offset of the first span that ends at `time` or later.
function seek(lane, time) {
  let low = 0, high = lane.length / FIELDS;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (lane[middle * FIELDS] + lane[middle * FIELDS + 1] < time) low = middle + 1;
    else high = middle;
  }
  return low * FIELDS;
}

function prepare(element, tall) {
  element.width = width * devicePixelRatio;
  element.height = tall * devicePixelRatio;
  Object.assign(element.style, { width: `${width}px`, height: `${tall}px` });
  const pen = element.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(pen, { font: FONT, textBaseline: "middle" });
}

function write(pen, text, x, y, room, ink) {
  let shown = text.slice(0, room / 3);
  while (shown && pen.measureText(shown).width > room) {
    shown = shown.slice(0, Math.floor(shown.length * 0.9));
  }
  pen.fillStyle = colour(ink);
  pen.fillText(shown === text ? text : `${shown.slice(0, -1)}…`, x, y);
}

function drawGrid(pen) {
  const labels = prepare(axis, AXIS);
  const rough = 110 / scale(), power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((n) => n * power).find((each) => each >= rough);
  const [unit, size] = unitFor(view.start + view.length);
  const digits = Math.max(0, -Math.floor(Math.log10(step / size) + 1e-9));
  labels.fillStyle = colour("soft");
  pen.fillStyle = colour("rule");
  for (let n = Math.ceil(view.start / step); xOf(n * step) < width; n++) {
    const x = Math.round(xOf(n * step)), text = `${((n * step) / size).toFixed(digits)} ${unit}`;
    pen.fillRect(x, 0, 1, height);
    if (x + labels.measureText(text).width < width) labels.fillText(text, x, AXIS / 2);
  }
}

// Spans that are too short or too crowded to draw add up: a pixel is as strong as it is busy.
function drawRow(pen, lanes, y, pitch) {
  const tall = pitch > 3 ? pitch - 1 : pitch, end = view.start + view.length;
  const change = new Float64Array(width + 2); // in how busy a pixel is, from the one before
  const kindAt = new Int32Array(width + 2).fill(-1);
  const edge = (x, sign) => {
    change[Math.floor(x)] += sign * (1 - (x % 1));
    change[Math.floor(x) + 1] += sign * (x % 1);
  };
  for (const lane of lanes) {
    for (let i = seek(lane, view.start); i < lane.length && lane[i] <= end; i += FIELDS) {
      const left = Math.max(xOf(lane[i]), GUTTER);
      const wide = Math.min(xOf(lane[i] + lane[i + 1]), width) - left;
      if (wide < 2 || lanes.length > 1) {
        edge(left, 1);
        edge(left + Math.max(wide, 1e-3), -1);
        kindAt[Math.floor(left)] = lane[i + 2];
        continue;
      }
      const [name, , ink] = data.kinds[lane[i + 2]];
      pen.fillStyle = colour(ink);
      pen.fillRect(left, y, wide > 4 ? wide - 1 : wide, tall);
      if (wide > 44 && tall > 12 && ink !== "quiet") {
        write(pen, name, left + 4, y + tall / 2 + 1, wide - 9, "on-span");
      }
    }
  }
  for (let x = GUTTER, busy = 0; x < width; x++) {
    busy += change[x];
    if (kindAt[x] >= 0) pen.fillStyle = colour(data.kinds[kindAt[x]][2]);
    if (busy < 1e-6) continue;
    pen.globalAlpha = 0.3 + 0.7 * Math.min(1, busy / lanes.length);
    pen.fillRect(x, y, 1, tall);
  }
  pen.globalAlpha = 1;
}

const lanesOf = (track, row) => track.lanes.slice(row * track.fold, (row + 1) * track.fold);

function drawTrack(pen, track) {
  if (track.opens) {
    const top = track.top - PADDING - HEADING;
    pen.fillStyle = colour("page");
    pen.fillRect(0, top + 2, width, HEADING - 4);
    pen.font = `600 ${FONT}`;
    write(pen, track.section, 8, top + HEADING / 2 + 1, width - 16, "ink");
    pen.font = FONT;
  }
  write(pen, track.title, 18, track.top + LANE / 2, GUTTER - 28, "ink");
  if (track.pitch < LANE) {
    const peak = `up to ${track.lanes.length.toLocaleString("en")} at once`;
    write(pen, peak, 18, track.top + 1.4 * LANE, GUTTER - 28, "soft");
  }
  for (let row = 0; row < track.rows; row++) {
    drawRow(pen, lanesOf(track, row), track.top + row * track.pitch, track.pitch);
  }
}

function draw() {
  frame = 0;
  styles = getComputedStyle(document.documentElement);
  colours.clear();
  canvas.style.height = `${height}px`; // first, since it decides if the window has a scroll bar
  width = Math.max(byId("tracks").clientWidth, GUTTER + 100);
  const pen = prepare(canvas, height);
  drawGrid(pen);
  for (const track of data.tracks) drawTrack(pen, track);
  if (selection) {
    Object.assign(pen, { fillStyle: colour("ink"), globalAlpha: 0.12 });
    pen.fillRect(selection[0], 0, selection[1] - selection[0], height);
  }
  byId("reset").disabled = view.length === whole;
}

function redraw() {
  frame ||= requestAnimationFrame(draw);
}

function show(start, length) {
  length = Math.min(Math.max(length, 1), whole);
  view = { start: Math.min(Math.max(start, 0), whole - length), length };
  tip.hidden = true;
  redraw();
}

function zoom(factor, about = view.start + view.length / 2) {
  factor = Math.max(factor, 1 / view.length);
  show(about - (about - view.start) * factor, view.length * factor);
}

const pan = (share) => show(view.start + share * view.length, view.length);

// Returns the lines that describe what is under the pointer, or within two pixels of it.
function describe(x, y) {
  const track = data.tracks.findLast((each) => each.top <= y);
  if (!track) return null;
  if (x < GUTTER) return y < track.top + LANE ? [track.title, track.section, ""] : null;
  for (const slack of [0, 2]) {
    for (const lane of lanesOf(track, Math.floor((y - track.top) / track.pitch))) {
      const i = seek(lane, timeAt(x - slack));
      if (!(lane[i] <= timeAt(x + slack))) continue;
      const [name, kind] = data.kinds[lane[i + 2]];
      const when = `${duration(lane[i + 1])}, from ${duration(lane[i])}`;
      return [name, `${kind}: ${when}`, data.notes[lane[i + 3]]];
    }
  }
  return null;
}

canvas.addEventListener("pointerdown", (event) => {
  if (event.button !== 0 || event.offsetX < GUTTER) return;
  selection = [event.offsetX, event.offsetX];
  canvas.setPointerCapture(event.pointerId);
});

canvas.addEventListener("pointermove", (event) => {
  const lines = selection ? null : describe(event.offsetX, event.offsetY);
  tip.hidden = !lines;
  if (selection) {
    selection[1] = Math.min(Math.max(event.offsetX, GUTTER), width);
    redraw();
  } else if (lines) {
    lines.forEach((line, i) => (tip.children[i].textContent = line));
    tip.style.left = "0"; // so that the edge of the window does not squeeze it
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24)}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
  }
});

canvas.addEventListener("lostpointercapture", () => {
  const [left, right] = selection?.sort((a, b) => a - b) ?? [0, 0];
  selection = null;
  if (right - left > 4) show(timeAt(left), timeAt(right) - timeAt(left));
  else redraw();
});

canvas.addEventListener("wheel", (event) => {
  const sideways = event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY);
  if (event.ctrlKey || event.metaKey) zoom(1.004 ** event.deltaY, timeAt(event.offsetX));
  else if (sideways) pan((event.deltaX || event.deltaY) / (width - GUTTER));
  else return;
  event.preventDefault();
}, { passive: false });

const KEYS = { w: () => zoom(0.6), s: () => zoom(1 / 0.6), a: () => pan(-0.2), d: () => pan(0.2) };
addEventListener("keydown", (event) => event.ctrlKey || event.metaKey || KEYS[event.key]?.());
canvas.addEventListener("pointerleave", () => (tip.hidden = true));
byId("reset").addEventListener("click", () => show(0, whole));
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
draw();
