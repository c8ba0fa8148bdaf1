// Optimistic saving. An edit is predicted locally at once, and the server's response then replaces the prediction.

const saving = {
  timeline: null, // {scene, people}, without the pending edits
  pending: [],
  queue: Promise.resolve(),
  revision: null, // of what is displayed, pending edits included; a promise until those are saved
};

// The undo history's key. It is in storage only between page loads, so that a duplicated tab gets its own.
const clientId = sessionStorage.getItem("client") ?? crypto.randomUUID();
sessionStorage.removeItem("client");
addEventListener("pagehide", () => sessionStorage.setItem("client", clientId));

/** Approximates review_app/people_edits.py. A split or a merge of tracks appears only with the server's response. */
function predictEdit({ scene, people }, edit) {
  if (edit.person === undefined) return { scene: predictSegments(scene, edit), people };
  const predictPerson = (person) => {
    if (edit.kind === "deletePerson") return [];
    if (edit.kind === "renamePerson") return { ...person, name: edit.name || null };
    return edit.track ? person : { ...person, segments: predictSegments(person.segments, edit) };
  };
  return { scene, people: people.flatMap((person) => (person.id === edit.person ? predictPerson(person) : person)) };
}

/** Approximates review_app/edits.py. The segments' frame bounds are exact. */
function predictSegments(segments, edit) {
  const index = getIndexAtFrame(edit.frame, segments), segment = segments[index], before = segments[index - 1];
  const withStart = (original, frame) => ({ ...original, first: frame, start: getFrameTime(frame) });
  const withStop = (original, frame) => ({ ...original, stop: frame, end: getFrameTime(frame) });
  const renamed = { ...segment, label: edit.label || null, actions: edit.label ? [[edit.label, 1]] : [], reviewed: true };
  const splice = (start, count, ...added) => segments.toSpliced(start, count, ...added.filter((s) => s.first < s.stop));
  if (edit.kind === "rename" || edit.kind === "reject") return splice(index, 1, renamed);
  if (edit.kind === "tags") return splice(index, 1, { ...segment, tags: edit.tags });
  if (edit.kind === "confirm") return splice(index, 1, { ...segment, reviewed: true });
  if (edit.kind === "split") return splice(index, 1, withStop(segment, edit.frame), withStart(segment, edit.frame));
  if (edit.kind === "move" && before) return splice(index - 1, 2, withStop(before, edit.to), withStart(segment, edit.to));
  if (edit.kind === "merge" && before) return splice(index - 1, 2, withStop(withStart(edit.intoNext ? segment : before, before.first), segment.stop));
  if (edit.kind !== "mark") return segments;
  const last = getIndexAtFrame(edit.stop - 1, segments), marked = withStop(withStart(renamed, edit.frame), edit.stop);
  return splice(index, last - index + 1, withStop(segment, edit.frame), marked, withStart(segments[last], edit.stop));
}

function renderPending(hasFailed = false) {
  setTimeline(saving.pending.reduce(predictEdit, saving.timeline));
  $("#saved").textContent = hasFailed ? "Not saved" : saving.pending.length ? "Saving…" : "Saved";
  $("#saved").classList.toggle("failed", hasFailed);
}

/** Runs `task` after all earlier ones. */
function enqueue(task) {
  return (saving.queue = saving.queue.then(task).catch((error) => showToast(error.message)));
}

/** Captures the displayed revision and `segment`, and returns a function that submits an edit against them. */
function beginEdit(segment) {
  const { revision } = saving, bounds = segment && [segment.first, segment.stop];
  return (fields) => {
    const edit = { frame: segment?.first, person: segment?.person, ...fields, segment: bounds, client: clientId };
    saving.pending.push(edit);
    renderPending();
    saving.revision = enqueue(() => sendEdit(edit, revision)).then((next) => next ?? revision);
  };
}

/** Returns the revision that the next pending edit began on, or nothing if this edit's is unchanged. */
async function sendEdit(edit, revision) {
  if (!saving.pending.includes(edit)) return;
  let response;
  try {
    response = await request(`${state.data.number}/edit`, { ...edit, revision: await revision });
  } catch (error) {
    return handleEditError(edit, error);
  }
  const { previousRevision, localRevision, summary } = response;
  const isInSync = previousRevision === state.data.revision, isUndo = ["undo", "redo"].includes(edit.kind);
  saving.pending.shift();
  if (isInSync) {
    Object.assign(state.data, summary);
    saving.timeline = applyResponse(saving.timeline, response);
    renderPending();
  } else {
    saving.timeline = predictEdit(saving.timeline, edit);
    await reload();
  }
  if (isUndo || (edit.kind === "splitTrack" && state.subject === edit.person)) showChange(response);
  if (isInSync) return summary.revision;
  return isUndo ? undefined : localRevision;
}

function applyResponse({ scene, people }, { changedPeople, removedPeople, ...sceneSplice }) {
  const splice = (segments, { index, removed }, added) => [...segments.slice(0, index), ...added, ...segments.slice(index + removed)];
  const peopleById = new Map(people.map((person) => [person.id, person]));
  for (const id of removedPeople) peopleById.delete(id);
  for (const change of changedPeople) {
    const person = peopleById.get(change.id);
    peopleById.set(change.id, { ...person, ...change, segments: splice(person?.segments ?? [], change, change.segments) });
  }
  return { scene: splice(scene, sceneSplice, sceneSplice.added), people: [...peopleById.values()] };
}

/** Selects what a response changed, and seeks there unless the playhead is in it. */
function showChange({ added, changedPeople }) {
  const contains = (segments) => state.frame >= segments[0]?.first && state.frame < segments.at(-1).stop;
  const person = changedPeople.findLast(({ segments }) => contains(segments)) ?? changedPeople[0];
  const segments = added.length ? added : (person?.segments ?? []);
  if (state.mode === "browsing" && (added.length || person)) setSubject(added.length ? "scene" : person.id);
  if (segments.length && !contains(segments)) seek(segments[0].first);
}

async function handleEditError(edit, error) {
  const isRefused = error.status === 400 || error.status === 409; // Any other failure would also hit the later edits.
  saving.pending = isRefused ? saving.pending.slice(1) : [];
  renderPending(error.status !== 400);
  if (error.status !== 409) throw error;
  await reload(true);
  showToast(`${edit.label || edit.name ? `“${edit.label ?? edit.name}”` : "Your last change"} was not saved: ${error.message}. The page now shows the saved timeline.`);
}

async function reload(hasFailed = false) {
  const { segments, people, revision, model, sets } = await request(`${state.data.number}/data`);
  if (saving.pending.length) return; // The last of them reloads.
  Object.assign(state.data, { revision, model, sets });
  Object.assign(saving, { timeline: { scene: segments, people: people ?? [] }, revision });
  renderPending(hasFailed);
}

/** Loads what teaching, another tab or another program has saved. */
function synchronize() {
  return enqueue(async () => {
    const { revision, warning } = await request(`${state.data.number}/revision`);
    if (warning) showToast(warning);
    if (revision !== state.data.revision) await reload();
  });
}

on("open", () => Object.assign(saving, { timeline: { scene: state.scene, people: state.people }, revision: state.data.revision }));
addEventListener("focus", synchronize);
addEventListener("beforeunload", (event) => (saving.pending.length || isFieldDirty()) && event.preventDefault());
