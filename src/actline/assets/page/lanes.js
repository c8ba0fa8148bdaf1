// A lane below the strip for each person who appears in its time range. Only the rows in the viewport are drawn.

const laneList = $("#lanes"), laneCanvas = $("#lane-canvas");
const LANE_HEIGHT = 22, MAX_INITIAL_LANES = 24;
const lanes = { candidates: [], people: [], visibleKey: "", lastScrollTime: -Infinity, nameByPerson: new WeakMap() };

const getLaneAtPointer = (event) => lanes.people[Math.floor((event.offsetY + laneList.scrollTop) / LANE_HEIGHT)];

function getLaneName(person) {
  if (!lanes.nameByPerson.has(person)) {
    const button = createElement("button", "", createElement("i", "dot"), createElement("span", "", getPersonName(person)));
    button.style.setProperty("--colour", person.colour);
    Object.assign(button, { title: getPersonName(person), tabIndex: -1 }).dataset.person = person.id;
    lanes.nameByPerson.set(person, button);
  }
  return lanes.nameByPerson.get(person);
}

function drawLanes() {
  if (!state.data.people) return;
  const people = lanes.candidates.filter(({ id, segments }) => id === state.subject || (segments[0].start < view.start + view.length && segments.at(-1).end > view.start));
  if (people.length !== lanes.people.length || people.some((person, row) => person !== lanes.people[row])) {
    $("#lane-names").replaceChildren(...(lanes.people = people).map(getLaneName));
  }
  followVisibleLanes();
  laneCanvas.style.width = `${strip.clientWidth}px`; // The scrollbar must not shift the time axis.
  const { context, fill, width, height } = resetCanvas(laneCanvas), { scrollTop } = laneList;
  for (let row = Math.floor(scrollTop / LANE_HEIGHT); row < people.length && row * LANE_HEIGHT < scrollTop + height; row++) {
    const person = people[row], top = row * LANE_HEIGHT - scrollTop + 1, isSelected = person.id === state.subject;
    getLaneName(person).setAttribute("aria-pressed", isSelected);
    getLaneName(person).classList.toggle("absent", !getBox(person, state.frame));
    fill(isSelected ? "#323845" : "#111317", 0, top, width, LANE_HEIGHT - 2);
    // A track that is narrower than a pixel still gets a mark.
    fill(getLabelColour(null), Math.round(getXAtTime(person.segments[0].start)), top + LANE_HEIGHT / 2 - 3, 2, 4);
    forEachVisibleSegment(person.segments, view.start, view.length, width, (segment, index, left, right) => {
      drawLaneSegment(context, segment, index, [left, top, right - left - (right - left > 4), LANE_HEIGHT - 2], isSelected && index === state.index && isInTrack());
    });
    // So does a match of the filter, such as a fall in an hour.
    for (const segment of isFiltering() ? person.segments.filter(passesFilter) : []) {
      const left = getXAtTime(segment.start);
      if (getXAtTime(segment.end) - left < 2) fill(getSegmentColour(segment), Math.round(left), top, 2, LANE_HEIGHT - 2);
    }
  }
  drawPlayhead(fill, height);
}

function drawLaneSegment(context, segment, index, [left, top, width, height], isCurrent) {
  context.save();
  context.globalAlpha = passesFilter(segment) ? 1 : 0.2;
  context.fillStyle = getSegmentColour(segment, index);
  if (segment.crop) context.fillRect(left, top, width, height);
  else context.fillRect(left, top + height / 2 - 1, width, 2); // The person is out of view.
  context.fillStyle = "#5fd19a";
  if (segment.reviewed) context.fillRect(left, top, width, 3);
  const guess = segment.guess && !segment.reviewed ? `${segment.guess[0]}?` : "";
  // A guess whose question mark is clipped would read as a label.
  const text = segment.repetition ?? segment.label ?? (guess && context.measureText(guess).width + 8 < width ? guess : "");
  if (text && width > MIN_CONTENT_WIDTH && segment.crop) {
    context.beginPath();
    context.rect(left, top, width - 2, height);
    context.clip();
    context.fillStyle = segment.label || segment.repetition ? "#0b0d10" : "#d5dae3";
    context.fillText(text, Math.max(left, 0) + 4, top + 14);
  }
  context.restore();
  Object.assign(context, { strokeStyle: "#ffc24b", lineWidth: 2 });
  if (isCurrent) context.strokeRect(left + 1, top + 1, Math.max(width - 2, 0), height - 2);
}

/** Scrolls to the selected lane, or else to those of the people on screen, whenever they change. */
function followVisibleLanes() {
  const isFollowed = (person) => (getSelectedPerson() ? person.id === state.subject : getBox(person, state.frame));
  const rows = [lanes.people.findLastIndex(isFollowed), lanes.people.findIndex(isFollowed)], key = `${state.subject} ${rows}`;
  if (key === lanes.visibleKey || view.drag) return;
  lanes.visibleKey = key;
  if (rows[0] < 0 || (player.speed && performance.now() - lanes.lastScrollTime < 4000)) return;
  // If they do not all fit, the latest arrivals are shown.
  for (const row of rows.reverse()) laneList.scrollTop = clamp(laneList.scrollTop, (row + 1) * LANE_HEIGHT - laneList.clientHeight, row * LANE_HEIGHT);
}

addPointerListeners(laneCanvas, (event) => {
  const person = getLaneAtPointer(event), time = getTimeAtX(event.offsetX);
  return person?.segments[0].start <= time && time < person.segments.at(-1).end ? [person.id, person.segments] : null;
});
laneList.addEventListener("scroll", requestRedraw);
laneList.addEventListener("wheel", (event) => {
  lanes.lastScrollTime = performance.now();
  const isVertical = !event.ctrlKey && !event.shiftKey && Math.abs(event.deltaY) > Math.abs(event.deltaX);
  if (event.target === laneCanvas && !(isVertical && laneList.scrollHeight > laneList.clientHeight)) zoomOrPan(event);
}, { passive: false });
new ResizeObserver(requestRedraw).observe(laneList);

on("draw", drawLanes);
on("segments filter mode", () => {
  const isFiltered = isFiltering() && state.subject !== "scene" && state.mode !== "merging";
  lanes.candidates = isFiltered ? state.people.filter((person) => person.id === state.subject || hasMatchingSegment(person)) : state.people;
  laneList.style.setProperty("--lane-count", state.people.length);
  requestRedraw();
});
// Open zoomed in if there would be too many lanes to follow.
on("open", () => {
  const starts = state.people.map(({ segments }) => segments[0].start);
  if (starts.length > 3 * MAX_INITIAL_LANES) setView(view.start, Math.min(view.length, Math.max(starts[MAX_INITIAL_LANES] - view.start, 10)));
});
