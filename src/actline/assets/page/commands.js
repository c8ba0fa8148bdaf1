// Commands and input modes. Key bindings apply only in the "browsing" mode, so typed text never runs a command.

const commands = new Map(), keyBindings = new Map();
const keyHandlers = { browsing: runKeyBinding }; // by mode

function setMode(mode) {
  if (mode === state.mode) return;
  state.mode = document.body.dataset.mode = mode;
  emit("mode");
}

/** `keys` is space-separated, such as "ArrowLeft Shift+m Ctrl+z". Without `canRepeat`, auto-repeat and double clicks run it once. */
function registerCommand(name, keys, run, { canRepeat = true } = {}) {
  commands.set(name, { run, canRepeat });
  for (const key of keys.split(" ")) keyBindings.set(key, name);
}

function runCommand(name, isRepeat = false) {
  const command = commands.get(name);
  if (command && (command.canRepeat || !isRepeat)) command.run();
}

function runKeyBinding(event, key) {
  if (key === "Enter" && event.target.matches("a, button:not(#cards .current)")) return;
  if (key === "Space" && event.target.matches("input, button:not(.card)")) return;
  if (!keyBindings.has(key)) return;
  event.preventDefault();
  runCommand(keyBindings.get(key), event.repeat);
}

function addHelpEntry(keys, text, className = "") {
  $("#help dl").append(createElement("dt", className, keys), createElement("dd", className, text));
}

function getKeyName(event) {
  const key = event.key === " " ? "Space" : event.key.length === 1 ? event.key.toLowerCase() : event.key;
  // Some layouts need Shift or Alt to type a symbol, so those modifiers are ignored for symbols.
  const isSymbol = key.length === 1 && !/[a-z]/.test(key);
  const hasControl = event.metaKey || (event.ctrlKey && !event.altKey);
  const modifiers = isSymbol ? "" : `${event.altKey ? "Alt+" : ""}${event.shiftKey ? "Shift+" : ""}`;
  return `${hasControl ? "Ctrl+" : ""}${modifiers}${key}`;
}

addEventListener("keydown", (event) => {
  if (!event.isComposing && !$("#help").open) keyHandlers[state.mode](event, getKeyName(event));
});

addEventListener("click", (event) => {
  const button = event.target.closest("button");
  // After a mouse click, Space must play the video instead of activating the button again.
  if (event.detail && button && !button.matches(".card")) button.blur();
  runCommand(button?.dataset.command, event.detail > 1);
});
