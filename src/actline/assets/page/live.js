// The page of `watch --show`. It polls for each source's picture and for new events.

const POLL_MILLISECONDS = 80, RETRY_MILLISECONDS = 1000, TIMEOUT_MILLISECONDS = 5000, MAX_EVENTS = 200;
const HEALTHY_STATUSES = ["connected", "resumed", "recovered"];

const sourceList = document.querySelector("#live-sources");
const eventList = document.querySelector("#live-events");
let lastEventNumber = 0;

function createElement(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function formatTime(seconds) {
  const clock = new Date(seconds * 1000).toISOString().slice(14, 19);
  return seconds < 3600 ? clock.replace(/^0/, "") : `${Math.floor(seconds / 3600)}:${clock}`;
}

function formatCaption({ label, count }) {
  // The isolate keeps a right-to-left label from reordering its neighbours.
  return [label && `\u2068${label}\u2069`, count].filter(Boolean).join(" · ");
}

function createBox(person) {
  const [x, y, width, height] = person.box;
  const [left, top, right, bottom] = [x, y, 1 - x - width, 1 - y - height].map((inset) => Math.max(inset, 0));
  const caption = formatCaption(person);
  const box = createElement("div", createElement("span", caption ? `${person.id} · ${caption}` : person.id));
  box.style.inset = [top, right, bottom, left].map((inset) => `${100 * inset}%`).join(" ");
  box.style.setProperty("--colour", person.colour);
  box.classList.toggle("at-top", top < 0.07);
  box.classList.toggle("at-right", left > 0.75);
  return box;
}

async function showSource(source, index) {
  if (!sourceList.children[index]) sourceList.append(document.querySelector("#source-template").content.cloneNode(true));
  const select = (selector) => sourceList.children[index].querySelector(selector);
  select("figcaption").classList.toggle("warning", !HEALTHY_STATUSES.includes(source.status));
  select("figcaption b").textContent = source.name;
  select("figcaption span").textContent = [source.status, source.message].filter(Boolean).join(": ");
  if (!source.image) return;
  if (select("img").src !== source.image) {
    // It is decoded before it is shown, so that the picture and its boxes change together.
    const image = Object.assign(new Image(), { src: source.image, alt: "" });
    await image.decode();
    select("img").replaceWith(image);
    select(".live-picture").style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
    select(".live-picture").hidden = false;
  }
  select("time").textContent = formatTime(source.time);
  select(".live-caption").textContent = formatCaption(source);
  select(".live-boxes").replaceChildren(...source.people.map(createBox));
}

function createEventRow(event, showsSource) {
  const title = event.status ?? event.label ?? (event.gap ? "not seen" : event.tags?.[0] ?? "no label");
  const details = [
    event.person && `Person ${event.person}`,
    event.message,
    event.event === "start" && `from ${formatTime(event.start)}`,
    event.event === "end" && `${formatTime(event.start)} to ${formatTime(event.end)}`,
    event.repetition && `repetition ${event.repetition}`,
    event.probability && `${Math.round(100 * event.probability)}%`,
    event.replaces && `instead of ${event.replaces}`,
    showsSource && event.source,
  ];
  const row = createElement(
    "li",
    createElement("time", event.wall_time.slice(11, 19)),
    createElement("span", event.event),
    createElement("b", title),
    createElement("small", details.filter(Boolean).join(" · ")),
  );
  row.classList.add(event.event);
  row.classList.toggle("labelled", Boolean(event.label));
  return row;
}

async function update() {
  // A server that stops may accept a last connection and never answer it.
  const response = await fetch(`state/${lastEventNumber}`, { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
  const { sources, events } = await response.json();
  for (const event of events) {
    eventList.prepend(createEventRow(event, sources.length > 1));
    lastEventNumber = event.number;
  }
  while (eventList.children.length > MAX_EVENTS) eventList.lastChild.remove();
  sourceList.style.setProperty("--columns", Math.ceil(Math.sqrt(sources.length)) || 1);
  await Promise.all(sources.map(showSource));
}

// An animation frame never comes in a hidden tab, which therefore costs the analysis nothing.
for (;;) {
  const start = performance.now();
  const hasFailed = await update().then(() => false, () => true);
  document.querySelector("#stopped").hidden = !hasFailed;
  const delay = hasFailed ? RETRY_MILLISECONDS : start + POLL_MILLISECONDS - performance.now();
  await new Promise((resolve) => setTimeout(() => requestAnimationFrame(resolve), delay));
}
