// Selecting the scene or a person, and the cards of all people.

const cardByPerson = new WeakMap(), summaryByPerson = new WeakMap();

const getPersonName = (person) => person.name ?? `Person ${person.id}`;
const formatPersonCount = (count) => (count === 1 ? "1 person" : `${count.toLocaleString("en")} people`);
const hasMatchingSegment = (person) => person.segments.some((segment) => segment.crop && passesFilter(segment));
const listPeopleAt = (frame) => state.people.filter((person) => getBox(person, frame));

function getTrackRange({ segments }) {
  const head = segments[0], tail = segments.at(-1);
  return { start: head.start, end: tail.end, first: head.first, stop: tail.stop };
}

/** Returns [x, y, width, height] in displayed pixels, or null where the person is absent. Mirrors keyframes.py. */
function getBox({ keyframes, segments }, frame) {
  if (frame < segments[0].first || frame >= segments.at(-1).stop || !(keyframes[0]?.[0] <= frame)) return null;
  const index = findLastIndex(keyframes.length, (i) => keyframes[i][0] <= frame);
  const before = keyframes[index], after = before[0] === frame ? before : keyframes[index + 1];
  if (!after || Math.min(before[3], before[4], after[3], after[4]) <= 0) return null;
  const weight = (frame - before[0]) / (after[0] - before[0] || 1);
  return [1, 2, 3, 4].map((column) => before[column] + weight * (after[column] - before[column]));
}

/** Selects `person`, and seeks to their first segment that passes the filter unless one is on screen. */
function showPerson(person) {
  const isVisible = getBox(person, state.frame) && passesFilter(person.segments[getIndexAtFrame(state.frame, person.segments)]);
  if (!isVisible) seek((person.segments.find((segment) => segment.crop && passesFilter(segment)) ?? person.segments[0]).first);
  setSubject(person.id);
}

/** What a click on a person's card, name or box does. */
const choosePerson = (person) => (state.mode === "merging" ? hooks.mergeWith(person) : showPerson(person));

/** Returns the totals such as "walking 12.0 s", longest first. */
function summarizePerson(person) {
  if (!summaryByPerson.has(person)) {
    const groups = Map.groupBy(person.segments.filter((segment) => segment.label), (segment) => segment.label);
    const totals = [...groups].map(([label, segments]) => [label, sum(segments.map(({ start, end }) => end - start))]);
    const texts = totals.sort((a, b) => b[1] - a[1]).map(([label, seconds]) => `${label} ${formatDuration(seconds)}`);
    const repetitionCount = person.segments.filter((segment) => segment.repetition).length;
    summaryByPerson.set(person, state.data.level === "repetition" ? [pluralize(repetitionCount, "repetition"), ...texts] : texts);
  }
  return summaryByPerson.get(person);
}

/** The thumbnail of a segment that is long, and in which the person is large. */
function getPortraitUrl(person) {
  const getWeight = ({ crop, start, end }) => (crop ? crop[4] * Math.sqrt(end - start) : 0);
  return hooks.getThumbnailUrl(person.segments.reduce((a, b) => (getWeight(b) > getWeight(a) ? b : a)));
}

function getPersonCard(person) {
  if (!cardByPerson.has(person)) {
    const range = getTrackRange(person), summary = summarizePerson(person);
    const badges = [createElement("span", "number", String(person.id)), createElement("span", "length", formatDuration(range.end - range.start))];
    const isReviewed = person.segments.every((segment) => segment.reviewed || !segment.crop);
    const card = createElement("button", "card named", createThumbnail(getPortraitUrl(person), ...badges));
    card.append(createLine("name", getPersonName(person), isReviewed ? "✓" : ""), createLine("", formatRange(range)));
    card.append(createLine("", summary[0] ?? (state.data.model ? "No known action" : "")), createLine("", summary.slice(1).join(", ")));
    card.classList.toggle("reviewed", isReviewed);
    card.style.setProperty("--colour", person.colour);
    card.title = [getPersonName(person), ...summary].join("\n");
    card.dataset.person = person.id;
    cardByPerson.set(person, card);
  }
  return cardByPerson.get(person);
}

function renderPeopleCards() {
  const isMerging = state.mode === "merging", isListed = isMerging || state.subject === "people";
  const people = isMerging ? hooks.listMergeCandidates() : isListed ? state.people.filter((person) => !isFiltering() || hasMatchingSegment(person)) : [];
  const container = $("#people"), cards = people.map(getPersonCard);
  if (cards.length !== container.children.length || cards.some((card, index) => card !== container.children[index])) container.replaceChildren(...cards);
  container.hidden = !isListed;
  $("#nobody").hidden = !isListed || people.length > 0;
  $("#nobody").textContent = isMerging ? "There is no other person." : state.people.length ? "Nobody has such a label or name." : "No person was found.";
  document.body.dataset.list = isListed ? "people" : "segments";
}

function renderSubjectTabs() {
  const person = getSelectedPerson();
  document.body.dataset.subject = person ? "person" : state.subject;
  $("#tab-people b").textContent = state.people.length.toLocaleString("en");
  $("#tab-scene b").textContent = state.scene.length.toLocaleString("en");
  $("#tab-people").setAttribute("aria-pressed", state.subject === "people");
  for (const id of ["#tab-scene", "#scene-name"]) $(id).setAttribute("aria-pressed", state.subject === "scene");
  $("#tab-person").hidden = !person;
  if (!person) return;
  $("#tab-person span").textContent = getPersonName(person);
  $("#tab-person").style.setProperty("--colour", person.colour);
}

/** Selects the adjacent lane in `direction`. The scene's is the first. */
function stepSubject(direction) {
  const people = state.people.filter((person) => person.id === state.subject || !isFiltering() || hasMatchingSegment(person));
  const index = people.findIndex((person) => person.id === state.subject) + direction;
  if (people[index]) showPerson(people[index]);
  else if (index < 0 && state.data.people) setSubject("scene");
}

function cycleVisiblePeople(direction) {
  const people = listPeopleAt(state.frame), index = people.findIndex((person) => person.id === state.subject);
  if (people.length) setSubject(people.at((Math.max(index, direction > 0 ? -1 : 0) + direction) % people.length).id);
  else if (state.data.people) showToast("Nobody is in this frame. Shift+↓ goes to the next person.");
}

// With people, the tools and the totals move to the right, which leaves the left column to the boxes.
on("open", () => {
  const hasPeople = Boolean(state.data.people), tools = $("#tools") ?? "";
  document.body.classList.toggle("has-people", hasPeople);
  if (hasPeople) $("#panel").append(tools, $("#labels"));
  else if ($("#panel #labels")) {
    $("#transport").after(tools);
    $("aside").append($("#labels"));
  }
  (hasPeople ? cardList : $("#labels")).append($("#credit"));
  $("#crowd").hidden = !state.data.maxPeople;
  $("#crowd").textContent = `In crowded frames, actions were recognised for only the ${state.data.maxPeople} largest people.`;
});
on("segments", renderSubjectTabs);
on("segments filter mode", renderPeopleCards);
addEventListener("click", ({ target, detail }) => {
  const person = state.peopleById.get(Number(target.closest("[data-person]")?.dataset.person));
  if (person && detail < 2) choosePerson(person); // A double click would hit the list that the first click opened.
});

registerCommand("showPeople", "", () => state.data.people && setSubject("people"));
registerCommand("showScene", "", () => setSubject("scene"));
registerCommand("nextLane", "Shift+ArrowDown", () => stepSubject(1));
registerCommand("previousLane", "Shift+ArrowUp", () => stepSubject(-1));
registerCommand("nextPerson", "p", () => cycleVisiblePeople(1));
registerCommand("previousPerson", "Shift+p", () => cycleVisiblePeople(-1));
addHelpEntry("P  Shift+P", "Select the next or the previous person in this frame", "people-only");
addHelpEntry("Shift+↑  ↓", "Select the previous or the next lane; Esc lists all people", "people-only");
