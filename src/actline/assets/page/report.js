// Opens a timeline and renders its metadata. The static report starts here; the review page starts in search.js.

function openTimeline(data) {
  if (player.speed) setSpeed(0);
  Object.assign(state, { data, subject: data.people?.length ? "people" : "scene", frame: data.segments[0].first, times: data.times ?? null, filter: undefined, range: null });
  storeTimeline({ scene: data.segments, people: data.people ?? [] });
  player.firstFrameTime = null;
  document.title = `${data.name} · actline`;
  $("h1").textContent = data.name;
  $("#error").textContent = data.error;
  $("#error").hidden = !data.error;
  document.body.dataset.level = data.level;
  $("#screen").style.setProperty("--aspect", Math.max(data.width / data.height, 1.33));
  emit("open");
  setTimeline(state);
  if (data.video) loadVideo(data.video, "original");
  else showFallback(data.path ? `${data.path} has changed since it was analysed, so thumbnails are shown.` : "This timeline was not made from a video file, so thumbnails are shown.", true);
}

function renderCurrentSegment() {
  const segment = getCurrentSegment(), person = getSelectedPerson(), isShown = state.subject !== "people" && isInTrack();
  const prefix = person ? `${getPersonName(person)} · ` : state.data.level === "repetition" ? "" : `${state.index + 1} · `;
  let name = `${prefix}${getSegmentName(segment) || "Segment"}${segment.reviewed ? " ✓" : ""}`;
  if (!isShown) name = person ? `${prefix}not in this frame` : `${formatPersonCount(listPeopleAt(state.frame).length)} in this frame`;
  $("#current").style.setProperty("--colour", isShown ? getSegmentColour(segment) : getLabelColour(null));
  $("#current-name").textContent = name;
  $("#current .guess").textContent = formatGuess(isShown && getGuess(segment));
  $("#current-range").textContent = isShown ? formatRange(segment) : "";
}

function renderMetadata() {
  const { duration, width, height, rate, model, level } = state.data;
  const countSegments = (segments, key) => segments.filter((segment) => segment[key]).length;
  const total = level === "repetition" ? pluralize(countSegments(state.scene, "repetition"), "repetition") : pluralize(state.scene.length, "segment");
  const reviewedCount = sum([state.scene, ...state.people.map((person) => person.segments)].map((segments) => countSegments(segments, "reviewed")));
  const people = state.data.people && formatPersonCount(state.people.length), reviewed = reviewedCount && `${reviewedCount} reviewed`;
  $("#facts").textContent = [formatTime(duration), `${width}×${height}`, `${Number(rate.toFixed(3))} fps`, total, people, reviewed].filter(Boolean).join(" · ");
  const disclaimer = model && model !== "none" ? ` Labels without a ✓ are model-labelled (${model}) and can be wrong.` : "";
  $("#credit").textContent = `Made by actline.${disclaimer}`;
}

/** A query word matches whole words, singular or plural. One that no label or tag contains is treated as a prefix. */
function createTextFilter(query, formsByText) {
  const words = query.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
  const contentWords = words.filter((word) => !["a", "an", "the"].includes(word));
  const findTexts = (predicate) => formsByText.filter(([, forms]) => forms.some(predicate)).map(([text]) => text);
  const textSets = (contentWords.length ? contentWords : words).map((word) => {
    const exact = findTexts((form) => form === word);
    return new Set(exact.length ? exact : findTexts((form) => form.startsWith(word)));
  });
  const listTexts = (segment) => [segment.label ?? getSetLabel(segment), state.peopleById.get(segment.person)?.name, ...segment.tags];
  return words.length ? (segment) => textSets.every((texts) => listTexts(segment).some((text) => texts.has(text))) : null;
}

function openReport(data) {
  const thumbnails = JSON.parse($("#thumbnails").textContent), query = $("#query");
  [data, ...(data.people ?? [])].flatMap((owner) => owner.segments).forEach((segment, index) => (segment.thumbnail = thumbnails[index]));
  hooks.getThumbnailUrl = (segment) => segment.thumbnail;
  hooks.getStillUrl = (frame) => data.stills?.[frame];
  hooks.onUnplayable = () => {
    const path = decodePath(new URL(data.video, location.href).pathname);
    showFallback(`No video plays from ${path}. It has moved, or needs “actline review” to play.`, true);
  };
  const setQuery = (text) => {
    if (query.value !== text) query.value = text;
    state.textFilter = createTextFilter(text, data.wordForms);
    emit("filter");
  };
  keyHandlers.searching = (event, key) => {
    if (key === "Escape") setQuery("");
    if (key === "Escape" || key === "Enter") query.blur();
  };
  query.addEventListener("input", () => setQuery(query.value));
  query.addEventListener("blur", () => setMode("browsing"));
  registerCommand("cancel", "Escape", () => (query.value ? setQuery("") : runCommand("showPeople")));
  openTimeline(data);
}

function decodePath(path) {
  try {
    return decodeURIComponent(path);
  } catch {
    return path; // A file name need not be UTF-8.
  }
}

on("current segments", renderCurrentSegment);
on("frame", () => state.subject === "people" && renderCurrentSegment());
on("segments", renderMetadata);
$("#search").addEventListener("submit", (event) => event.preventDefault());
$("#query").addEventListener("focus", () => state.mode === "browsing" && setMode("searching"));
registerCommand("search", "/", () => {
  $("#query").focus();
  $("#query").select();
});
registerCommand("help", "?", () => $("#help").showModal());
addHelpEntry("/", "Search");

const initialData = JSON.parse($("#data").textContent);
if ($("#thumbnails")) openReport(initialData);
