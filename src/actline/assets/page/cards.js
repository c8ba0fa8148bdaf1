// The list of segments, the table of labels that filters it, and the table of repetition sets.

const cardList = $("main"), segmentByCard = new WeakMap(), cardBySegment = new WeakMap();
const RENDER_MARGIN = 600; // pixels above and below the viewport
let lastScrollTime = -Infinity, filteredCards = [];

const createLine = (className, ...texts) => createElement("span", `line ${className}`, ...texts.map((text) => createElement("span", "", text)));
const getListedSegments = () => (state.subject === "people" ? state.people.flatMap((person) => person.segments) : state.segments).filter((segment) => !isOutOfView(segment));
const formatRange = (span) => `${formatTime(span.start)} – ${formatTime(span.end)}`;

function createThumbnail(url, ...badges) {
  const image = Object.assign(new Image(), { alt: "", loading: "lazy", onerror: () => image.removeAttribute("src") });
  if (url) image.src = url;
  return createElement("span", "picture", image, ...badges);
}

function getCard(segment) {
  if (!cardBySegment.has(segment)) {
    const card = createElement("button", "card", getSegmentName(segment));
    card.tabIndex = -1;
    segmentByCard.set(card, segment);
    cardBySegment.set(segment, card);
  }
  return cardBySegment.get(segment);
}

function renderCard(card) {
  if (card.firstElementChild) return;
  const segment = segmentByCard.get(card), [best, ...others] = segment.actions;
  const ranking = segment.reviewed ? [] : others.map(([label, probability]) => `${label} ${formatPercent(probability)}`);
  const name = (state.data.level !== "repetition" && (segment.label ?? segment.tags[0])) || getSegmentName(segment);
  const details = (segment.tags.length ? segment.tags.slice(best ? 0 : 1) : ranking).join(", ");
  const length = createElement("span", "length", segment.end - segment.start < 0.2 ? pluralize(segment.stop - segment.first, "frame") : formatDuration(segment.end - segment.start));
  const guess = createElement("span", "guess", segment.repetition ? "" : formatGuess(getGuess(segment)));
  card.classList.toggle("named", !["No known action", "Pause", "Out of view", "No signal"].includes(name));
  card.classList.toggle("reviewed", segment.reviewed);
  card.style.setProperty("--colour", getSegmentColour(segment));
  card.title = [getSegmentName(segment), ...ranking, best && segment.tags.join(", "), segment.score].filter(Boolean).join("\n");
  card.replaceChildren(
    createThumbnail(hooks.getThumbnailUrl(segment), createElement("span", "number", String(getIndexAtFrame(segment.first) + 1)), length, guess),
    createLine("name", name, segment.reviewed ? "✓" : best ? formatPercent(best[1]) : ""),
    createLine("", formatRange(segment), segment.transition ?? (segment.set ? `set ${segment.set}` : "")),
    createLine("", `frames ${segment.first}–${segment.stop}`),
    createLine(segment.score ? "score" : "", segment.score ?? details),
  );
}

/** Reuses the cards of unchanged segments, which preserves the scroll position. */
function renderCards() {
  const container = $("#cards"), cards = state.segments.map(getCard), cardSet = new Set(cards);
  const hadFocus = container.contains(document.activeElement);
  for (const card of [...container.children]) cardSet.has(card) || card.remove();
  let next = container.firstElementChild;
  cards.forEach((card, index) => {
    if (card === next) next = card.nextElementSibling;
    else container.insertBefore(card, next);
    const number = card.firstElementChild?.querySelector(".number");
    if (number && number.textContent !== String(index + 1)) number.textContent = index + 1;
  });
  applyFilter();
  highlightCurrentCard(hadFocus);
}

function applyFilter() {
  for (const segment of state.segments) {
    const card = getCard(segment);
    if (card.hidden === passesFilter(segment)) card.hidden = !card.hidden;
  }
  filteredCards = state.segments.filter(passesFilter).map(getCard);
  $("#nothing").hidden = filteredCards.length > 0;
  renderVisibleCards();
}

/** Only cards near the viewport get content. An IntersectionObserver would test every card on every frame. */
function renderVisibleCards() {
  if (!$("#cards").offsetParent) return;
  const top = cardList.scrollTop - RENDER_MARGIN, bottom = top + cardList.clientHeight + 2 * RENDER_MARGIN;
  const [first, last] = [top, bottom].map((y) => findLastIndex(filteredCards.length, (i) => filteredCards[i].offsetTop <= y));
  filteredCards.slice(first, last + 1).forEach(renderCard);
}

function highlightCurrentCard(focus = $("#cards").contains(document.activeElement)) {
  const card = getCard(getCurrentSegment()), previous = $("#cards .current");
  if (previous) previous.tabIndex = -1;
  previous?.classList.remove("current");
  previous?.removeAttribute("aria-current");
  renderCard(card);
  card.tabIndex = 0;
  card.classList.add("current");
  card.setAttribute("aria-current", "true");
  if (focus) card.focus({ preventScroll: true });
}

/** The nearest segment in `direction` that passes the filter. */
function getAdjacentSegment(direction) {
  let index = state.index + direction;
  while (state.segments[index] && !passesFilter(state.segments[index])) index += direction;
  return state.segments[index];
}

/** Seeks to the nearest start in `direction` of any person's segment that passes the filter. */
function seekToListedSegment(direction) {
  const distances = getListedSegments().filter(passesFilter).map(({ first }) => direction * (first - state.frame));
  const nearest = distances.reduce((a, b) => (b > 0 && b < a ? b : a), Infinity);
  if (nearest < Infinity) seek(state.frame + direction * nearest);
}

function scrollToCurrent(block) {
  const segment = passesFilter(getCurrentSegment()) ? getCurrentSegment() : (getAdjacentSegment(1) ?? getAdjacentSegment(-1));
  if (segment) getCard(segment).scrollIntoView({ block });
}

function renderLabelTable() {
  const durations = new Map();
  for (const { label, start, end, repetition } of getListedSegments()) {
    if (state.data.level === "repetition" && !repetition) continue;
    if (!durations.has(label)) durations.set(label, []);
    durations.get(label).push(end - start);
  }
  if (!durations.has(state.filter)) state.filter = undefined;
  const groups = [...durations].sort((a, b) => (a[0] === null) - (b[0] === null) || sum(b[1]) - sum(a[1]));
  const rows = [[undefined, [...durations.values()].flat()], ...(state.data.model || durations.size > 1 ? groups : [])];
  $("#filters").replaceChildren(...rows.map(([label, seconds]) => {
    const count = Math.max(seconds.length, 1), mean = sum(seconds) / count;
    const deviation = Math.sqrt(sum(seconds.map((length) => (length - mean) ** 2)) / count);
    const statistics = [String(seconds.length), ...[sum(seconds), mean, deviation].map(formatDuration)];
    const name = label === undefined ? ["All"] : [createElement("i", "dot"), label ?? "No known action"];
    const row = createElement("button", "", createElement("span", "", ...name), ...statistics.map((text) => createElement("span", "", text)));
    row.style.setProperty("--colour", getLabelColour(label ?? null));
    row.setAttribute("aria-pressed", label === state.filter);
    row.addEventListener("click", () => {
      state.filter = label;
      for (const other of $("#filters").children) other.setAttribute("aria-pressed", other === row);
      emit("filter");
    });
    return row;
  }));
}

/** One row for each set, such as "crunch, 12 times, 2.1 s each". */
function renderSetTable() {
  const sets = Map.groupBy(state.segments.filter((segment) => segment.repetition && state.subject !== "people"), (segment) => segment.set ?? 1);
  $("#sets").replaceChildren(...[...sets].map(([number, repetitions]) => {
    const [first] = repetitions, mean = sum(repetitions.map(({ start, end }) => end - start)) / repetitions.length;
    const text = `${getSetLabel(first) ?? `Set ${number}`}, ${pluralize(repetitions.length, "time")}, ${formatDuration(mean)} each`;
    const range = formatRange({ start: first.start, end: repetitions.at(-1).end });
    const row = createElement("button", "", createElement("span", "", createElement("i", "dot"), text, createElement("span", "guess", formatGuess(getSets(first)[number - 1]?.guess))), createElement("span", "", range));
    row.style.setProperty("--colour", getSegmentColour({ ...first, label: null }));
    row.addEventListener("click", () => seek(first.first));
    return row;
  }));
}

on("segments", () => {
  renderSetTable();
  renderLabelTable();
  renderCards();
});
on("filter", () => {
  applyFilter();
  scrollToCurrent("center");
});
on("current", () => {
  highlightCurrentCard();
  // Do not auto-scroll during playback within 4 s of a manual scroll.
  if (!player.speed || performance.now() - lastScrollTime > 4000) scrollToCurrent("nearest");
});
cardList.addEventListener("scroll", renderVisibleCards);
new ResizeObserver(renderVisibleCards).observe($("#cards"));
addEventListener("resize", renderVisibleCards);
for (const name of ["wheel", "touchmove"]) {
  cardList.addEventListener(name, () => (lastScrollTime = performance.now()), { passive: true });
}
$("#cards").addEventListener("click", ({ target }) => {
  const card = target.closest(".card");
  if (card) seek(segmentByCard.get(card).first);
});

registerCommand("previous", "ArrowUp", () => {
  if (state.subject === "people") return seekToListedSegment(-1);
  const isInside = state.frame > getCurrentSegment().first && !player.speed;
  seek(((!isInside && getAdjacentSegment(-1)) || getCurrentSegment()).first);
});
registerCommand("next", "ArrowDown", () => {
  if (state.subject === "people") return seekToListedSegment(1);
  const isBefore = state.frame < getCurrentSegment().first && passesFilter(getCurrentSegment());
  seek((isBefore ? getCurrentSegment() : getAdjacentSegment(1))?.first ?? state.frame);
});
addHelpEntry("↑  ↓", "The previous or the next segment");
