// The "searching" mode: querying all videos, playing the hits, and exporting the selected ones.

const SEARCH_KEY = new URL("../search", location.href).pathname; // It contains the token, since video numbers hold for one server run.
// {text, hits, errors}, kept in the tab's storage so that the hits and their selection survive a reload
let searchResults = JSON.parse(sessionStorage.getItem(SEARCH_KEY));

const getSelectedHits = () => searchResults.hits.filter((hit) => hit.isSelected);

async function runSearch(text) {
  try {
    await saving.queue;
    searchResults = { text, ...(await waitForTask(await request("search", { text }))) };
  } catch (error) {
    return showToast(error.message);
  }
  renderHits();
  if (state.mode !== "searching") showToast(`${$("#found-title").textContent}. Press / to show the search.`);
  else if ($("#query").value.trim() === text) $("#hits .card")?.focus({ preventScroll: true });
}

function renderHits() {
  const { text, hits, errors } = searchResults;
  $("#found-title").textContent = hits.length ? `${pluralize(hits.length, "hit")} for “${text}”` : `Nothing matches “${text}”`;
  $("#found-note").textContent = errors.map((error) => `Not searched: ${error}`).join(" ");
  $("#show-found").textContent = pluralize(hits.length, "hit");
  $("#hits").replaceChildren(...hits.map(createHitCard));
  updateSelection();
  renderSearchPanel();
}

function createHitCard(hit, index) {
  const badges = [createElement("span", "number", String(index + 1)), createElement("span", "length", formatDuration(hit.end - hit.start))];
  const thumbnail = createThumbnail(hooks.getThumbnailUrl(hit, hit.video), ...badges);
  const card = createElement("button", "card named", thumbnail, createLine("name", hit.name), createLine("", formatRange(hit), hit.reason));
  const checkbox = Object.assign(createElement("input"), { type: "checkbox", checked: Boolean(hit.isSelected), ariaLabel: `Choose hit ${index + 1}` });
  checkbox.addEventListener("change", () => {
    hit.isSelected = checkbox.checked;
    updateSelection();
  });
  card.addEventListener("click", () => {
    $("#hits .current")?.classList.remove("current");
    card.classList.add("current");
    enqueue(() => playHit(hit));
  });
  return createElement("div", "hit", card, checkbox);
}

async function playHit(hit) {
  if (hit.video !== state.data.number) {
    const data = await request(`${hit.video}/data`);
    if (saving.pending.length || field) return; // They belong to the open video.
    openTimeline(data);
    history.replaceState(null, "", `../${hit.video}/`);
  }
  await frameTimesLoaded;
  setSpeed(0);
  setSubject(hit.person ?? state.subject);
  playRange(getFrameAtTime(hit.start), getFrameAtTime(hit.end - 3 * TIME_TOLERANCE) + 1);
}

function updateSelection() {
  const count = getSelectedHits().length;
  $("#export").textContent = count ? `Export ${count} chosen` : "Export all";
  $("#export").disabled = !searchResults.hits.length;
  sessionStorage.setItem(SEARCH_KEY, JSON.stringify(searchResults));
}

function renderSearchPanel() {
  if (state.mode === "naming") return;
  const isVisible = state.mode === "searching" && searchResults !== null, hasChanged = $("#found").hidden === isVisible;
  $("#found").hidden = !isVisible;
  $("#cards").hidden = isVisible;
  document.body.classList.toggle("has-hits", isVisible);
  $("#show-found").hidden = isVisible || !searchResults?.hits.length;
  sessionStorage.setItem("isSearching", isVisible);
  if (hasChanged && isVisible) cardList.scrollTop = 0;
  else if (hasChanged) scrollToCurrent("center");
}

function closeSearch() {
  document.activeElement.blur();
  setMode("browsing");
}

async function exportHits() {
  const hits = getSelectedHits().length ? getSelectedHits() : searchResults.hits;
  try {
    const { files } = await request("selects", { text: searchResults.text, hits, format: $("#format").value });
    $("#found-note").textContent = `Wrote ${pluralize(hits.length, "clip")} to ${files.join(", ")}`;
  } catch (error) {
    showToast(error.message);
  }
}

// Text goes to the query wherever the focus is. Of the key bindings, only the player's apply.
keyHandlers.searching = (event, key) => {
  const cards = [...document.querySelectorAll("#hits .card")], direction = { ArrowDown: 1, ArrowUp: -1 }[key];
  if (event.target.matches("select") && key !== "Escape") return;
  if (key === "Escape" || direction) event.preventDefault();
  if (key === "Escape") closeSearch();
  else if (direction) cards[cards.indexOf(event.target) + direction]?.focus();
  else if (event.target.matches("#query")) return;
  else if (/^(Space|\/|Home|End|(Shift\+)?Arrow\w+)$/.test(key)) runKeyBinding(event, key);
  else if (/^((Shift\+|Alt\+)*.|Ctrl\+[av]|.*(Backspace|Delete))$/u.test(key)) $("#query").focus();
};

on("mode", renderSearchPanel);
// Without hits on screen, the mode lasts as long as the focus.
$("#query").addEventListener("blur", () => $("#found").hidden && state.mode === "searching" && setMode("browsing"));
$("#search").addEventListener("submit", () => ($("#query").value.trim() ? runSearch($("#query").value.trim()) : closeSearch()));
$("#show-found").addEventListener("click", () => setMode("searching"));
$("#close-found").addEventListener("click", closeSearch);
$("#export").addEventListener("click", exportHits);

openTimeline(initialData);
const initialQuery = new URLSearchParams(location.search).get("q");
if (initialQuery) {
  history.replaceState(null, "", location.pathname); // A reload must not repeat the search.
  $("#query").value = initialQuery;
  $("#query").focus();
  setMode("searching");
  runSearch(initialQuery);
} else if (searchResults) {
  $("#query").value = searchResults.text;
  setMode(sessionStorage.getItem("isSearching") === "true" ? "searching" : "browsing");
  renderHits();
}
