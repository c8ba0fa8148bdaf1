// Conversions between frame numbers, times and segment indices.

const TIME_TOLERANCE = 0.001; // seconds; Matroska rounds times to milliseconds

/** Binary search for the last index below `count` that satisfies `predicate`, or 0. */
function findLastIndex(count, predicate) {
  let low = 0, high = count - 1;
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (predicate(middle)) low = middle;
    else high = middle - 1;
  }
  return low;
}

const getIndexAtFrame = (frame, segments = state.segments) => findLastIndex(segments.length, (i) => segments[i].first <= frame);
const getIndexAtTime = (time, segments) => findLastIndex(segments.length, (i) => segments[i].start <= time);
const getCurrentSegment = () => state.segments[state.index];
const isInTrack = () => state.frame >= state.segments[0].first && state.frame < state.segments.at(-1).stop;
const getFrameDuration = (segment) => (segment.end - segment.start) / (segment.stop - segment.first);

function getFrameTime(frame) {
  const segment = state.scene[getIndexAtFrame(frame, state.scene)];
  return state.times?.[frame] ?? segment.start + (frame - segment.first) * getFrameDuration(segment);
}

function getFrameAtTime(time) {
  if (state.times) return findLastIndex(state.times.length - 1, (i) => state.times[i] <= time + TIME_TOLERANCE);
  const segment = state.scene[getIndexAtTime(time + TIME_TOLERANCE, state.scene)];
  return segment.first + Math.floor((time + TIME_TOLERANCE - segment.start) / getFrameDuration(segment));
}

function setFrame(frame) {
  const wasInTrack = isInTrack();
  state.frame = clamp(frame, state.scene[0].first, state.scene.at(-1).stop - 1);
  const index = getIndexAtFrame(state.frame), hasChanged = index !== state.index || wasInTrack !== isInTrack();
  state.index = index;
  if (hasChanged) emit("current");
  emit("frame");
}

/** Stores the scene's segments and the people. If the selected person is not among them, all people are listed. */
function storeTimeline({ scene, people }) {
  people = people.toSorted((a, b) => a.segments[0].first - b.segments[0].first || a.id - b.id);
  Object.assign(state, { scene, people, peopleById: new Map(people.map((person) => [person.id, person])) });
  if (state.subject !== "scene" && !getSelectedPerson()) state.subject = "people";
  state.segments = getSelectedPerson()?.segments ?? scene;
  state.index = getIndexAtFrame(state.frame);
}

function setTimeline(timeline) {
  storeTimeline(timeline);
  emit("segments");
  emit("frame");
}

function setSubject(subject) {
  if (subject === state.subject) return;
  Object.assign(state, { subject, range: null });
  setTimeline(state);
  emit("current");
}
