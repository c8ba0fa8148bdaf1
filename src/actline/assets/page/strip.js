// The zoomable timeline canvas and its overview. Only the visible time range is drawn.

const strip = $("#strip"), overview = $("#overview");
const RULER_HEIGHT = 22, DRAG_RADIUS = 6, MIN_CONTENT_WIDTH = 14; // pixels
const TICK_INTERVALS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 36000];
const view = { start: 0, length: 1, drag: null, peopleMarks: null };
const thumbnailCache = new Map();

const getTimeRange = () => [state.scene[0].start, state.scene.at(-1).end];
const getTimeAtX = (x) => view.start + (x / strip.clientWidth) * view.length;
const getXAtTime = (time) => ((time - view.start) / view.length) * strip.clientWidth;

function setView(start, length) {
  const [startTime, endTime] = getTimeRange();
  view.length = Math.max(Math.min(Math.max(length, 12 / state.data.rate), endTime - startTime), 0.001);
  view.start = clamp(start, startTime, endTime - view.length);
  requestRedraw();
}

function zoomBy(factor, anchorTime = getFrameTime(state.frame)) {
  const fraction = clamp((anchorTime - view.start) / view.length, 0, 1);
  setView(0, view.length / factor);
  setView(anchorTime - fraction * view.length, view.length);
}

const requestRedraw = createRedrawScheduler(() => {
  drawStrip();
  drawOverview();
  emit("draw");
});

function resetCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas, context = canvas.getContext("2d");
  const size = [width, height].map((length) => Math.round(length * devicePixelRatio));
  if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  context.font = "11px system-ui, sans-serif";
  const fill = (colour, ...box) => {
    context.fillStyle = colour;
    context.fillRect(...box);
  };
  return { context, fill, width, height };
}

/** Calls `draw` for each segment that covers a pixel's centre, with its left and right x. */
function forEachVisibleSegment(segments, start, length, width, draw) {
  const pixel = (time) => Math.round(((time - start) / length) * width);
  for (let index = getIndexAtTime(start, segments); segments[index]?.start < start + length; index++) {
    const segment = segments[index], left = pixel(segment.start), right = pixel(segment.end);
    if (right > Math.max(left, 0)) draw(segment, index, Math.max(left, -3), Math.min(right, width + 3));
  }
}

function getLoadedThumbnail(segment) {
  const url = hooks.getThumbnailUrl(segment);
  if (url && !thumbnailCache.has(url)) {
    if (thumbnailCache.size > 300) thumbnailCache.clear();
    thumbnailCache.set(url, Object.assign(new Image(), { src: url, onload: requestRedraw }));
  }
  return thumbnailCache.get(url)?.naturalWidth ? thumbnailCache.get(url) : null;
}

function drawStrip() {
  const { context, fill, width, height } = resetCanvas(strip), blockHeight = height - RULER_HEIGHT;
  const tickInterval = TICK_INTERVALS.find((seconds) => (seconds / view.length) * width > 70) ?? view.length;
  for (let n = Math.ceil(view.start / tickInterval); n * tickInterval < view.start + view.length; n++) {
    const x = Math.round(getXAtTime(n * tickInterval));
    fill("#9aa3b2", x, 9, 1, RULER_HEIGHT - 11);
    context.fillText(formatTime(n * tickInterval, tickInterval < 1 ? 1 : 0), x + 4, 16);
  }
  forEachVisibleSegment(state.scene, view.start, view.length, width, (segment, index, left, right) => {
    const blockWidth = right - left - (right - left > 4 ? 1 : 0);
    context.globalAlpha = passesFilter(segment) ? 1 : 0.2;
    fill(getSegmentColour(segment, index), left, RULER_HEIGHT, blockWidth, blockHeight);
    if (blockWidth > MIN_CONTENT_WIDTH) drawContent(context, segment, index, left, blockWidth, blockHeight);
    if (segment.reviewed) fill("#5fd19a", left, RULER_HEIGHT - 3, blockWidth, 2);
    context.globalAlpha = 1;
    context.strokeStyle = "#ffc24b";
    context.lineWidth = 2;
    if (state.subject === "scene" && index === state.index) context.strokeRect(left + 1, RULER_HEIGHT + 1, Math.max(blockWidth - 2, 0), blockHeight - 2);
  });
  const x = drawPlayhead(fill, height);
  fill("#fff", x - 5, 0, 10, 7);
}

/** Draws the marked range and the playhead, and returns the playhead's x. */
function drawPlayhead(fill, height) {
  if (state.range) {
    const [left, right] = [state.range.first, state.range.stop].map((frame) => getXAtTime(getFrameTime(frame)));
    fill("#7cb8ff66", left, 0, right - left, height);
    for (const x of [left, right]) fill("#7cb8ff", x - 1, 0, 2, height);
  }
  const x = Math.round(getXAtTime(getFrameTime(view.drag?.to ?? state.frame)));
  fill("#000a", x - 2, 0, 4, height);
  fill("#fff", x - 1, 0, 2, height);
  return x;
}

function drawContent(context, segment, index, left, blockWidth, blockHeight) {
  context.save();
  context.beginPath();
  context.rect(left, RULER_HEIGHT, blockWidth, blockHeight);
  context.clip();
  const image = blockHeight > 50 && getLoadedThumbnail(segment), imageHeight = blockHeight - 20;
  if (image) {
    const imageWidth = (imageHeight * image.naturalWidth) / image.naturalHeight;
    context.fillStyle = "#0007";
    context.fillRect(left, RULER_HEIGHT, blockWidth, imageHeight);
    context.drawImage(image, left + Math.min((blockWidth - imageWidth) / 2, 0), RULER_HEIGHT, imageWidth, imageHeight);
  }
  context.fillStyle = segment.label || segment.repetition ? "#0b0d10" : "#fff";
  const name = segment.repetition ?? segment.label ?? (state.data.level === "repetition" ? "" : (segment.tags[0] ?? index + 1));
  if (blockWidth > 30) context.fillText(name, Math.max(left, 0) + 5, RULER_HEIGHT + (blockHeight > 50 ? blockHeight - 6 : blockHeight / 2 + 4));
  context.restore();
}

function drawOverview() {
  const { context, fill, width, height } = resetCanvas(overview), [startTime, endTime] = getTimeRange();
  const x = (time) => ((time - startTime) / (endTime - startTime)) * width;
  if (state.subject === "scene") {
    forEachVisibleSegment(state.scene, startTime, endTime - startTime, width, (segment, index, left, right) => {
      if (passesFilter(segment)) fill(getSegmentColour(segment, index), left, 4, right - left, height - 8);
    });
  } else {
    if (view.peopleMarks?.length !== width) view.peopleMarks = computePeopleMarks(x, width);
    view.peopleMarks.forEach((colour, column) => fill(colour, column, 4, 1, height - 8));
  }
  const left = x(view.start), blockWidth = Math.max(x(view.start + view.length) - left, 4);
  fill("#191c2288", 0, 0, left, height);
  fill("#191c2288", left + blockWidth, 0, width, height);
  context.strokeStyle = "#e9ecf1";
  context.strokeRect(left + 0.5, 0.5, blockWidth - 1, height - 1);
  fill("#fff", x(getFrameTime(state.frame)) - 1, 0, 2, height);
}

/** Returns the colour of each column in which a listed person has a segment. Short labelled ones, such as a fall, are on top. */
function computePeopleMarks(getX, width) {
  const segments = getListedSegments().filter(passesFilter), marks = new Array(width);
  segments.sort((a, b) => Boolean(a.label) - Boolean(b.label) || b.end - b.start - (a.end - a.start));
  for (const segment of segments) marks.fill(getSegmentColour(segment), Math.floor(getX(segment.start)), Math.ceil(getX(segment.end)));
  return marks;
}

/** The index of the one of `segments` whose start the pointer could drag, or 0. */
function getBoundaryAtPointer(event, segments) {
  if (!hooks.beginBoundaryDrag || !segments) return 0;
  const index = getIndexAtTime(getTimeAtX(event.offsetX), segments), segment = segments[index];
  const left = getXAtTime(segment.start), right = getXAtTime(segment.end);
  const radius = Math.min(event.pointerType === "touch" ? 2 * DRAG_RADIUS : DRAG_RADIUS, (right - left) / 4);
  if (event.offsetX - left < radius) return index;
  return right - event.offsetX < radius && index + 1 < segments.length ? index + 1 : 0;
}

/** Seeks to the start of the segment at `time`, or to `time` itself in the current segment, in unmarked time and in a lane. */
function seekToClick(time) {
  const index = getIndexAtTime(time, state.segments), { first, label, tags, transition, repetition } = state.segments[index];
  const isUnmarked = state.subject !== "scene" || !(label || tags.length || transition || repetition);
  seek(isUnmarked || index === state.index ? getFrameAtTime(time) : first);
}

function dragTo(x) {
  const drag = view.drag;
  if (!drag.commit) return seek(getFrameAtTime(getTimeAtX(x)));
  const [before, after] = drag.pair;
  const nearest = getFrameAtTime(getTimeAtX(x) + getFrameDuration(after) / 2);
  seek((drag.to = clamp(nearest, before.first + 1, after.stop - 1)));
}

/** `getTarget(event)` returns the [subject, segments] under the pointer, or null where a drag only scrubs. */
function addPointerListeners(canvas, getTarget) {
  const getEditableTarget = (event) => (state.mode !== "merging" && getTarget(event)) || [];
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    const [subject, segments] = getEditableTarget(event), index = getBoundaryAtPointer(event, segments);
    if (segments) setSubject(subject);
    const pair = segments?.slice(index - 1, index + 1);
    view.drag = { x: event.offsetX, pair, commit: index && hooks.beginBoundaryDrag(pair[1].first), hasMoved: !segments };
    if (view.drag.hasMoved) dragTo(event.offsetX);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!view.drag) {
      const [, segments] = getEditableTarget(event), index = segments && getIndexAtTime(getTimeAtX(event.offsetX), segments);
      canvas.style.cursor = getBoundaryAtPointer(event, segments) ? "col-resize" : "";
      canvas.title = segments ? `${index + 1} · ${formatTime(segments[index].start)} ${getSegmentName(segments[index])}` : "";
    } else if ((view.drag.hasMoved ||= Math.abs(event.offsetX - view.drag.x) > 3)) {
      if (player.speed) setSpeed(0);
      dragTo(event.offsetX);
    }
  });
  canvas.addEventListener("pointerup", () => {
    const drag = view.drag;
    if (drag && !drag.hasMoved) seekToClick(getTimeAtX(drag.x));
    else if (drag?.to !== undefined) drag.commit(drag.to);
  });
  canvas.addEventListener("lostpointercapture", () => {
    view.drag = null;
    requestRedraw();
  });
}

function zoomOrPan(event) {
  event.preventDefault();
  const deltaX = event.shiftKey ? event.deltaX + event.deltaY : event.deltaX;
  if (Math.abs(deltaX) >= Math.abs(event.deltaY)) setView(getTimeAtX(deltaX), view.length);
  else zoomBy(Math.exp(-event.deltaY / (event.ctrlKey ? 100 : 400)), getTimeAtX(event.offsetX));
}

addPointerListeners(strip, (event) => (event.offsetY < RULER_HEIGHT ? null : ["scene", state.scene]));
strip.addEventListener("wheel", zoomOrPan, { passive: false });

for (const name of ["pointerdown", "pointermove"]) {
  overview.addEventListener(name, (event) => {
    if (event.buttons !== 1) return;
    overview.setPointerCapture(event.pointerId);
    const [startTime, endTime] = getTimeRange(), time = startTime + (event.offsetX / overview.clientWidth) * (endTime - startTime);
    setView(time - view.length / 2, view.length);
    seekToClick(time);
  });
}

// Open zoomed in if the segments would be too narrow to click.
on("open", () => {
  const [startTime, endTime] = getTimeRange(), lengths = state.scene.map((s) => s.end - s.start).sort((a, b) => a - b);
  const isTooDense = lengths.length * MIN_CONTENT_WIDTH > strip.clientWidth;
  setView(startTime, isTooDense ? (lengths[lengths.length >> 1] * strip.clientWidth) / (3 * MIN_CONTENT_WIDTH) : endTime - startTime);
});
on("frame", () => {
  const time = getFrameTime(state.frame), isOutside = time < view.start || time >= view.start + view.length;
  if (isOutside && !view.drag) setView(time - view.length * (player.speed > 0 ? 0.1 : 0.4), view.length);
  requestRedraw();
});
on("segments filter", () => {
  view.peopleMarks = null;
  requestRedraw();
});
new ResizeObserver(requestRedraw).observe(strip);

registerCommand("zoomIn", "+ =", () => zoomBy(2));
registerCommand("zoomOut", "-", () => zoomBy(0.5));
registerCommand("fit", "0", () => setView(0, Infinity));
addHelpEntry("+  −  0", "Zoom in, zoom out, show all; the wheel zooms too");
