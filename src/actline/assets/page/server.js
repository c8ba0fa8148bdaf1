// The review server's client: requests, background tasks, frame times and previews.

const MAX_UNSEEKABLE_DURATION = 0.5; // seconds at either end; more than this needs a preview
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
let frameTimesLoaded; // a promise, for the open timeline

/** Sends a POST if there is a `body`, and else a GET. An error has the server's message and `status`. */
async function request(path, body) {
  const response = await fetch(`../${path}`, body && { method: "POST", body: JSON.stringify(body) }).catch(() => {
    throw new Error("The review server has stopped. Run “actline review” again.");
  });
  const json = await response.json().catch(() => ({ error: `The server responded with status ${response.status}.` }));
  if (!response.ok) throw Object.assign(new Error(json.error), { status: response.status });
  return json;
}

function setProgress(element, fraction) {
  if (fraction) element.value = fraction;
  else element.removeAttribute("value");
}

/** Shows the progress of the server's task until it ends, and returns its result. */
async function waitForTask(task) {
  try {
    for (; !task.done; await sleep(250), task = await request("task")) {
      $("#task").hidden = false;
      $("#task span").textContent = `${task.step}…`;
      setProgress($("#task progress"), task.share);
    }
  } finally {
    $("#task").hidden = true;
  }
  if (task.error) throw new Error(task.error);
  return task.result;
}

function enableStills() {
  const { number } = state.data;
  hooks.getStillUrl = (frame) => `../${number}/frame/${frame}`;
  renderStill();
}

/** Has the server transcode the video, and loads the result. If `isPlayable`, the original stays loaded meanwhile. */
async function loadPreview(isPlayable = false) {
  const { data } = state, isStillNeeded = () => state.data === data && player.source !== "chosen";
  try {
    if (player.source === "preview") throw new Error("This browser cannot play H.264, so single frames are shown.");
    for (let task; !(task = await request(`${data.number}/prepare`, {})).done || task.error; await sleep(300)) {
      if (task.error) throw new Error(task.error);
      if (!isStillNeeded()) return;
      if (isPlayable) continue;
      enableStills();
      showFallback("Making a preview that this browser can play. Editing works meanwhile.", false);
      setProgress($("#fallback progress"), task.share);
    }
    if (isStillNeeded() && player.source !== "preview") loadVideo(`../${data.number}/preview`, "preview");
  } catch (error) {
    const hint = error.status === 422 ? ". To edit with it, run review with --videos DIR." : "";
    if (isStillNeeded() && !isPlayable) showFallback(error.message + hint, true);
  }
}

/** Until this resolves, frames are assumed to be evenly spaced. */
async function loadFrameTimes(data) {
  // Without a video the player shows its own message.
  const response = await request(`${data.number}/times`).catch((error) => void (video.readyState && showToast(error.message)));
  if (!response || state.data !== data) return;
  state.times = response.times;
  Object.assign(data, { offset: response.offset, playback: response.playback });
  enableStills();
  if (!player.speed) seekVideo();
  emit("frame");
}

hooks.onUnplayable = loadPreview;
hooks.getThumbnailUrl = (span, number = state.data.number) => {
  if (span.gap) return null;
  if (span.crop !== undefined) return span.crop && `../${number}/crop/${span.crop}`;
  return `../${number}/thumbnail/${span.start.toFixed(6)}/${span.end.toFixed(6)}`;
};

on("open", () => {
  hooks.getStillUrl = null;
  frameTimesLoaded = loadFrameTimes(state.data);
});
on("ready", async () => {
  await frameTimesLoaded;
  if (!isPlayerReady() || player.source !== "original") return;
  const [startTime, endTime] = getTimeRange(), margin = Math.min(MAX_UNSEEKABLE_DURATION, (endTime - startTime) / 2);
  if (!canSeekTo(startTime + margin) || !canSeekTo(endTime - margin)) loadPreview(true);
});
