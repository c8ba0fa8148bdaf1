// Shared state and formatting helpers. The scripts are concatenated into one module.

const state = {
  data: null, // from report.build_page_data
  scene: [], // the segments that tile the video
  people: [], // from report.build_person_data, by first frame; an edit replaces the object of a person
  peopleById: new Map(),
  subject: "scene", // what is listed and edited: "scene", a person's id, or "people" for the list of all
  segments: [], // of the selected person, or else of the scene
  frame: 0,
  index: 0, // in `segments`, of the one that contains the frame or is nearest to it
  times: null, // each frame's start time, if frames are not evenly spaced
  mode: "browsing", // or "naming", "searching" or "merging"; see commands.js
  filter: undefined, // a label, or null for the segments without one
  textFilter: null, // a predicate on a segment's label and tags
  range: null, // {first, stop}, while one is being marked
};

// Behaviour that differs between the report and the review page
const hooks = { getThumbnailUrl: null, getStillUrl: null, onUnplayable: null, beginBoundaryDrag: null, listMergeCandidates: null, mergeWith: null };

// Events: "open" (another timeline), "segments", "filter", "current", "frame", "mode", "draw" (the strip),
// and from the player "ready" and "displayed" (another frame is on screen)
const events = new EventTarget();
const emit = (name) => events.dispatchEvent(new Event(name));
const on = (names, listener) => names.split(" ").forEach((name) => events.addEventListener(name, listener));

const $ = (selector) => document.querySelector(selector);
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const pluralize = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const truncate = (text, length) => ([...text].length > length ? `${[...text].slice(0, length - 1).join("")}…` : text);

/** String children become text nodes, never markup. */
function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function formatTime(seconds, decimals = 2) {
  const rounded = Number(seconds.toFixed(decimals)), minutes = Math.floor(rounded / 60);
  const remainder = (rounded % 60).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0");
  if (minutes < 60) return `${minutes}:${remainder}`;
  return `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${remainder}`;
}

const formatDuration = (seconds) => (seconds < 59.95 ? `${seconds.toFixed(1)} s` : formatTime(seconds, 0));
const getSelectedPerson = () => state.peopleById.get(state.subject);
const getSets = (segment) => (state.peopleById.get(segment.person) ?? state.data).sets;
const getSet = (segment) => getSets(segment)[segment.set - 1];
const getSetLabel = (segment) => getSet(segment)?.label ?? null;
const isOutOfView = (segment) => segment.crop === null && !segment.label; // a person's segment without a box
const formatPercent = (probability) => `${Math.round(100 * probability)}%`;

/** Returns the [label, probability] that the model withheld for this segment's set, or else for the segment. */
const getGuess = (segment) => (segment.reviewed ? null : (getSet(segment)?.guess ?? segment.guess));
const formatGuess = (guess) => (guess ? `Unsure: ${guess[0]}? ${formatPercent(guess[1])}` : "");

function getSegmentName(segment) {
  if (isOutOfView(segment)) return "Out of view";
  if (segment.gap && !segment.label) return "No signal";
  if (segment.repetition) return `${segment.label ?? getSetLabel(segment) ?? "Repetition"} ${segment.repetition}`;
  if (state.data.level === "repetition") return segment.label ?? "Pause";
  return segment.label ?? (segment.tags.join(", ") || (state.data.model ? "No known action" : ""));
}

const colours = new Map();

/** A label keeps its first colour. Hues a golden angle apart stay distinct. */
function getLabelColour(label, index = 0) {
  if (label === null) return index % 2 ? "#707a8c" : "#5b6474";
  if (!colours.has(label)) colours.set(label, `oklch(0.73 0.125 ${Math.round(245 + colours.size * 137.5) % 360})`);
  return colours.get(label);
}

/** Unlabelled repetitions are coloured by set, which distinguishes them from pauses. */
function getSegmentColour(segment, index) {
  const setKey = segment.repetition ? (getSetLabel(segment) ?? segment.set ?? 1) : null;
  return getLabelColour(segment.label ?? setKey, index);
}

const isFiltering = () => state.filter !== undefined || state.textFilter !== null;

function passesFilter(segment) {
  if (state.filter !== undefined && segment.label !== state.filter) return false;
  return state.textFilter?.(segment) ?? true;
}

/** Returns a function that schedules `draw` for the next animation frame, once however often it is called. */
function createRedrawScheduler(draw) {
  let handle = null;
  return () => {
    handle ??= requestAnimationFrame(() => {
      handle = null;
      draw();
    });
  };
}

let toastTimer;

function showToast(message) {
  $("#toast").textContent = capitalize(message);
  $("#toast").hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").hidden = true), 3000 + 50 * message.length);
}
