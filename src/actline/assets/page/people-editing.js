// Naming, splitting, deleting and merging people. In the "merging" mode the user chooses the other track.

let submitMerge = null; // from `beginPersonEdit`, while in that mode

function beginPersonEdit(person) {
  const { first, stop } = getTrackRange(person), submit = beginEdit();
  return (fields) => submit({ ...fields, person: person.id, track: [first, stop] });
}

/** Registers a command that calls `run(person, submit)` for the selected person. */
function registerPersonEdit(name, keys, run) {
  registerCommand(name, keys, () => {
    const person = getSelectedPerson();
    if (person) run(person, beginPersonEdit(person));
    else if (state.data.people) showToast("Select a person first: click their box or their lane, or press P.");
  }, { canRepeat: false });
}

function renamePerson(person, submit) {
  openField({
    command: "renamePerson",
    caption: `Name of person ${person.id}`,
    placeholder: "A name, or nothing",
    text: person.name ?? "",
    suggestions: [],
    onAccept: (name) => submit({ kind: "renamePerson", name }),
  });
}

function deletePerson(person, submit) {
  submit({ kind: "deletePerson" });
  showToast(`Deleted ${getPersonName(person)}. Z restores the track.`);
}

function startMerging(person, submit) {
  setSpeed(0);
  submitMerge = submit;
  $("#merging span").textContent = `Who is the same person as ${getPersonName(person)}? Click a card, a box or a lane’s name, or use ↑ ↓ and Enter.`;
  const url = getPortraitUrl(person);
  Object.assign($("#merging img"), url ? { src: url, hidden: false } : { hidden: true });
  setMode("merging");
  cardList.scrollTop = 0;
}

/** How unlikely two tracks are to be one person, in seconds. Their distance counts by body heights. */
function computeMergeCost(person, other) {
  const [earlier, later] = [person, other].sort((a, b) => a.segments[0].first - b.segments[0].first);
  const { first, start, end } = getTrackRange(later), gap = start - Math.min(getTrackRange(earlier).end, end);
  const before = getBox(earlier, first) ?? earlier.keyframes.findLast((keyframe) => keyframe[0] <= first && keyframe[3] > 0)?.slice(1);
  const after = later.keyframes[0]?.slice(1);
  if (!before || !after) return Number.MAX_VALUE;
  const distance = Math.hypot(...[0, 1].map((axis) => before[axis] + before[axis + 2] / 2 - after[axis] - after[axis + 2] / 2));
  const isSimultaneous = gap < -1 && getBox(earlier, first);
  return (isSimultaneous ? -1000 * gap : Math.abs(gap)) + distance / Math.max(before[3], after[3]);
}

hooks.listMergeCandidates = () => {
  const person = getSelectedPerson(), others = person ? state.people.filter((other) => other !== person) : [];
  return others.map((other) => [computeMergeCost(person, other), other]).sort((a, b) => a[0] - b[0]).map(([, other]) => other);
};
hooks.mergeWith = (other) => {
  if (other.id === state.subject) return showToast("Choose another person, or press Esc.");
  const submit = submitMerge;
  setMode("browsing");
  submit({ kind: "mergeTracks", other: other.id });
};

/** Focuses the adjacent candidate, and shows the end of their track that is nearer to the selected one. */
function previewCandidate(direction) {
  const cards = [...$("#people").children], card = cards[Math.max(cards.indexOf(document.activeElement) + direction, 0)];
  if (!card) return;
  card.focus();
  const { first, stop } = getTrackRange(state.peopleById.get(Number(card.dataset.person)));
  seek(first < state.segments[0].first ? stop - 1 : first);
}

keyHandlers.merging = (event, key) => {
  const direction = { ArrowDown: 1, ArrowUp: -1 }[key];
  if (direction || key === "Escape") event.preventDefault();
  if (direction) previewCandidate(direction);
  else if (key === "Escape") setMode("browsing");
  else if (/^(Space|[jklb0+=-]|Home|End|(Shift\+)?Arrow(Left|Right))$/.test(key)) runKeyBinding(event, key);
};
// Any command but the player's and the zoom's cancels the merge.
addEventListener("click", ({ target }) => {
  if (state.mode === "merging" && target.closest("#panel button, header button, #search, #scene-name")) setMode("browsing");
}, { capture: true });
on("segments", () => state.mode === "merging" && !getSelectedPerson() && setMode("browsing"));

registerPersonEdit("renamePerson", "n", renamePerson);
registerPersonEdit("splitTrack", "Shift+s", (_, submit) => submit({ kind: "splitTrack", frame: state.frame }));
registerPersonEdit("mergeTracks", "w", startMerging);
registerPersonEdit("deletePerson", "Delete Shift+x", deletePerson);
addHelpEntry("N", "Name the person", "people-only");
addHelpEntry("W", "Merge the person’s track with another", "people-only");
addHelpEntry("Shift+S", "Split the track: from this frame it is another person", "people-only");
addHelpEntry("Shift+X  Delete", "Delete the person", "people-only");
