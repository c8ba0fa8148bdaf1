// The boxes of people, drawn over the frame that the player displays.

const boxCanvas = $("#boxes");
const CAPTION_HEIGHT = 16, MIN_HIT_SIZE = 14; // pixels
const overlay = { isEnabled: true, targets: [] }; // `targets` are {person, box} in canvas pixels

/** Returns the function that maps a box in displayed pixels onto `element`, which is fitted as by `object-fit: contain`. */
function createBoxTransform(element, width, height) {
  const mediaWidth = element.videoWidth ?? element.naturalWidth, mediaHeight = element.videoHeight ?? element.naturalHeight;
  const zoom = Math.min(width / mediaWidth, height / mediaHeight);
  const left = (width - zoom * mediaWidth) / 2, top = (height - zoom * mediaHeight) / 2;
  // The axes are scaled separately, since a browser may ignore the pixel aspect ratio.
  const scaleX = (zoom * mediaWidth) / state.data.width, scaleY = (zoom * mediaHeight) / state.data.height;
  return ([x, y, boxWidth, boxHeight]) => [left + x * scaleX, top + y * scaleY, boxWidth * scaleX, boxHeight * scaleY];
}

function drawBoxes() {
  if (!state.data.people) return;
  const { context, fill, width, height } = resetCanvas(boxCanvas), [element, frame] = getDisplayedFrame();
  overlay.targets = [];
  if (!overlay.isEnabled || frame === null) return;
  const transform = createBoxTransform(element, width, height), picture = transform([0, 0, state.data.width, state.data.height]);
  context.save();
  context.beginPath();
  context.rect(...picture);
  context.clip();
  if (state.data.crop) {
    fill("#0008", ...picture);
    context.clearRect(...transform(state.data.crop));
  }
  // The selected person is first, so that their caption is placed first.
  const people = listPeopleAt(frame).sort((a, b) => (b.id === state.subject) - (a.id === state.subject));
  overlay.targets = people.map((person) => ({ person, box: transform(getBox(person, frame)) }));
  const items = overlay.targets.map(({ person, box }) => {
    const segment = person.segments[getIndexAtFrame(frame, person.segments)], isSelected = person.id === state.subject;
    const isDimmed = !isSelected && state.mode !== "merging" && (getSelectedPerson() || (state.subject === "people" && !passesFilter(segment)));
    const name = truncate(person.name ?? String(person.id), 20), action = segment.repetition ? getSegmentName(segment) : segment.label;
    return { person, box, isSelected, isDimmed, name, fullText: action ? `${name} · ${truncate(action, 32)}` : name };
  });
  // Everyone gets a name first. The action is added where it covers no other caption.
  for (const item of items) item.caption = placeCaption(context, item.isSelected ? item.fullText : item.name, item, items, picture, true);
  for (const item of items) item.caption = placeCaption(context, item.fullText, item, items, picture) ?? item.caption;
  items.reverse();
  for (const { person, box, isSelected, isDimmed } of items) {
    context.globalAlpha = isDimmed ? 0.55 : 1;
    for (const [colour, lineWidth] of [["#0007", isSelected ? 5 : 3.5], [person.colour, isSelected ? 3 : 1.5]]) {
      Object.assign(context, { strokeStyle: colour, lineWidth });
      context.strokeRect(...box);
    }
  }
  for (const { person, isDimmed, caption } of items) {
    context.globalAlpha = isDimmed ? 0.7 : 1;
    fill(person.colour, caption.x, caption.y, caption.width, CAPTION_HEIGHT);
    context.fillStyle = "#0b0d10";
    context.fillText(caption.text, caption.x + 4, caption.y + 12);
  }
  context.restore();
}

/** Returns a position above or below the box of `item` that covers no caption of the other `items`; with `isRequired`, any. */
function placeCaption(context, text, item, items, [left, top, pictureWidth, pictureHeight], isRequired = false) {
  const [x, y, boxWidth, boxHeight] = item.box, width = context.measureText(text).width + 8;
  const candidates = [y - CAPTION_HEIGHT, y + boxHeight].flatMap((captionY) => [x - 1, x + boxWidth + 1 - width].map((captionX) => (
    { text, width, x: clamp(captionX, left, left + pictureWidth - width), y: clamp(captionY, top, top + pictureHeight - CAPTION_HEIGHT) }
  )));
  const overlaps = (a, b) => b && a.x < b.x + b.width && b.x < a.x + a.width && Math.abs(a.y - b.y) < CAPTION_HEIGHT;
  return candidates.find((candidate) => !items.some((other) => other !== item && overlaps(candidate, other.caption))) ?? (isRequired ? candidates[0] : null);
}

const requestBoxRedraw = createRedrawScheduler(drawBoxes);

/** The person with the smallest box under the pointer, so that one who is inside another's box can be selected. */
function getPersonAtPointer(event) {
  const { left, top } = boxCanvas.getBoundingClientRect(), point = [event.clientX - left, event.clientY - top];
  const contains = ({ box }) => point.every((value, axis) => Math.abs(value - box[axis] - box[axis + 2] / 2) <= Math.max(box[axis + 2], MIN_HIT_SIZE) / 2);
  const isOverMedia = state.data.people && state.mode !== "naming" && event.target.matches("video, #screen");
  return isOverMedia ? overlay.targets.filter(contains).sort((a, b) => a.box[2] * a.box[3] - b.box[2] * b.box[3])[0]?.person : undefined;
}

// A click on a box selects that person, and does not reach the video, where it would start playback.
for (const type of ["click", "dblclick"]) {
  $("#screen").addEventListener(type, (event) => {
    const person = getPersonAtPointer(event);
    if (!person) return;
    event.stopPropagation();
    if (event.detail > 1) return;
    if (state.mode === "merging") hooks.mergeWith(person);
    else setSubject(person.id);
  }, { capture: true });
}
$("#screen").addEventListener("pointermove", (event) => ($("#screen").style.cursor = getPersonAtPointer(event) ? "pointer" : ""));
on("displayed", drawBoxes); // at once, in the same paint as the video's frame
on("segments filter mode frame", requestBoxRedraw);
new ResizeObserver(requestBoxRedraw).observe(boxCanvas);

registerCommand("boxes", "b", () => {
  $("#show-boxes").setAttribute("aria-pressed", (overlay.isEnabled = !overlay.isEnabled));
  requestBoxRedraw();
});
addHelpEntry("B", "Show or hide the boxes", "people-only");
