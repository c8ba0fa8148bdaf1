// The player: frame-exact seeking, J K L shuttling, and stills for frames that the browser cannot display.

const video = $("video");
const IS_FIREFOX = "mozPaintedFrames" in video;
const CALIBRATION_TIMEOUT = 180; // animation frames, which do not run in a hidden tab
const player = {
  speed: 0,
  stopFrame: Infinity,
  isSeekPending: false,
  source: "original", // or "preview", or "chosen" for a file from the file dialog
  firstFrameTime: null, // `currentTime` of the first frame that this browser displays; null until it is measured
  videoFrame: null, // the frame that the video element displays, which lags `state.frame` during a seek
  stillFrame: null, // likewise for the still; null for a segment's thumbnail
};

const isPlayerReady = () => player.firstFrameTime !== null && !video.hidden;
const getPlaybackInfo = () => (player.source === "preview" ? {} : state.data.playback);
const getStoredOffset = () => (player.source === "preview" ? 0 : state.data.offset);

/** Browsers map a file's timestamps to `currentTime` differently, so measure the first frame before any seek. */
function loadVideo(url, source) {
  Object.assign(player, { source, firstFrameTime: null, videoFrame: null });
  video.hidden = false;
  $("#fallback").hidden = true;
  video.src = url;
  cancelAnimationFrame(player.timeoutHandle);
  video.cancelVideoFrameCallback?.(player.frameHandle);
  player.frameHandle = video.requestVideoFrameCallback?.((_, { mediaTime }) => finishCalibration(mediaTime));
  renderStill();
}

function finishCalibration(firstFrameTime) {
  if (player.firstFrameTime !== null) return;
  player.firstFrameTime = firstFrameTime;
  seekVideo();
  applySpeed();
  emit("ready");
  emit("frame");
}

function waitForCalibration(remaining) {
  if (player.firstFrameTime !== null) return;
  if (remaining) player.timeoutHandle = requestAnimationFrame(() => waitForCalibration(remaining - 1));
  else finishCalibration(getStoredOffset());
}

/** Returns the `currentTime` of frame 0. exporters/playback.py describes the cases. */
function getPlayerOffset() {
  const { preroll = 0, audioDelay = 0 } = getPlaybackInfo();
  if (IS_FIREFOX) return player.firstFrameTime + preroll;
  const skipsFrames = player.firstFrameTime > getStoredOffset() + (audioDelay > 0 ? TIME_TOLERANCE : 0.1);
  return skipsFrames ? getStoredOffset() : player.firstFrameTime;
}

/** Whether a seek to `time`, in seconds from frame 0, displays exactly that frame. */
function canSeekTo(time) {
  if (IS_FIREFOX && getPlaybackInfo().isReordered) return false;
  const target = time + getPlayerOffset();
  return target >= player.firstFrameTime - 2 * TIME_TOLERANCE && target <= video.duration + TIME_TOLERANCE;
}

function seek(frame) {
  setFrame(frame);
  player.stopFrame = Infinity;
  seekVideo();
}

/** Waits for the previous seek to end. Chromium can hang forever in a seek that interrupts another. */
function seekVideo() {
  player.isSeekPending = isPlayerReady() && video.seeking;
  if (!isPlayerReady() || player.isSeekPending) return;
  const start = getFrameTime(state.frame);
  // At a frame's exact start time, a browser may round down to the previous frame.
  const margin = Math.min((getFrameTime(state.frame + 1) - start) / 2, 0.012);
  video.currentTime = start + margin + getPlayerOffset();
}

/** Browsers cannot play backwards, so a negative `speed` is implemented by seeking. */
function setSpeed(speed) {
  const wasPlaying = player.speed > 0;
  player.speed = video.hidden ? 0 : speed;
  $("#play").classList.toggle("playing", player.speed !== 0);
  if (player.speed > 0 && state.frame === state.scene.at(-1).stop - 1) seek(state.scene[0].first);
  applySpeed();
  if (wasPlaying && player.speed <= 0) seek(state.frame); // Display the frame that an edit would use.
  cancelAnimationFrame(player.tickHandle);
  if (player.speed) scheduleTick(performance.now(), 0);
  emit("frame");
}

function applySpeed() {
  if (player.speed <= 0 || !isPlayerReady()) return video.pause();
  video.playbackRate = player.speed;
  video.play().catch(() => {}); // It rejects when interrupted by a pause or a new source.
}

function scheduleTick(previousTime, pendingFrames) {
  player.tickHandle = requestAnimationFrame((now) => {
    if (player.speed > 0) syncFrameToVideo();
    else {
      pendingFrames += (Math.max(now - previousTime, 0) / 1000) * -player.speed * state.data.rate;
      if (pendingFrames >= 1 && !video.seeking) {
        seek(state.frame - Math.floor(pendingFrames));
        pendingFrames %= 1;
      }
      if (state.frame === state.scene[0].first) setSpeed(0);
    }
    if (player.speed) scheduleTick(now, pendingFrames);
  });
}

function syncFrameToVideo() {
  if (!isPlayerReady() || video.seeking || player.isSeekPending) return;
  const last = Math.min(player.stopFrame, state.scene.at(-1).stop) - 1;
  const frame = video.ended ? last : getFrameAtTime(video.currentTime - getPlayerOffset());
  if (frame !== state.frame) setFrame(Math.min(frame, last));
  if (frame >= last && player.speed > 0) setSpeed(0);
}

function playRange(first, stop) {
  seek(first);
  if (stop - first > 1) setSpeed(1);
  player.stopFrame = stop;
}

function stepFrames(count) {
  setSpeed(0);
  seek(state.frame + count);
}

/** Replaces the video with stills and `message`. `canChoose` offers a file dialog instead of a progress bar. */
function showFallback(message, canChoose) {
  video.hidden = true;
  $("#fallback").hidden = false;
  $("#fallback p").textContent = message;
  $("#fallback progress").hidden = canChoose;
  $("#choose").hidden = !canChoose;
  setSpeed(0);
}

/** Covers the video with the current frame's image where it would display another frame. */
function renderStill() {
  const still = $("#still"), exactUrl = hooks.getStillUrl?.(state.frame);
  const isInexact = isPlayerReady() && player.speed <= 0 && !canSeekTo(getFrameTime(state.frame));
  const url = video.hidden ? (exactUrl ?? hooks.getThumbnailUrl(getCurrentSegment())) : isInexact && exactUrl;
  still.hidden = !url;
  $("#inexact").hidden = !isInexact || Boolean(url);
  // Load one image at a time, so that scrubbing does not queue a request for every frame.
  if (url && still.complete && url !== still.getAttribute("src")) {
    still.src = url;
    player.loadingFrame = url === exactUrl ? state.frame : null;
  }
}

/** Returns the visible element, and the number of the frame that it displays, or null. */
function getDisplayedFrame() {
  if (!$("#still").hidden) return [$("#still"), player.stillFrame];
  return [video, isPlayerReady() ? player.videoFrame : null];
}

function setDisplayedTime(mediaTime) {
  if (!isPlayerReady()) return;
  player.videoFrame = getFrameAtTime(mediaTime - getPlayerOffset() + TIME_TOLERANCE);
  emit("displayed");
}

/** During playback, `currentTime` runs ahead of or behind the picture, so ask which frame was presented. */
function followPresentedFrames() {
  video.cancelVideoFrameCallback?.(player.presentedHandle);
  player.presentedHandle = video.requestVideoFrameCallback?.((_, { mediaTime }) => {
    if (video.paused) return;
    setDisplayedTime(mediaTime);
    followPresentedFrames();
  });
}

function onUnplayable() {
  if (player.source === "chosen") showFallback("This browser cannot play the chosen file.", true);
  else hooks.onUnplayable();
}

video.addEventListener("error", onUnplayable);
video.addEventListener("loadedmetadata", () => {
  // A browser may decode only the audio, or a small embedded preview stream.
  const isFullSize = video.videoWidth * video.videoHeight * 2 >= state.data.width * state.data.height;
  // Firefox ignores a Matroska file's rotation, so the boxes would be beside the people.
  const isMisaligned = IS_FIREFOX && state.data.people && state.data.rotation && /\.(mkv|webm)$/i.test(state.data.name);
  if (!video.videoWidth || (player.source === "original" && (!isFullSize || isMisaligned))) onUnplayable();
});
video.addEventListener("loadeddata", () => waitForCalibration(video.requestVideoFrameCallback ? CALIBRATION_TIMEOUT : 0));
// A hidden tab gets no animation frames. While paused, `state.frame` is the source of truth.
video.addEventListener("timeupdate", () => player.speed > 0 && syncFrameToVideo());
// Media keys start and stop the element directly.
video.addEventListener("play", () => video.paused || player.speed > 0 || setSpeed(1));
video.addEventListener("pause", () => isPlayerReady() && video.paused && player.speed > 0 && !video.ended && setSpeed(0));
video.addEventListener("durationchange", renderStill);
video.addEventListener("click", () => runCommand("play"));
video.addEventListener("dblclick", () => runCommand("fullScreen"));
video.addEventListener("playing", followPresentedFrames);
video.addEventListener("seeked", () => {
  if (video.seeking) return;
  setDisplayedTime(video.currentTime);
  if (player.isSeekPending) seekVideo();
});
$("#still").addEventListener("load", () => {
  player.stillFrame = player.loadingFrame;
  renderStill();
  emit("displayed");
});
$("#choose").addEventListener("click", () => $("#file").click());
$("#file").addEventListener("change", ({ target }) => target.files.length && loadVideo(URL.createObjectURL(target.files[0]), "chosen"));

on("frame", () => {
  const speed = [0, 1].includes(player.speed) ? "" : ` · ${player.speed}×`;
  $("#clock").textContent = formatTime(getFrameTime(state.frame));
  $("#frame").textContent = `${state.frame}${speed}`;
  renderStill();
});

registerCommand("play", "Space", () => setSpeed(player.speed ? 0 : 1));
registerCommand("reverse", "j", () => setSpeed(clamp(2 * player.speed, -8, -1)));
registerCommand("stop", "k", () => setSpeed(0));
registerCommand("faster", "l", () => setSpeed(clamp(2 * player.speed, 1, 8)));
registerCommand("back", "ArrowLeft", () => stepFrames(-1));
registerCommand("forward", "ArrowRight", () => stepFrames(1));
registerCommand("backSecond", "Shift+ArrowLeft", () => stepFrames(-Math.ceil(state.data.rate)));
registerCommand("forwardSecond", "Shift+ArrowRight", () => stepFrames(Math.ceil(state.data.rate)));
registerCommand("start", "Home", () => stepFrames(-Infinity));
registerCommand("end", "End", () => stepFrames(Infinity));
registerCommand("mute", "", () => $("#mute").setAttribute("aria-pressed", (video.muted = !video.muted)));
// The whole document goes full screen, since fields and messages outside the full-screen element are inert.
registerCommand("fullScreen", "f", () => (document.fullscreenElement ? document.exitFullscreen() : document.documentElement.requestFullscreen?.()));
addHelpEntry("Space", "Play or pause");
addHelpEntry("J  K  L", "Backwards, stop, forwards; again for faster");
addHelpEntry("←  →", "One frame; with Shift, one second");
addHelpEntry("F", "Full screen");
