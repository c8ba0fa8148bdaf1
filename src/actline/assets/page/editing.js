// The editing commands, and teaching.

const visitedSegments = new Set(); // the person and first frame of the segments that "Least certain" has shown

/** Whether the playhead is in a segment of the scene or of the selected person. Otherwise a toast says why not. */
function requireCurrentSegment() {
  if (state.subject === "people") showToast("Select a person or the scene first: click a box or a lane, or press P.");
  else if (!isInTrack()) showToast(`${getPersonName(getSelectedPerson())} is not in this frame.`);
  else return true;
  return false;
}

/** Registers a command that calls `run(segment, submit)` for the current segment, unless the filter hides it. */
function registerEdit(name, keys, run, options = { canRepeat: false }) {
  registerCommand(name, keys, () => {
    if (!requireCurrentSegment()) return;
    const segment = getCurrentSegment();
    if (passesFilter(segment)) run(segment, beginEdit(segment));
    else showToast(`The filter hides segment ${state.index + 1}. Choose a card, or All.`);
  }, options);
}

function moveBoundary(submit, frame, to, [before, after] = getSegmentsAround(frame)) {
  if (!before || !after) return showToast(`The start and the end of ${getSelectedPerson() ? "a track" : "the timeline"} cannot be moved.`);
  if (to <= before.first || to >= after.stop) return showToast("A boundary cannot pass the next one. Merge instead.");
  if (to !== frame) submit({ kind: "move", frame, to });
  stepFrames(to - state.frame);
}

/** Returns the segments that end and that start at `frame`; either may be undefined. */
function getSegmentsAround(frame) {
  const before = state.segments[getIndexAtFrame(frame - 1)], after = state.segments[getIndexAtFrame(frame)];
  return [before.stop === frame ? before : undefined, after.first === frame ? after : undefined];
}

function nudgeBoundary({ first, stop }, submit, count) {
  const isLast = state.index === state.segments.length - 1;
  const frame = state.index && (isLast || state.frame - first < stop - state.frame) ? first : stop;
  moveBoundary(submit, frame, frame + count);
}

function mergeAt(submit, frame, intoNext) {
  const pair = getSegmentsAround(frame);
  if (!pair.every(Boolean)) showToast("There is no segment on that side.");
  else if (!pair.every(passesFilter)) showToast("The filter hides the adjacent segment. Choose All to merge with it.");
  else submit({ kind: "merge", frame, intoNext });
}

function setRange(range) {
  state.range = range;
  requestRedraw();
}

function markRangeStart() {
  if (!requireCurrentSegment()) return;
  setRange({ first: state.frame, stop: state.range?.stop > state.frame ? state.range.stop : getCurrentSegment().stop });
}

function markRangeEnd() {
  if (!requireCurrentSegment()) return;
  const first = state.range?.first <= state.frame ? state.range.first : getCurrentSegment().first, stop = state.frame + 1;
  const submit = beginEdit(), person = getSelectedPerson()?.id, index = getIndexAtFrame(first);
  const text = getSetLabel(state.segments[index]) ?? getSetLabel(state.segments[Math.max(index - 1, 0)]) ?? "";
  setRange({ first, stop });
  openLabelField({ command: "markOut", caption: `Frames ${first}–${stop}`, text, onAccept: (label) => submit({ kind: "mark", person, frame: first, stop, label }) });
}

function renameSegment(segment, submit) {
  setRange(null);
  const ranking = segment.actions.map(([label]) => label), caption = `${getSelectedPerson() ? `${truncate(getPersonName(getSelectedPerson()), 20)}, segment` : "Segment"} ${state.index + 1}`;
  openLabelField({ command: "rename", caption, text: segment.label ?? "", ranking, onAccept: (label) => submit({ kind: "rename", label }) });
}

function renameSet(segment, submit) {
  if (!segment.repetition) return showToast("Choose a repetition of the set first.");
  const text = getSetLabel(segment) ?? "", caption = `Set ${segment.set ?? 1}`;
  openLabelField({ command: "renameSet", caption, text, onAccept: (label) => submit({ kind: "renameSet", label }) });
}

function acceptGuess(segment, submit) {
  const [label] = getGuess(segment) ?? [];
  if (label) submit({ kind: getSet(segment)?.guess ? "renameSet" : "rename", label });
  else showToast("This segment has no unsure label to accept.");
}

function editTags(segment, submit) {
  openField({
    command: "tags",
    caption: `Tags of ${state.index + 1}`,
    placeholder: "Tags with commas between them, or nothing",
    text: segment.tags.join(", "),
    isList: true,
    suggestions: [...new Set(state.segments.flatMap((other) => other.tags))],
    onAccept: (text) => submit({ kind: "tags", tags: text.split(",").map((tag) => tag.trim()).filter(Boolean) }),
  });
}

/** With people, it chooses among the segments of all of them. */
function seekToLeastCertain() {
  const segments = state.subject === "scene" ? state.scene : state.people.flatMap((person) => person.segments);
  const unreviewed = segments.filter((segment) => !segment.reviewed && !isOutOfView(segment) && passesFilter(segment));
  const getKey = (segment) => `${segment.person} ${segment.first}`;
  if (!unreviewed.length) return showToast("Every segment shown is reviewed.");
  if (unreviewed.every((segment) => visitedSegments.has(getKey(segment)))) visitedSegments.clear();
  const next = unreviewed.filter((segment) => !visitedSegments.has(getKey(segment))).reduce((a, b) => (b.certainty < a.certainty ? b : a));
  visitedSegments.add(getKey(next));
  seek(next.first);
  setSubject(next.person ?? "scene");
}

/** Waits for `task`, a promise of the server's task state. A teaching result stays on screen until it is closed. */
async function followTeaching(task) {
  $("#teach").disabled = true;
  try {
    const result = await waitForTask(await task);
    if (result?.model) {
      $("#taught span").textContent = [result.message, ...result.errors].join(" ");
      $("#taught").hidden = false;
    }
  } catch (error) {
    showToast(error.message);
  }
  $("#teach").disabled = false;
  visitedSegments.clear();
  synchronize();
}

hooks.beginBoundaryDrag = (frame) => {
  const pair = getSegmentsAround(frame), submit = beginEdit(pair[1]);
  return (to) => moveBoundary(submit, frame, to, pair);
};
on("open", () => {
  if (state.data.model === "none" && state.scene.length === 1 && !state.data.people) showToast("Press I on an action's first frame and O on its last, and name it.");
  visitedSegments.clear();
});
$("#teach").addEventListener("click", () => followTeaching(saving.queue.then(() => request("teach", {}))));
$("#taught button").addEventListener("click", () => ($("#taught").hidden = true));
// Teaching continues on the server across page loads.
request("task").then((task) => task.done || followTeaching(task), (error) => showToast(error.message));

registerEdit("confirmSegment", "", (_, submit) => {
  const next = getAdjacentSegment(1);
  submit({ kind: "confirm" });
  if (next) seek(next.first);
});
// With the field open, Confirm saves the typed text instead of the old label.
registerCommand("confirm", "c", () => (field ? acceptField() : runCommand("confirmSegment")), { canRepeat: false });
registerEdit("accept", "a", acceptGuess);
registerEdit("rename", "r Enter F2", renameSegment);
registerEdit("renameSet", "Shift+r", renameSet);
registerEdit("tags", "g", editTags);
registerEdit("reject", "x", (_, submit) => submit({ kind: "reject" }));
registerEdit("split", "s", (_, submit) => submit({ kind: "split", frame: state.frame }));
registerEdit("merge", "m", (segment, submit) => mergeAt(submit, segment.stop, false));
registerEdit("mergeBack", "Shift+m", (segment, submit) => mergeAt(submit, segment.first, true));
registerEdit("earlier", ",", (segment, submit) => nudgeBoundary(segment, submit, -1), { canRepeat: true });
registerEdit("later", ".", (segment, submit) => nudgeBoundary(segment, submit, 1), { canRepeat: true });
registerEdit("startHere", "[", (segment, submit) => moveBoundary(submit, segment.first, state.frame));
registerEdit("endHere", "]", (segment, submit) => moveBoundary(submit, segment.stop, state.frame + 1));
registerCommand("markIn", "i", markRangeStart);
registerCommand("markOut", "o", markRangeEnd, { canRepeat: false });
registerCommand("cancel", "Escape", () => (state.range ? setRange(null) : runCommand("showPeople")));
registerCommand("leastCertain", "u", seekToLeastCertain);
registerCommand("undo", "z Ctrl+z", () => beginEdit()({ kind: "undo" }));
registerCommand("redo", "Shift+z Ctrl+Shift+z Ctrl+y", () => beginEdit()({ kind: "redo" }));
registerCommand("teach", "Shift+t", () => $("#teach").click());
addHelpEntry("C", "Confirm, and go to the next segment");
addHelpEntry("A", "Accept the unsure label");
addHelpEntry("R  Enter", "Rename; Tab completes");
addHelpEntry("Shift+R", "Rename a set of repetitions");
addHelpEntry("G", "Edit the tags");
addHelpEntry("X", "Reject the label or the repetition; without one, the tags");
addHelpEntry("S", "Split before this frame");
addHelpEntry("M  Shift+M", "Merge with the next or the previous segment");
addHelpEntry(",  .", "Move the nearest boundary by one frame");
addHelpEntry("[  ]", "Start or end the segment with this frame");
addHelpEntry("I  O", "Mark a range's first and last frame, and name it");
addHelpEntry("U", "Go to the least certain segment");
addHelpEntry("Z  Shift+Z", "Undo and redo, also with Ctrl or ⌘");
addHelpEntry("Shift+T", "Teach from the reviewed segments");
